"""The maths functions of native kernels, against C's in wider arithmetic and against XLA's."""

import math

import jax
import numpy as np
import pytest

from functad.codegen import LIBRARY, CellProgram, Graph, native
from functad.codegen.native._maths import EXPANSIONS

pytestmark = pytest.mark.cpu

COUNT = 8192
BINARY = ("pow", "atan2", "rem")
EXACT = {
    **{name: getattr(np, f"arc{name[1:]}") for name in EXPANSIONS if name.startswith("a")},
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(float)),
}


def run_natively(name, *args):
    dtype = args[0].dtype
    graph = Graph()
    x, *rest = (graph.node("argument", dtype, i) for i in range(len(args)))
    out = x.apply(name, *rest)
    code = native.Code(native.host())
    lanes = code.width(dtype)
    emitter = native.Emitter(code, lanes, {})
    emitter.prepare(CellProgram([out]))
    with code.loop(0, COUNT, lanes) as i:
        cells = emitter.cells(lambda node: native.load(code.buffer(node.key, dtype) + i, lanes))
        native.store(code.buffer(len(args), dtype) + i, cells.vector(out))
    kernel = native.compile_kernel(code.finish(), code.target)
    return np.asarray(kernel(args, [jax.ShapeDtypeStruct((COUNT,), dtype)], tasks=[1])[0])


def arguments(name, dtype):
    """Every special value or pair of them, and then numbers from each function's hard ranges."""
    rng = np.random.default_rng(0)
    top = math.log(np.finfo(dtype).max)
    special = np.array([0, 0.5, 1, 2, 2.5, 3, 1e10, 1e-30, np.finfo(dtype).max, np.inf, np.nan])
    special = np.concatenate([special, -special])

    def draw():
        kinds = [
            *(rng.uniform(-size, size, COUNT) for size in (1, 4, 30, 1.2 * top)),
            np.exp(rng.uniform(-0.8 * top, top, COUNT)) * rng.choice([-1, 1], COUNT),
            1 + rng.normal(size=COUNT) * np.exp(rng.uniform(-15, 0, COUNT)),
            rng.integers(5000, size=COUNT) * np.pi / 2,
            rng.integers(-9, 9, COUNT),
        ]
        return np.choose(rng.integers(len(kinds), size=COUNT), kinds)

    firsts = np.meshgrid(special, special) if name in BINARY else [special]
    return [np.concatenate([x.ravel(), draw()])[:COUNT].astype(dtype) for x in firsts]


def ulps(got, want):
    """The distance in units of the last place. A wrong NaN, infinity or zero is infinitely far."""
    rounded = want.astype(got.dtype)
    rounded = np.where(abs(rounded) < np.finfo(got.dtype).tiny, rounded * 0, rounded)
    same = (got == rounded) & (np.signbit(got) == np.signbit(rounded))
    ordinary = np.isfinite(rounded) & (rounded != 0) & np.isfinite(got)
    distance = np.where(ordinary, abs(got - want) / np.spacing(abs(rounded)), np.inf)
    return np.where(same | (np.isnan(got) & np.isnan(want)), 0, distance)


def test_every_function_of_the_library_is_expanded():
    assert {*EXPANSIONS, "sqrt", "floor", "ceil"} == {*LIBRARY, "rem"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EXPANSIONS)
def test_within_4_ulp_and_with_the_limits_of_xla(name, dtype, x64):
    args = arguments(name, dtype)
    got = run_natively(name, *args)
    xla = np.asarray(getattr(jax.lax, name)(*args))
    with np.errstate(all="ignore"):
        exact = (EXACT.get(name) or getattr(np, name))(*(x.astype(np.longdouble) for x in args))
        error = ulps(got, exact)
    assert error.max() <= 4, [x[error.argmax()] for x in args]
    for limit in (np.isnan, np.isposinf, np.isneginf):
        np.testing.assert_array_equal(limit(got), limit(xla))


def test_the_measure_sees_small_errors_and_signs():
    got = np.array([1 + 5 * 2**-23, 0, np.nan], "float32")
    with np.errstate(all="ignore"):
        assert ulps(got, np.array([1, -0.0, 1])).tolist() == [5, np.inf, np.inf]
