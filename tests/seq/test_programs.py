"""Each program gives the value and gradient of a loop in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from tests.seq.reference import Circle, Kind, Path, check, molecules

PARAMS = {
    "a": jnp.float32(0.7),
    "w": jnp.array([0.3, -0.8]),
    "e": jnp.arange(6.0).reshape(3, 2) / 9,
}
PROGRAMS = []
program = lambda f: PROGRAMS.append(f) or f
xs_of = lambda s, p, m: s.map(lambda a: a.x * p["a"] + m.q, m.atoms)


@program
def closure_and_enum(s, p, m):
    return s.sum(s.map(lambda a: jnp.tanh(s.one_hot(a.kind) @ p["e"] + m.q) @ p["w"], m.atoms))


@program
def reductions(s, p, m):
    xs = xs_of(s, p, m)
    return s.mean(xs) + s.max(xs, initial=p["a"]) * s.min(xs, initial=2.0) + s.length(xs)


@program
def struct_results(s, p, m):
    pairs = s.map(lambda a: {"n": 1, "v": a.pos * p["w"]}, m.atoms)
    total = s.sum(pairs, initial={"n": 0, "v": jnp.zeros(2)})
    return total["v"] * total["n"]


@program
def three_levels(s, p, m):
    one = lambda a: jnp.sin(s.sum(s.map(lambda r: r * a.x * m.q * p["a"], a.shells)))
    return s.sum(s.map(one, m.atoms))


@program
def norms_of_padding(s, p, m):
    return s.sum(s.map(lambda a: jnp.linalg.norm(a.pos * p["w"]), m.atoms))


@program
def log_of_a_sum_in_padding_items(s, p, m):
    return jnp.log(s.sum(s.map(lambda row: (row @ p["w"]) ** 2, m.cloud)))


@program
def softmax(s, p, m):
    xs = xs_of(s, p, m)
    return s.sum(s.map(lambda w, a: w * a.pos[0], s.softmax(xs), m.atoms))


@program
def filter_with_lists_inside(s, p, m):
    kept = s.filter(lambda a: a.x > 0, m.atoms)
    return s.sum(s.map(lambda a: jnp.log(a.x * p["a"]) + s.sum(a.shells), kept))


@program
def take_and_segment(s, p, m):
    h = xs_of(s, p, m)
    messages = s.map(lambda b: s.take(h, b.i) * s.take(h, -1), m.bonds)
    ids, total = s.map(lambda b: b.j, m.bonds), 0.0
    for k, how in enumerate(["sum", "mean", "max", "min"]):
        got = s.segment(messages, ids, like=m.atoms, reduce=how)
        total += s.sum(s.map(lambda g, x, k=k: jnp.clip(g, -50, 50) * jnp.sin(x + k), got, h))
    return total / 20


@program
def segment_into_classes(s, p, m):
    ids = s.map(lambda a: jnp.argmax(s.one_hot(a.kind)), m.atoms)
    sums = s.segment(xs_of(s, p, m), ids, like=jnp.zeros(3))
    return s.sum(s.map(lambda x, row: x * row[1], sums, p["e"]))


@program
def take_an_element_with_a_list(s, p, m):
    one = lambda b: s.sum(s.map(lambda r: r * p["a"] * b.i, s.take(m.atoms, b.j).shells))
    return s.sum(s.map(one, m.bonds))


@program
def all_pairs(s, p, m):
    def attend(a):
        scores = s.softmax(s.map(lambda b: (a.pos * p["w"]) @ b.pos, m.atoms))
        return s.sum(s.map(lambda w, b: w * (b.x + s.sum(b.shells)), scores, m.atoms))

    return s.sum(s.map(attend, m.atoms))


@program
def all_pairs_returned_and_flattened(s, p, m):
    rows = s.map(lambda a: s.filter(lambda b: b.x > a.x, m.atoms), m.atoms)
    return s.sum(s.map(lambda b: b.x * p["a"] + s.sum(b.shells), s.flatten(rows)))


@program
def outer_list_reduced_inside(s, p, m):
    xs = xs_of(s, p, m)
    return s.sum(s.map(lambda x: (x - s.mean(xs)) ** 2, xs))


@program
def flatten_forms(s, p, m):
    shells = s.flatten(s.map(lambda a: a.shells, m.atoms))
    coordinates = s.flatten(s.map(lambda a: a.pos, m.atoms))
    twice = s.flatten(s.map(lambda a: [a.x, p["a"]], m.atoms))
    return s.scan(
        lambda c, x: (c * p["a"] + x, None), 0.0, s.flatten([shells, coordinates, twice])
    )[0]


@program
def scan_with_results(s, p, m):
    def step(carry, a):
        h, n = carry
        return (jnp.tanh(h * p["w"] + a.pos + s.sum(a.shells)), n + 1), jnp.log(a.x**2) * h + n

    (h, n), ys = s.scan(step, (0.5, 0), m.atoms)
    return jnp.sum(h * jnp.ones(2)) + n + s.sum(s.map(lambda y, a: jnp.sum(y * a.pos), ys, m.atoms))


@program
def scan_carrying_a_list(s, p, m):
    step = lambda h, b: (s.map(lambda x: jnp.sin(x + s.take(h, b.i)), h), None)
    return s.sum(s.scan(step, xs_of(s, p, m), m.bonds)[0])


@program
def match_enum_without_nan(s, p, m):
    def one(a):
        x = a.x * p["a"]
        cases = {Kind.LOG: lambda _: jnp.log(x), Kind.ROOT: lambda _: jnp.sqrt(x), ...: lambda _: x}
        return s.match(a.kind, cases)

    return s.sum(s.map(one, m.atoms))


@program
def match_union_with_lists(s, p, m):
    logs = lambda path: s.sum(s.map(lambda x: jnp.log(x * p["a"]), path.steps))
    area = lambda c: jnp.log(c.r * p["a"]) * s.sum(xs_of(s, p, m))
    return s.match(m.shape, {Circle: area, Path: logs, None: lambda _: 1})


@program
def match_optional(s, p, m):
    one = lambda b: s.match(b.order, {None: lambda _: p["w"], float: lambda x: p["w"] / x})
    return s.sum(s.map(lambda b: one(b)[0], m.bonds))


@program
def match_guards_inner_lists(s, p, m):
    logs = lambda _: s.sum(s.map(lambda a: jnp.log((m.q - 2) * p["a"] * a.x**2), m.atoms))
    never = lambda _: jnp.sqrt(-p["a"])
    return sum(
        s.match(c, {True: f, False: lambda _: 0.0}) for c, f in [(m.q > 2, logs), (m.q < 0, never)]
    )


@program
def match_returning_lists(s, p, m):
    xs = xs_of(s, p, m)
    same = s.match(m.q > 1, {True: lambda _: s.map(jnp.sin, xs), False: lambda _: xs})
    other = s.match(m.shape, {Path: lambda x: x.steps, Circle: lambda _: same, None: lambda _: []})
    return s.sum(same) + s.sum(s.map(lambda x: x * p["a"], other))


@program
def match_inside_all_pairs(s, p, m):
    pair = lambda d: s.match(d > 0, {True: lambda _: jnp.sqrt(d * p["a"]), False: lambda _: 0.0})
    return s.sum(s.map(lambda a: s.sum(s.map(lambda b: pair(a.x - b.x), m.atoms)), m.atoms))


@program
def random_keys(s, p, m):
    keys = s.split_key(jax.random.fold_in(jax.random.key(1), s.length(m.bonds)), m.atoms)
    return s.sum(s.map(lambda x, key: x * jax.random.normal(key), xs_of(s, p, m), keys))


@program
def array_inside(s, p, m):
    xs = xs_of(s, p, m)
    return s.sum(s.map(lambda row: s.sum(s.map(lambda x: jnp.sin(x * row[1]), xs)), p["e"]))


@program
def vmap_inside(s, p, m):
    return jax.vmap(lambda w: s.sum(s.map(lambda a: jnp.sin(a.x * w), m.atoms)) + w)(p["w"])


@program
def jit_and_checkpoint_inside(s, p, m):
    spread = s.jit(lambda xs: s.sum(s.map(jnp.square, xs)))
    xs = xs_of(s, p, m)
    both = spread(xs) + s.sum(s.map(lambda x: x * spread(xs), xs))
    return jax.checkpoint(lambda a: s.sum(s.map(lambda x: jnp.sin(a * x), xs)))(p["a"]) + both / 9


@program
def lax_scan_over_layers(s, p, m):
    layer = lambda h, w: (s.map(lambda x, a: jnp.sin(x * w + s.mean(h) + a.x), h, m.atoms), None)
    return s.sum(jax.lax.scan(layer, xs_of(s, p, m), p["w"])[0])


@program
def lax_cond_by_item(s, p, m):
    return jax.lax.cond(m.q > 1, lambda: s.sum(xs_of(s, p, m)) + p["a"], lambda: p["a"] ** 2)


@program
def gradient_inside_for_parameters(s, p, m):
    energy = lambda w: jnp.sin(s.sum(s.map(lambda row: jnp.tanh(row @ w * m.q), m.cloud)))
    return jnp.linalg.norm(s.grad(energy)(p["w"]))


@program
def forces(s, p, m):
    def energy(pos):
        spring = lambda b: jnp.sin((s.take(pos, b.i) - 2 * s.take(pos, b.j)) @ p["w"])
        return s.sum(s.map(spring, m.bonds)) * s.max(s.map(jnp.sum, pos), initial=0.0)

    pos = s.map(lambda a: a.pos, m.atoms)
    if isinstance(pos, list) and not pos:
        return 0.0
    moved = s.tree_map(lambda x, g: x - p["a"] * g, pos, s.grad(energy)(pos))
    return s.sum(s.map(lambda x: x @ x, moved))


@program
def gradient_inside_through_pairs_match_and_scan(s, p, m):
    def energy(xs):
        pair = lambda d: s.match(d > 0, {True: lambda _: jnp.sqrt(d), False: lambda _: d * p["a"]})
        pairs = s.map(lambda x: s.sum(s.map(lambda y: pair(x - y - 0.1), xs)), xs)
        return s.sum(s.scan(lambda c, x: (jnp.sin(c + x), c * x), 0.3, pairs)[1])

    xs = s.map(lambda row: row @ p["w"], m.cloud)
    return s.sum(s.map(lambda g, x: g * x, s.grad(energy)(xs), xs))


@program
def second_derivative_inside(s, p, m):
    f = lambda a: a * s.sum(s.map(lambda row: jnp.sin(a * row[0]), m.cloud))
    return jax.grad(jax.grad(f))(p["a"]) + jax.jvp(f, (p["a"],), (jnp.float32(m.q),))[1]


@program
def custom_vjp_over_a_list(s, p, m):
    scale = s.custom_vjp(lambda a, xs: s.map(lambda x: a * x, xs))

    def backward(saved, gs):
        a, xs = saved
        return 2 * s.sum(s.map(jnp.multiply, xs, gs)), s.map(lambda g: a * g, gs)

    scale.defvjp(lambda a, xs: (s.map(lambda x: a * x, xs), (a, xs)), backward)
    return s.sum(s.map(jnp.sin, scale(p["a"], s.map(lambda row: row @ p["w"], m.cloud))))


@program
def fd_loop_over_layers(s, p, m):
    def layer(_, state):
        h, shared = state
        return s.map(lambda x: jnp.sin(x * shared + s.mean(h)), h), shared * p["a"]

    loop = (lambda f, x, _: f(1, f(0, x))) if s.length is len else fd.loop
    h, shared = loop(layer, (s.map(lambda row: row @ p["w"], m.cloud), p["a"]), 2)
    return s.sum(h) * shared


@program
def custom_rule_with_a_shared_parameter(s, p, m):
    loop = (lambda f, x, _: f(1, f(0, x))) if s.length is len else fd.loop
    return s.sum(s.map(lambda a: loop(lambda _, y: jnp.sin(y * p["a"]), a.pos[0], 2), m.atoms))


@pytest.mark.parametrize("model", PROGRAMS, ids=lambda f: f.__name__)
def test_packed_and_plain_agree_with_a_loop(model):
    check(model, PARAMS, molecules())


@pytest.mark.parametrize("model", [norms_of_padding, take_and_segment, match_enum_without_nan])
def test_no_elements_at_all(model):
    items = molecules([(0, 0), (0, 0), (2, 1)])
    packed = next(iter(fd.batches(items, 2)))
    check(model, PARAMS, items[:2], packed=packed)


def test_checker_objects_to_a_wrong_gradient():
    def model(s, p, m):
        return p["a"] if s.length is len else jax.lax.stop_gradient(p["a"])

    with pytest.raises(AssertionError):
        check(model, PARAMS, molecules())


def test_gradient_for_a_ragged_is_a_ragged_with_the_plain_gradient():
    items = molecules()
    loss = lambda ms: fd.seq.sum(fd.seq.map(lambda m: three_levels(fd.seq, PARAMS, m), ms))
    packed, plain = fd.jit(fd.grad(loss))(fd.pack(items)), fd.grad(loss)(items)
    assert isinstance(packed, fd.Ragged)
    found = fd.unpack(packed)
    assert found[0].name is found[0].atoms[0].kind is found[0].bonds[0].i is None
    for m, expected in zip(found, plain, strict=True):
        for a, b in zip(fd.tree.leaves(m), fd.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
