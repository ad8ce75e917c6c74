"""Sums are taken in float32 at least, and no cast changes a value without an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import functad as fd
from functad import seq

FLOATS = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "complex64"]
INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
INDICES = [*INTEGERS[1:], "int64", "uint64"]
FORMS = {"list": list, "array": jnp.asarray, "ragged": fd.pack}
REFUSED = (TypeError, ValueError, jax.errors.JaxRuntimeError)
N = 4096  # Past where a sum of equal terms stops growing: 256 in bfloat16, 2,048 in float16.


def exact(x):
    values = fd.unpack(x) if isinstance(x, fd.Ragged) else x
    return np.array(jax.tree.map(lambda y: np.asarray(y).astype(np.complex128), values))


def draw(dtype, size):
    """Seeded values: over the whole range of an integer dtype, and round 1 for floats."""
    rng = np.random.default_rng(size)
    if dtype in FLOATS:
        return rng.uniform(0.5, 1.5, size).astype(jnp.dtype(dtype))
    if dtype == "bool":
        return rng.random(size) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -(2**20)), min(limits.max, 2**20), size, dtype, True)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_dtype_in_every_form_gives_the_exact_result_rounded_once(dtype):
    xs, ids = draw(dtype, 6), np.arange(6) % 2
    wide = exact(xs)
    expected = {"sum": wide.sum(), "mean": wide.mean(), "segment": wide.reshape(-1, 2).sum(0)}
    if dtype != "complex64":
        expected |= {"max": wide.real.max(), "softmax": np.exp(wide - wide.real.max())}
        expected["softmax"] /= expected["softmax"].sum()

    def run(xs):
        results = {name: getattr(seq, name)(xs) for name in expected if name != "segment"}
        return results | {"segment": seq.segment(xs, ids, like=np.zeros(2))}

    precision = jnp.finfo(dtype if dtype in FLOATS else "float32")
    tolerance = max(float(precision.eps) / 2, 1e-5)
    for found in fd.jit(lambda forms: [run(xs) for xs in forms])([f(xs) for f in FORMS.values()]):
        for name, value in expected.items():
            atol = float(precision.tiny)
            np.testing.assert_allclose(exact(found[name]), value, tolerance, atol, err_msg=name)


def in_each(fn, xss):
    return seq.sum(seq.map(lambda xs: seq.sum(seq.map(fn, xs)), xss))


def f32(x):
    return x.astype("float32")


@jax.custom_jvp
def product(a, b):
    return a * b


product.defjvps(lambda t, _, a, b: t * b, lambda t, _, a, b: a * t)


def through_scan(w, x):
    return jax.lax.scan(lambda _, __: (w * x, None), x, length=1)[0]


def by_item(w, xss):
    def one(xs):
        mine = w * (seq.length(xs) > 0).astype(w.dtype)
        return seq.sum(seq.map(lambda x: f32(mine * x), xs))

    return seq.sum(seq.map(one, xss))


def per_item_gradient(w, xss):
    one = lambda xs: fd.grad(lambda w: seq.sum(seq.map(lambda x: f32(w * x), xs)))(w)
    return f32(w) * jax.lax.stop_gradient(seq.sum(seq.map(lambda xs: f32(one(xs)), xss)))


def scanned(w, xs):
    return seq.scan(lambda total, x: (total + f32(w * x), None), 0.0, xs)[0]


def zeros(xs):
    return seq.map(lambda x: (x < 0).astype(int), xs)


def unused_places(w, xss):
    places = seq.segment(w[None], np.array([-1]), like=seq.flatten(xss), initial=w)
    return seq.sum(seq.map(f32, places))


# Each uses `w` once for each of N elements, which are all 1.
USES = {
    "shared": lambda w, xss: in_each(lambda x: f32(w * x), xss),
    "broadcast": lambda w, xss: in_each(lambda x: f32(jnp.stack([w, x]))[0], xss),
    "cast inside": lambda w, xss: in_each(lambda x, v=f32(w): f32(v.astype(x.dtype) * x), xss),
    "matrix": lambda w, xss: in_each(lambda x: f32(x[None] @ w[None, None])[0], xss),
    "lookup": lambda w, xss: in_each(lambda x: f32(jnp.stack([w, w])[(x < 0).astype(int)]), xss),
    "jit and scan": lambda w, xss: in_each(lambda x: f32(jax.jit(through_scan)(w, x)), xss),
    "custom_jvp": lambda w, xss: in_each(lambda x: f32(product(w, x)), xss),
    "match": lambda w, xss: in_each(
        lambda x: fd.match(x > 0, {True: lambda _: f32(w * x), False: lambda _: 0.0}), xss
    ),
    "item's value": by_item,
    "per-item gradient": per_item_gradient,
    "array": lambda w, xss: seq.sum(seq.map(lambda x: f32(w * x), jnp.ones(N, w.dtype))),
    "take": lambda w, xss: seq.sum(
        seq.map(f32, seq.take(fd.pack([w, w]), zeros(seq.flatten(xss))))
    ),
    "scan": lambda w, xss: seq.sum(seq.map(lambda xs: scanned(w, xs), xss)),
    "scan of an array": lambda w, xss: scanned(w, jnp.ones(N, w.dtype)),
    "initial": unused_places,
}


@pytest.mark.parametrize("name", USES)
def test_a_value_that_many_elements_use_gets_its_whole_gradient(name):
    def gradient(xss):
        return fd.grad(USES[name])(jnp.ones((), fd.tree.leaves(xss)[0].dtype), xss)

    batches = [fd.Ragged.from_lengths(np.ones(N, dtype), [N, 0]) for dtype in ("bfloat16", "f2")]
    found = fd.jit(lambda batches: [gradient(xss) for xss in batches])(batches)
    assert [(g.dtype.name, float(g)) for g in found] == [("bfloat16", N), ("float16", N)]


def test_sums_over_python_lists_and_shards():
    one = np.ones((), jnp.float8_e4m3fn)  # Its sums stop growing at 16.
    taken = lambda w: seq.sum(seq.map(f32, seq.take([w, w], [0] * 32)))
    assert fd.grad(taken)(one) == seq.sum([one] * 32) == 32
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    items = np.array([16, 1, 1, 1], one.dtype)
    (batch,) = fd.batches(items, 4, sharding=NamedSharding(mesh, jax.P("data")))
    total = lambda w, xs: seq.sum(seq.map(lambda x: f32(w * x), xs))
    assert fd.jit(fd.grad(total))(one, batch) == np.float32(19).astype(one.dtype)


def test_the_greatest_of_nothing_is_no_nan_in_a_dtype_without_infinity():
    xss = fd.Ragged.from_lengths(np.ones(1, jnp.float8_e4m3fn), [1, 0])
    assert fd.unpack(fd.jit(lambda xss: seq.map(seq.max, xss))(xss)) == [1, -448]


def test_a_narrow_table_keeps_its_row_gradient():
    def loss(table, bags):
        step = lambda total, i: (total + f32(table[i, 0]), None)
        both = lambda bag: (
            seq.scan(step, 0.0, bag)[0] + seq.sum(seq.map(lambda i: table[i, 1], bag))
        )
        return seq.sum(seq.map(both, bags))

    table = jnp.ones((5, 2), "bfloat16")
    rows = fd.jit(fd.grad(loss, sparse=True))(table, fd.pack([[3, 3], [1]]))
    assert isinstance(rows, fd.Rows)
    assert rows.todense().tolist() == [[0, 0], [1, 1], [0, 0], [2, 2], [0, 0]]


@pytest.mark.parametrize("dtype", INDICES)
def test_an_index_of_any_dtype_means_its_value(dtype):
    limits, xs = np.iinfo(dtype), np.arange(300, dtype="float32")
    wanted = [0, 100, 127, 200, 299, 300, -1, -128, 2**31 + 5, 2**32 + 5, limits.max, limits.min]
    ids = [i for i in wanted if limits.min <= i <= limits.max]
    taken = [xs[i] if -300 <= i < 300 else np.nan for i in ids]
    counts = np.bincount([i for i in ids if 0 <= i < 300], minlength=300)

    def run(ids):
        ones = seq.map(lambda _: 1, ids)
        both = lambda xs: (seq.take(xs, ids), seq.segment(ones, ids, like=xs))
        return both(xs), both(fd.pack(xs))

    with jax.enable_x64(limits.bits == 64):
        found = fd.jit(run)(np.array(ids, dtype))
    for elements, places in found:
        np.testing.assert_array_equal(exact(elements).real, taken)
        np.testing.assert_array_equal(exact(places), counts)


def test_a_64_bit_index_is_not_wrapped_round_without_x64():
    far, xs = np.array([2**32 + 1]), jnp.arange(3.0)
    assert np.isnan(seq.take(xs, far)[0])
    assert np.isnan(fd.jit(lambda xs: seq.take(xs, far[0]))(fd.pack(xs)))
    assert seq.segment(jnp.ones(1), far, like=xs).tolist() == [0, 0, 0]


PAIRS = [
    ("uint8", -1),
    ("int8", 300),
    ("int8", 0.5),
    ("bool", 2),
    ("float16", 1e5),
    ("float16", 1e-9),
    ("bfloat16", 257),
    ("bfloat16", np.int32(257)),
    ("int8", np.uint8(200)),
    ("int32", np.uint32(7)),
]


@pytest.mark.parametrize(("dtype", "other"), PAIRS)
def test_a_value_beside_a_narrow_one_is_kept(dtype, other):
    def beside(xs):
        cases = {True: lambda _: seq.max(xs), False: lambda _: other}
        return seq.max(xs, initial=other), fd.match(seq.length(xs) > 0, cases)

    def run(xss, one):
        return seq.map(beside, xss), seq.sum([one * False, other])

    one = np.ones((), dtype)
    packed, total = fd.jit(run)(fd.Ragged.from_lengths(one[None], [1, 0]), one)
    np.testing.assert_allclose(exact(packed), [[1, 1], [other, other]], rtol=1e-6)
    np.testing.assert_allclose(exact(total), other, rtol=1e-6)


def test_a_python_number_that_fits_does_not_widen_the_result():
    for dtype, other in [("uint8", 255), ("bfloat16", 0.1), ("float16", -np.inf)]:
        xs = fd.pack(np.ones(1, dtype))
        cases = {True: lambda _, xs=xs: seq.max(xs), False: lambda _, other=other: other}
        chosen = jax.eval_shape(lambda flag, cases=cases: fd.match(flag, cases), True)
        assert chosen.dtype == seq.max(xs, initial=other).dtype == dtype


def last(start, xs):
    return seq.scan(lambda _, x: (x, x), start, xs)[0]


def test_a_start_that_fits_is_cast_to_what_the_steps_give():
    xss = fd.Ragged.from_lengths(np.ones(1, "bfloat16"), [1, 0])
    run = fd.jit(lambda start: seq.map(lambda xs: (last(start, xs), last(3, xs)), xss))
    assert fd.unpack(run(jnp.float32(0.5))) == [(1, 1), (0.5, 3)]
    with pytest.raises(REFUSED, match=r"start of seq\.scan's carry is float32.*as bfloat16"):
        fd.unpack(run(jnp.float32(0.1)))


BIG = np.array([2**40 + 1])
CHANGES = {
    "a fraction as a scan's start": lambda: last(0.5, fd.pack([1, 2])),
    "a negative start": lambda: last(-1, np.ones(2, "uint8")),
    "a traced float start": lambda: fd.jit(last)(2.0, fd.pack([1, 2])),
    "a 64-bit start": lambda: last(BIG[0], []),
    "a 64-bit initial": lambda: seq.max(fd.pack([1]), initial=BIG[0]),
    "a negative initial": lambda: seq.max(fd.pack(np.ones(1, "uint32")), initial=-1),
    "a large uint32": lambda: fd.jit(seq.max)([np.uint32(2**31), np.int32(1)]).item(),
    "a 64-bit element": lambda: seq.sum(list(BIG)),
    "a 64-bit result": lambda: seq.map(lambda _: BIG, jnp.ones(1)),
    "a 64-bit array to stack": lambda: seq.stack(BIG),
    "a 64-bit array to flatten": lambda: seq.flatten([BIG, BIG]),
    "a 64-bit array to take from": lambda: jax.jit(lambda i: seq.take(BIG, i))(0),
    "a 64-bit length": lambda: fd.Ragged.from_lengths(np.ones(3), [2**32 + 1, 2]),
    "a float past float32": lambda: fd.pack([1.0, 1e300]),
    "an id among floats": lambda: fd.pack([0.5, 2**24 + 1]),
    "ids among float arrays": lambda: fd.pack([np.ones(2), np.array([2**24 + 1])]),
    "integers that NumPy would make floats": lambda: fd.pack([-1, 2**63 + 1]),
    "a 64-bit value beside a traced one": lambda: jax.jit(lambda n: fd.pack([n, BIG[0]]))(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_cast_that_would_change_a_value_is_refused(name):
    with pytest.raises(REFUSED, match=r"would change|fits no JAX dtype|be rounded|add up"):
        CHANGES[name]()


def test_lengths_of_a_narrow_dtype_and_ints_beside_narrow_tracers():
    lengths = np.array([200, 100], "uint8")
    sums = lambda lengths: seq.map(seq.sum, fd.Ragged.from_lengths(np.ones(300), lengths))
    assert fd.unpack(fd.jit(sums)(lengths)) == [200, 100]
    assert fd.unpack(jax.jit(lambda n: fd.pack([n, 300]))(np.int8(1))) == [1, 300]
