"""`seq.dense` against calling the function on each list by itself, with no padding."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functad as fd
from functad import seq
from functad.seq._columns import lay_out
from functad.seq._dense import _Plan, _Sizes
from tests.seq.reference import Kind, assert_close

rng = np.random.default_rng(0)
real = lambda *shape: rng.normal(size=shape).astype(np.float32)
ITEMS = [{"xs": real(n, 4), "q": 0.5 + n / 10} for n in (3, 0, 11, 3)]
W = real(4, 4) / 2


def attend(w, x, mask):
    # With an all-false mask this is NaN, so a list that is padding or empty would show.
    scores = jnp.where(mask, x @ w @ x.T, -np.inf)
    return jax.nn.softmax(scores) @ x


def unpadded(fn, xs):
    return fn(jnp.asarray(xs), jnp.ones(len(xs), bool)) if len(xs) else jnp.zeros((0, 4))


def total(ys):
    return seq.sum(seq.map(lambda y, i: jnp.sin(y + i).sum(), ys, seq.indices(ys)))


def test_derivatives_reach_the_weights_the_item_and_the_elements():
    def loss(w, items):
        def one(item):
            xs = seq.filter(lambda x: x[1] < 1.2, item["xs"])
            scale = lambda: item["q"] + seq.length(item["xs"])  # It reads a list of the item.
            return total(seq.dense(lambda x, mask: attend(w / scale(), x, mask), xs))

        return seq.sum(seq.map(one, items))

    def first_order(w, items):
        value, (for_w, for_items) = fd.value_and_grad(loss, (0, 1))(w, items)
        return value, for_w, fd.tree.leaves(for_items)

    kept = [item["xs"][:, 1] < 1.2 for item in ITEMS]

    def by_hand(w, items):
        def one(item, keep):
            scale = item["q"] + len(keep)
            ys = unpadded(lambda x, mask: attend(w / scale, x, mask), item["xs"][keep])
            return jnp.sin(ys + np.arange(len(ys))[:, None]).sum()

        return sum(map(one, items, kept))

    def first_order_by_hand(w):
        value, (for_w, for_items) = jax.value_and_grad(by_hand, (0, 1))(w, ITEMS)
        columns = [
            jnp.concatenate([g["xs"] for g in for_items]),
            jnp.stack([g["q"] for g in for_items]),
        ]
        return value, for_w, [jnp.pad(columns[0], ((0, 3), (0, 0))), jnp.pad(columns[1], (0, 4))]

    found = fd.jit(lambda w, items: jax.jvp(lambda w: first_order(w, items), (w,), (W.T,)))
    expected = jax.jit(lambda w: jax.jvp(first_order_by_hand, (w,), (W.T,)))
    assert_close(found(W, fd.pack(ITEMS)), expected(W))


def test_a_list_an_array_and_a_whole_ragged():
    xs, fn = ITEMS[0]["xs"], lambda x, mask: attend(W, x, mask)
    for form in (list(xs), xs, fd.pack(xs)):
        found = fd.jit(lambda xs: seq.dense(fn, xs))(form)
        assert isinstance(found, jax.Array if form is xs else type(form))
        assert_close(np.stack(list(found)), jax.jit(lambda: unpadded(fn, xs))())
    assert seq.dense(fn, []) == []
    nothing = lambda w, xs: total(seq.dense(lambda *a: attend(w, *a), xs))
    assert not fd.jit(fd.grad(nothing))(W, fd.pack([], like=fd.pack(xs))).any()


def test_structs_and_enums_two_levels_down_and_in_a_case():
    def fn(x, mask):
        return {
            "sum": jnp.cumsum(x["n"] * fd.one_hot(x["k"], int)[:, 0]),
            "rest": mask.sum() * mask,
        }

    def inner(xs):
        cases = {True: lambda _: seq.dense(fn, xs), False: lambda _: []}
        return fd.match(seq.length(xs) != 2, cases)

    words = lambda n: [{"n": i, "k": list(Kind)[i % 2]} for i in range(n)]
    items = [[words(12), [], words(2)], [], [words(3)]]
    found = fd.unpack(fd.jit(lambda b: seq.map(lambda xss: seq.map(inner, xss), b))(fd.pack(items)))
    result = lambda n: [{"sum": sum(range(0, i + 1, 2)), "rest": n} for i in range(n)]
    assert found == [[result(12), [], []], [], [result(3)]]


def test_a_gradient_for_each_item_and_a_rule_once_a_list():
    @jax.custom_vjp
    def counted(w):
        return w

    counted.defvjp(lambda w: (w, None), lambda _, g: (g + 1,))
    items = [[1.0, 2.0], [], [0.5] * 10]
    one = lambda w, xs: seq.sum(seq.dense(lambda x, mask: counted(w) * x, xs))
    each = lambda w, xss: seq.map(lambda xs: fd.grad(one)(w, xs), xss)
    whole = fd.grad(lambda w, xss: seq.sum(seq.map(lambda xs: one(w, xs), xss)))
    found = fd.jit(lambda w, xss: (each(w, xss), whole(w, xss)))(1.0, fd.pack(items))
    assert (fd.unpack(found[0]), found[1]) == ([4.0, 0.0, 6.0], 10.0)


def test_layers_of_other_libraries():
    key = jax.random.key(0)
    flax_layers = nn.MultiHeadDotProductAttention(2), nn.Conv(4, (3,))

    def new():
        flax_params = [layer.init(key, jnp.ones((2, 4))) for layer in flax_layers]
        attention = eqx.nn.MultiheadAttention(2, 4, key=key)
        return attention, eqx.nn.Conv1d(4, 4, 3, padding=1, key=key), flax_params

    def network(p, labels, x, mask):
        pairs = mask[:, None] & mask
        x = p[1](x.T).T
        x = p[0](x, x, x, pairs)
        x = flax_layers[0].apply(p[2][0], x, mask=pairs[None])
        x = flax_layers[1].apply(p[2][1], x * mask[:, None])
        return jnp.broadcast_to(ctc(x, mask, *labels(len(mask))), mask.shape)

    def ctc(logits, mask, labels, is_label):
        return optax.ctc_loss(logits[None], 1.0 - mask[None], labels[None], 1.0 - is_label[None])[0]

    def loss(p, items):
        def one(item):
            def labels(size):  # There are no more labels than frames.
                is_label = jnp.arange(size) < seq.length(item[1])
                return jnp.where(is_label, seq.take(item[1], jnp.arange(size)), 0), is_label

            return seq.mean(seq.dense(lambda x, mask: network(p, labels, x, mask), item[0]))

        return seq.sum(seq.map(one, items))

    def by_hand(p):
        whole = lambda y: lambda _: (jnp.array(y), jnp.ones(len(y), bool))
        return sum(network(p, whole(y), jnp.array(x), jnp.ones(len(x), bool))[0] for x, y in items)

    items, params = [(real(11, 4), [1, 2, 2]), (real(5, 4), [3])], fd.jit(new)()
    found = fd.jit(fd.value_and_grad(loss))(params, fd.pack(items))
    assert_close(found, fd.jit(fd.value_and_grad(by_hand))(params))


def test_every_list_gets_a_place_and_the_work_is_near_the_real_work():
    lists = lay_out(np.zeros(64, int), 1024, None, 300)
    sizes = _Sizes.of(lists)
    plan = jax.jit(lambda lengths: _Plan.of(sizes, lengths))
    worst = [np.full(64, n) for n in (1, 9, 17, 33, 65, 129, 257)]
    for lengths in [*worst, *(rng.choice([0, 1, 9, 17, 33, 65, 129], 64) for _ in range(50))]:
        lengths = np.where(np.cumsum(lengths) <= 1024 - 64, lengths, 1)
        group, rows, starts = map(np.asarray, plan(lengths))
        assert sorted(rows[rows >= 0]) == np.flatnonzero(lengths).tolist()
        spans = sorted((s, s + n) for s, n in zip(starts, lengths, strict=True) if n)
        assert (np.diff(np.ravel(spans)) >= 0).all()
        for g, chunk in zip(group, rows, strict=True):
            own = lengths[chunk[chunk >= 0]]
            assert len(own) == 0 if g == len(sizes.widths) else len(own) > 0
            assert all(n <= sizes.widths[g] <= max(2 * n, 8) for n in own)


@pytest.mark.parametrize(
    ("fn", "items", "message"),
    [
        (lambda x, m: x.sum(), [[1.0], []], r"result is float32\[\].*broadcast it"),
        (lambda x, m: x[:, None] * x, [[1.0] * 9, []], "Only the first axis"),
        (lambda x, m: x, [[{"a": [1]}], []], r"xs\[i\]\['a'\] is a list or a union"),
        (lambda x, m: x + rng.random(), [[1.0], []], "hidden state"),
    ],
)
def test_bad_input(fn, items, message):
    with pytest.raises(TypeError, match=message):
        seq.map(lambda xs: seq.dense(fn, xs), fd.pack(items))
