"""The list functions on each form of list, and their errors."""

import enum
import graphlib
import math
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from functad.core import equations
from tests.seq import test_programs
from tests.seq.reference import LOOPS, Circle, Kind, Path, molecules, ours

PROGRAMS = {
    "map": lambda s, xs: s.map(lambda x, y: x * y, xs, s.map(jnp.sin, xs)),
    "structs": lambda s, xs: s.map(lambda t: t[0] + t[1], s.map(lambda x: (x, 1), xs)),
    "reductions": lambda s, xs: [f(xs) for f in (s.sum, s.mean, s.max, s.min, s.length)],
    "initial": lambda s, xs: [f(xs, initial=7.0) for f in (s.sum, s.mean, s.max, s.min)],
    "softmax": lambda s, xs: s.softmax(s.map(lambda x: 100 * x, xs)),
    "filter": lambda s, xs: s.filter(lambda x: x > 0, xs),
    "scan": lambda s, xs: s.scan(lambda c, x: (c + x, c * x), 1, xs)[1],
    "flatten": lambda s, xs: s.flatten(s.map(lambda x: x * jnp.arange(2.0), xs)),
    "keys": lambda s, xs: s.map(jax.random.uniform, s.split_key(jax.random.key(3), xs)),
    "segment": lambda s, xs: s.segment(
        xs, s.map(lambda x: jnp.int32(x), xs), like=xs, reduce="min"
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("xs", [[], [2.0, -1.0, 0.5, 7.0]], ids=["empty", "four"])
def test_every_form_gives_the_same_values(name, xs):
    run = lambda xs: PROGRAMS[name](ours(), xs)
    packed = fd.jit(lambda xs: seq.filter(lambda x: x < 9, xs))(fd.pack([9.0, *xs]))
    results = [run(xs), fd.jit(run)(xs), run(np.float32(xs)), fd.jit(run)(jnp.float32(xs))]
    results += [run(packed), fd.jit(run)(packed)]
    results += fd.unpack(fd.jit(lambda xss: seq.map(run, xss))(fd.pack([[3.0], xs])))[1:]
    expected = np.float32(PROGRAMS[name](LOOPS, xs))
    for result in results:
        np.testing.assert_allclose(np.float32(list(result)), expected, rtol=1e-5, atol=1e-30)


def test_reductions_of_integers_and_half_precision():
    f = lambda xs: (seq.max(xs), seq.mean(xs), seq.sum(seq.map(lambda x: x > 1, xs)))
    assert fd.unpack(seq.map(f, fd.pack([[1, 2], []]))) == [(2, 1.5, 1), (-(2**31), 0, 0)]
    ones = fd.Ragged.from_lengths(jnp.ones(1024, jnp.bfloat16), [1024, 0])
    sums = seq.stack(seq.map(seq.sum, ones))
    assert sums.dtype == jnp.bfloat16 and sums.tolist() == [1024, 0]


def test_ties_share_the_gradient():
    loss = lambda xss: seq.sum(seq.map(seq.max, xss))
    items, expected = [[1.0, 1.0, 0.0], [2.0]], [[0.5, 0.5, 0], [1]]
    assert fd.grad(loss)(items) == fd.unpack(fd.grad(loss)(fd.pack(items))) == expected


def test_dropout_gives_each_element_its_own_mask():
    def masks(xss):
        drop = lambda x, key: x * jax.random.bernoulli(key, 0.5, (32,))
        one = lambda xs, key: seq.map(drop, xs, seq.split_key(key, xs))
        return seq.flatten(seq.map(one, xss, seq.split_key(jax.random.key(0), xss)))

    items = [[1.0, 1.0], [], [1.0, 1.0, 1.0]]
    found = seq.stack(fd.jit(masks)(fd.pack(items)))
    assert len(np.unique(found, axis=0)) == 5
    np.testing.assert_array_equal(found, seq.stack(masks(items)))


def test_sum_of_norms_has_a_finite_gradient_when_padded():
    loss = lambda vs: seq.sum(seq.map(jnp.linalg.norm, vs))
    gradient = fd.jit(fd.grad(loss))(fd.pack([np.array([3.0, 4.0])]))
    np.testing.assert_allclose(fd.tree.leaves(gradient)[0], [[0.6, 0.8]] + [[0, 0]] * 7, rtol=1e-6)


def test_padding_of_a_result_takes_no_cotangent():
    xss = fd.pack([[1.0, 2.0], [3.0]])
    scaled = lambda w: seq.map(lambda xs: seq.map(lambda x: w * x, xs), xss)
    assert jax.value_and_grad(lambda w: fd.tree.leaves(scaled(w))[0].sum())(2.0) == (12, 6)


def test_an_index_outside_its_list_never_reaches_a_neighbour():
    items = [([1.0, 2.0], [2, -3, -1]), ([4.0], [1, -2, 0]), ([8.0, 16.0], [-3, 5, 1])]
    read = lambda xs, ids: seq.take(xs, ids)
    write = lambda xs, ids: seq.segment(seq.map(lambda _: 1.0, ids), ids, like=xs)
    run = lambda f: fd.unpack(fd.jit(lambda items: seq.map(lambda t: f(*t), items))(fd.pack(items)))
    nan = np.nan
    np.testing.assert_array_equal(run(read), [[nan, nan, 2], [nan, nan, 4], [nan, nan, 16]])
    assert run(write) == [[0, 0], [1], [0, 1]] == [write(*item) for item in items]
    total = lambda items: seq.sum(seq.map(lambda t: seq.sum(read(*t)), items))
    assert [xs for xs, _ in fd.grad(total)(fd.pack(items))] == [[0, 1], [1], [0, 1]]
    for xs in ([1.0], np.ones(1), fd.pack([1.0])):
        with pytest.raises(IndexError, match="index 1 is outside a list of 1"):
            seq.take(xs, 1)


def test_lists_packed_apart_can_be_mapped_together():
    a, b = fd.pack([[1.0], [2.0, 3.0]]), fd.Ragged.from_lengths(np.arange(3.0), [1, 2])
    add = fd.jit(lambda a, b: seq.map(lambda xs, ys: seq.map(jnp.add, xs, ys), a, b))
    assert fd.unpack(add(a, b)) == [[1.0], [3.0, 5.0]]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="equal length"):
        fd.unpack(add(a, fd.pack([[1.0, 2.0], [3.0]])))


@pytest.mark.parametrize("first", [list, np.array, fd.pack])
@pytest.mark.parametrize("second", [list, np.array, fd.pack])
def test_unequal_lengths_are_refused(first, second):
    with pytest.raises(ValueError, match="list 1 has 1 elements and list 0 has 2"):
        seq.map(jnp.add, first([1.0, 2.0]), second([1.0]))
    assert list(seq.map(jnp.add, first([1.0, 2.0]), second([1.0, 3.0]))) == [2, 5]


def test_lengths_count_only_in_the_case_that_is_taken():
    def one(t):
        return fd.match(
            t[1], {None: lambda _: 0.0, list: lambda ws: seq.sum(seq.map(jnp.multiply, t[0], ws))}
        )

    items = [([1.0], None), ([2.0, 3.0], [1.0, 2.0]), ([4.0], None)]
    run = fd.jit(lambda items: seq.map(one, items))
    assert [fd.unpack(run(batch)) for batch in fd.batches(items, 2)] == [[0, 8], [0]]


def test_enums_by_definition_order():
    Level = enum.IntEnum("Level", {"HIGH": 9, "LOW": 2})
    f = lambda k, n: (
        fd.ordinal(k),
        k == Kind.LOG,
        k != Kind.LOG,
        n == 2,
        n.value,
        fd.one_hot(n)[1],
    )
    items = [(Kind.ROOT, Level.HIGH), (Kind.LOG, Level.LOW)]
    expected = [(2, False, True, False, 9, 0), (1, True, False, True, 2, 1)]
    assert [f(*t) for t in items] == fd.unpack(seq.map(lambda t: f(*t), fd.pack(items))) == expected
    swap = lambda k: fd.match(k, {Kind.LOG: lambda _: Kind.LIN, ...: lambda k: k})
    assert fd.unpack(seq.map(swap, fd.pack(list(Kind)))) == [Kind.LIN, Kind.LIN, Kind.ROOT]


def test_stack():
    found = seq.stack(
        fd.pack([{"k": Kind.LOG, "s": "a", "xs": [1.0]}, {"k": Kind.LIN, "s": "b", "xs": []}])
    )
    assert (found["k"].tolist(), found["s"], list(found["xs"])) == ([1, 0], ["a", "b"], [[1.0], []])


def test_tree_map_leaves_the_layout_alone():
    packed = fd.pack([(Kind.LOG, [1.0, 2.0]), (Kind.ROOT, [])])
    assert fd.unpack(fd.tree.map(lambda x: 2 * x, packed)) == [(Kind.LOG, [2, 4]), (Kind.ROOT, [])]


def test_vmap_over_parameters_and_over_batches():
    loss = lambda w, xss: seq.sum(
        seq.map(lambda xs: seq.sum(seq.map(lambda x: w * x, xs)) ** 2, xss)
    )
    a, b = fd.pack([[1.0], [2.0, 3.0]]), fd.pack([[4.0]])
    assert fd.vmap(fd.grad(loss), (0, None))(jnp.array([1.0, 2.0]), a).tolist() == [52, 104]
    both = jax.tree.map(lambda *xs: jnp.stack(xs), a, b)
    assert fd.vmap(fd.grad(loss), (None, 0))(1.0, both).tolist() == [52, 32]
    with pytest.raises(ValueError, match="extra leading axes"):
        seq.length(both)


FLAT = "three_levels softmax filter_with_lists_inside take_and_segment segment_into_classes "
FLAT += "outer_list_reduced_inside match_enum_without_nan match_union_with_lists random_keys "
FLAT += "match_returning_lists lax_scan_over_layers lax_cond_by_item forces vmap_inside"


@pytest.mark.parametrize("name", [*FLAT.split(), "all_pairs"])
def test_work_does_not_grow_with_the_longest_list(name):
    items = fd.pack(molecules([(100, 100)] + [(1, 1)] * 3) * 1 + molecules([(1, 1)]) * 60)
    model = getattr(test_programs, name)
    loss = lambda p: seq.sum(seq.map(lambda m: jnp.sum(model(ours(), p, m)), items))
    jaxpr = jax.make_jaxpr(fd.grad(loss))(test_programs.PARAMS)
    largest = max(math.prod(v.aval.shape) for eqn in equations(jaxpr) for v in eqn.outvars)
    # 64 items padded to 100 would be 6,400. The names, at 16 bytes an item, are the largest flat.
    assert (largest <= 1024) == (name != "all_pairs")


def _each(fn):
    return lambda: fd.jit(lambda ms: seq.map(fn, ms))(fd.pack(molecules()))


def _each_atom(fn):
    return _each(lambda m: seq.map(fn, m.atoms))


def _loop_by_item(m):
    step = lambda c: (c[0] + 1, seq.map(jnp.sin, c[1]))
    return jax.lax.while_loop(lambda c: c[0] < m.q, step, (0, seq.map(lambda a: a.x, m.atoms)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (_each(lambda m: [a.x for a in m.atoms]), TypeError, r"`for`.*seq\.map"),
        (_each(lambda m: len(m.atoms)), TypeError, r"len\(\).*seq\.length"),
        (_each(lambda m: 1 if m.atoms else 0), TypeError, r"`if`.*seq\.length"),
        (_each(lambda m: 1 if m.q > 0 else 0), TypeError, r"branch on an element with fd\.match"),
        (_each(lambda m: m.cloud != 0), TypeError, r"seq\.map"),
        (_each(lambda m: m.atoms == []), TypeError, r"`==`.*seq\.length"),
        (_each(lambda m: getattr(m.shape, "r", 0.0)), TypeError, r"fd\.match"),
        (_each(lambda m: fd.match(m.q, {int: abs, float: abs})), TypeError, "share one column"),
        (
            lambda: fd.tree.map(jnp.add, fd.pack([[1.0], []]), fd.pack([[], [1.0]])),
            ValueError,
            "do not line up",
        ),
        (_each(lambda m: m.atoms[0]), TypeError, r"seq\.take"),
        (_each(lambda m: seq.stack(m.atoms)), TypeError, "outside jit"),
        (lambda: fd.jit(len)(fd.pack([1.0])), TypeError, r"seq\.length"),
        (_each(lambda m: m.cloud @ jnp.ones(2)), TypeError, "first axis differs.*seq.map"),
        (_each(lambda m: m.name == "m0"), TypeError, "string.*enum"),
        (_each(lambda m: f"{m.name}"), TypeError, "string"),
        (_each(lambda m: m.name.upper()), TypeError, "string"),
        (_each(lambda m: m.shape.r), TypeError, r"None \| Circle \| Path.*fd\.match"),
        (_each_atom(lambda a: {Kind.LIN: 1.0}[a.kind]), TypeError, r"Kind.*fd\.match"),
        (_each_atom(lambda a: fd.match(a.kind, {Kind.LIN: fd.ordinal})), ValueError, "Kind.LOG"),
        (
            _each(lambda m: fd.match(m.shape, {Circle: id, None: id})),
            ValueError,
            "no case for Path",
        ),
        (lambda: fd.match(Path([]), {Circle: id}), ValueError, r"no case for Path.*`\.\.\.`"),
        (lambda: fd.match(1, {1: id}), TypeError, "A case is"),
        (
            _each(lambda m: fd.match(m.shape, {None: lambda _: None, ...: lambda _: 1.0})),
            TypeError,
            "same structure",
        ),
        (_each(lambda m: seq.sum(m.atoms)), TypeError, r"xs\[i\]\.kind.*seq\.map"),
        (lambda: seq.sum([Circle(1.0), Path([1.0])]), ValueError, r"xs\[1\]"),
        (lambda: seq.map(abs, 1.0), TypeError, "takes a list"),
        (lambda: seq.take([1.0], 0.0), TypeError, "integer index"),
        (lambda: seq.segment([1.0], [0.0], like=[1]), TypeError, "integer"),
        (lambda: seq.segment([1.0], [0, 0], like=[1]), ValueError, "equal length"),
        (lambda: seq.segment([1.0], [0], like=[1], reduce="median"), ValueError, "median"),
        (lambda: seq.filter(lambda x: x > 0, np.ones((2, 2))), TypeError, "one bool"),
        (
            lambda: seq.scan(lambda c, x: (c[:1], x), np.ones(2), np.ones(2)),
            TypeError,
            "carry starts",
        ),
        (lambda: fd.one_hot(2), TypeError, "enum member"),
        (_each(_loop_by_item), TypeError, "differs by item"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_tracer_leaks():
    loss = lambda w, xss: seq.sum(seq.map(lambda xs: seq.sum(seq.map(lambda x: w * x, xs)), xss))
    with jax.checking_leaks():
        assert fd.jit(fd.grad(loss))(1.0, fd.pack([[1.0, 2.0], []])) == 3


def test_segment_with_an_initial_value():
    run = lambda t: seq.segment(t[0], t[1], like=t[2], reduce="max", initial=t[3] * jnp.ones(2))
    items = [([np.float32([-1, -2])], [1], [0, 0], 7.0), ([], [], [0], 9.0)]
    for found in (seq.map(run, items), fd.unpack(seq.map(run, fd.pack(items)))):
        assert [np.stack(rows).tolist() for rows in found] == [[[7, 7], [-1, -2]], [[9, 9]]]


def test_optional_values_match_as_they_do_unpacked():
    items = [(Kind.LOG, 1), (None, None), (Kind.LIN, 2.5)]
    f = lambda t: (t[0] == Kind.LOG, fd.match(t[1], {None: lambda _: 0.0, float: lambda x: x}))
    assert seq.map(f, items) == fd.unpack(seq.map(f, fd.pack(items))) == [(1, 1), (0, 0), (0, 2.5)]


def test_a_rule_that_is_not_linear_does_not_count_padding():
    penalised = jax.custom_vjp(lambda x: x)
    penalised.defvjp(lambda x: (x, x), lambda x, g: (g + x,))
    one = lambda w, x: fd.match(x > 1, {True: lambda _: penalised(w * x), False: lambda _: 0.0})
    loss = lambda w, xs: seq.sum(seq.map(lambda x: one(w, x) + jax.jit(penalised)(w * x), xs))
    assert fd.grad(loss)(1.0, [1.0, 2.0, 3.0]) == fd.grad(loss)(1.0, fd.pack([1.0, 2.0, 3.0])) == 38


@pytest.mark.parametrize("outputs", [3, 8])
def test_a_jacobian_is_not_mistaken_for_a_list(outputs):
    jacobian = fd.jacrev(lambda xs: seq.sum(xs) * jnp.arange(1.0 * outputs))(fd.pack([1.0, 2.0]))
    with pytest.raises(ValueError, match="extra leading axes"):
        fd.unpack(jacobian)
    assert fd.unpack(fd.tree.map(lambda x: x[2], jacobian)) == [2, 2]


def test_the_modules_import_each_other_in_one_order():
    imports = {}
    for path in pathlib.Path(seq.__file__).parent.glob("_[a-z]*.py"):
        # An import inside a function counts too.
        lines = re.findall(r"from functad\.seq(?:\.(\w+) import| import (.*))", path.read_text())
        imports[path.stem] = {name for one, many in lines for name in (one or many).split(", ")}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
