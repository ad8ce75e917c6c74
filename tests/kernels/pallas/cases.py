"""Cells, a plain JAX reference, and the one checker that every target goes through."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from functad.core import compat
from functad.kernels import pallas
from functad.kernels._boundary import Field
from functad.kernels._cell import Cell
from tests.kernels.reference import plain, sides_of

F32 = np.float32
# On a CPU, optimising these programs takes far longer than running them.
QUICKLY = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}


@dataclasses.dataclass(frozen=True)
class Case:
    """`fun(*shared, *windows)`. `shared` has shapes, and `fields` each field's channels."""

    fun: Callable
    radius: tuple = (1,)
    grid: tuple = (9,)
    boundary: object = "edge"
    shared: tuple = ()
    fields: tuple = ((),)
    dtype: type = F32
    integers: tuple = ()  # The dtypes of further fields, which hold 0 to 3.
    positive: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def build(self, seed=0):
        rng = np.random.default_rng(seed)
        draw = (lambda s: rng.uniform(0.2, 0.9, s)) if self.positive else rng.standard_normal
        shared = [np.asarray(draw(s) / 2).astype(self.dtype) for s in self.shared]
        fields = [draw(self.grid + c).astype(self.dtype) for c in self.fields]
        fields += [rng.integers(0, 4, self.grid).astype(dtype) for dtype in self.integers]
        return self.cell(shared, fields), shared, fields

    def cell(self, shared, fields):
        window, ndim = tuple(2 * r + 1 for r in self.radius), len(self.radius)
        windows = [jax.ShapeDtypeStruct(window + x.shape[ndim:], x.dtype) for x in fields]
        jaxpr, constants = compat.open_constants(jax.make_jaxpr(self.fun)(*shared, *windows))
        shared[:0] = map(np.asarray, constants)
        field = Field(sides_of(self.boundary, ndim))
        return Cell(jaxpr, len(shared), self.radius, (field,) * len(fields))


def reference(case, shared, fields):
    """Build every window, and map the cell over them."""
    own = shared[len(shared) - len(case.shared) :]
    mapped = plain(lambda own, *windows: case.fun(*own, *windows), case.radius, case.boundary)
    return jax.tree.leaves(mapped(own, *fields))


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def both_passes(case, target, wanted=None, backward=pallas.backward):
    """A function that runs the forward and the backward kernels, and its arguments."""
    cell, shared, fields = case.build()
    rng = np.random.default_rng(1)
    cotangents = [
        rng.standard_normal(case.grid + a.shape).astype(a.dtype) if is_float(a) else None
        for a in cell.out_avals
    ]
    constants = len(shared) - len(case.shared)
    wanted = wanted or [i >= constants and is_float(x) for i, x in enumerate(shared + fields)]

    def run(shared, fields, cotangents):
        outs = pallas.forward(cell, shared, fields, target=target)
        return outs, backward(cell, shared, fields, cotangents, wanted, target=target)

    return run, (shared, fields, cotangents), wanted


def check(case, target, wanted=None, backward=pallas.backward):
    """Values and gradients agree with the reference, and a second run gives the same bits."""
    run, args, wanted = both_passes(case, target, wanted, backward)
    narrow = np.dtype(case.dtype).itemsize < 4

    def expected(shared, fields, cotangents):
        widen = lambda x: x.astype(F32) if narrow and is_float(x) else x
        shared, fields, cotangents = jax.tree.map(widen, (shared, fields, cotangents))
        floats = lambda *inputs: [x for x in reference(case, *inputs) if is_float(x)]
        grads = jax.vjp(floats, shared, fields)[1]([x for x in cotangents if x is not None])
        grads = [x if flag else None for x, flag in zip(grads[0] + grads[1], wanted, strict=True)]
        return reference(case, shared, fields), grads

    run, expected = (jax.jit(f, compiler_options=QUICKLY) for f in (run, expected))
    got, again, want = run(*args), run(*args), expected(*args)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    tolerance = {2: 2e-2, 4: 2e-5, 8: 1e-12}[np.dtype(case.dtype).itemsize]
    for x, y, z in zip(*map(jax.tree.leaves, (got, again, want)), strict=True):
        assert x.shape == z.shape
        assert x.dtype == (case.dtype if narrow and is_float(z) else z.dtype)
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()
        x, z = np.asarray(x, np.float64), np.asarray(z, np.float64)
        atol = tolerance * max(np.abs(z).max(initial=0), 1) if is_float(y) else 0
        np.testing.assert_allclose(x, z, rtol=0, atol=atol, equal_nan=False)


def network(w, b, v, x):
    return jnp.tanh(x.ravel() @ w + b) @ v


def diffusion(rate, k, x):
    faces = [x[0, 1, 1], x[2, 1, 1], x[1, 0, 1], x[1, 2, 1], x[1, 1, 0], x[1, 1, 2]]
    steps = [face - x[1, 1, 1] for face in faces]
    return x[1, 1, 1] + rate * sum(d * jnp.exp(-k * k * d * d) for d in steps)


def bilateral(k, x):
    weights = jnp.exp(-(((x - x[1, 1]) / (1 + k * k)) ** 2))
    return (weights * x).sum() / weights.sum()


def library(x):
    funs = (jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.log2, jnp.sqrt, lax.rsqrt, jnp.cbrt)
    funs += (jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh)
    funs += (jnp.arcsinh, jnp.arctanh, lambda x: jnp.arccosh(x + 1), lax.erf, lax.erfc)
    a, b = x[0], x[2]
    return jnp.stack([f(a) for f in funs] + [a**b, jnp.arctan2(a, b), a**-3, (a * 7) % 1.3])


def steps(x):
    a = x[0] * 3
    whole = [jnp.floor(a), jnp.ceil(a), jnp.round(a), jnp.round(jnp.floor(a) + 0.5), jnp.sign(a)]
    whole_numbers = a.astype(np.int32), jnp.signbit(a)
    return jnp.stack(whole) * x[1], jnp.clip(a, -1, x[2] ** 2), jnp.isfinite(a), *whole_numbers


def activations(x):
    nn = jax.nn
    funs = (nn.relu, nn.gelu, nn.silu, nn.elu, nn.softplus, nn.sigmoid, nn.leaky_relu, nn.relu6)
    exact = nn.gelu(x[1], approximate=False)
    return jnp.stack([f(x[0]) for f in funs]), exact, nn.softmax(x), nn.logsumexp(x)


def moves(x):
    y = jnp.concatenate([x.T[::-1], jnp.tile(x[:1], (2, 1))]).reshape(3, 5)
    y = jnp.roll(y, 1, 1).at[0, 1].set(x[2, 2] ** 2).at[jnp.array([1, 1]), 0].add(x[0, :2])
    a, b = jnp.split(lax.pad(y, 0.5, [(-1, 1, 0), (0, -1, 1)]), 2, axis=1)
    return (a * b).sum(0), jnp.cumsum(x, 1)[:, ::2], jnp.diag(x), jnp.tril(x).prod(0), x.max(1)


def loops(a, x):
    s = lax.fori_loop(0, 3, lambda i, s: a * s + x[i], 0.0 * a)
    s, ys = lax.scan(lambda s, v: (jnp.sin(s) * v, s), s, x, reverse=True)
    return ys, lax.cond(x[0] > 0, lambda: jnp.sqrt(x[0]), jax.checkpoint(lambda: s * a))


def lookups(table, x, labels):
    picked = x[jnp.argmax(x)] * x[jnp.argmin(x)] + table[labels[1]].sum() * x[0]
    filled = jnp.take(x, labels[0], mode="fill", fill_value=2.0)
    return picked + filled, jnp.zeros(3, x.dtype).at[labels].add(x), jnp.argmax(x)


def integers(x, small, flag, n):
    wrapped = (small[0] * 100 + small[2]) >> 1
    mixed = (n[0] - 2) // (n[1] + 1) + (n[2] << 2) % 3 ^ -n[0]
    return wrapped, mixed, flag.any() & (x[1] > 0), jnp.where(flag, x, small).sum(), flag.sum()


def two_layers(w, b, v, x):
    """The first product widens its vector and the second narrows it."""
    return x[1] + jnp.tanh((x[0] * x[2]) @ w + b) @ v


def long_loop(a, x):
    """Going back it reads what each step stored. Each step looks up an entry of the window."""
    return lax.fori_loop(0, 120, lambda i, s: s + jnp.sin(a * s + x[i % 5]) / 50, x[2])


def curve(table, x):
    """Interpolation in a table, at indices that may lie outside it."""
    at = x[0] * 60 + 100
    low = jnp.floor(at).astype(int)
    return table[low] * (1 + low - at) * x[2] + jnp.take(table, low + 1, fill_value=0) * (at - low)


def until_small(a, x):
    """A loop whose length depends on a shared value."""
    halve = lambda state: (state[0] / 2, state[1] + 1)
    count = lax.while_loop(lambda state: state[0] > 0.01, halve, (abs(lax.stop_gradient(a)), 0))[1]
    return count * a * x[0]


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

NETWORK = Case(network, (1, 1, 1), (5, 4, 7), shared=((27, 8), (8,), (8,)))
DIFFUSION = Case(diffusion, (1, 1, 1), (5, 4, 7), shared=((), ()))
SMALL_NETWORK = Case(network, (1, 1), (7, 19), shared=((9, 2), (2,), (2,)))
PRODUCT = Case(lambda w, x: jnp.sin((w * x).sum()), shared=((3,),))

# These keep a matrix product, a loop or a lookup.
WIDE = {
    "two layers": Case(two_layers, shared=((6, 16), (16,), (16, 6)), fields=((6,),)),
    "long loop": Case(long_loop, (2,), shared=((),), boundary="wrap"),
    "curve": Case(curve, shared=((256,),), boundary=1.5, grid=(40,)),
    "until small": Case(until_small, shared=((),)),
}

CASES = {
    "diffusion": DIFFUSION,
    "small network": SMALL_NETWORK,
    "bilateral": Case(bilateral, (1, 1), (6, 5), "reflect", shared=((),)),
    "library": Case(library, positive=True),
    "steps": Case(steps, grid=(40,)),
    "activations": Case(activations, boundary="wrap"),
    "moves": Case(moves, (1, 1), (3, 4), "wrap"),
    "loops": Case(loops, shared=((),), boundary="wrap"),
    "lookups": Case(lookups, shared=((4, 2),), integers=(np.int32,), boundary="wrap"),
    "integers": Case(integers, integers=(np.uint8, bool, np.int32), boundary="zero", grid=(30,)),
    "median": Case(lambda x: (jnp.median(x), jnp.argsort(x)), (2,), boundary="reflect"),
    "custom rule": Case(lambda x: halved_gradient(x[0]) * lax.stop_gradient(x[1]) + x[2]),
    "channels": Case(
        lambda w, a, b: jnp.einsum("ijc,cd,ij->d", a, w, b[..., 0, 1]),
        (1, 0),
        (5, 3),
        "zero",
        shared=((2, 3),),
        fields=((2,), (1, 2)),
    ),
    "largest product": Case(
        lambda w, x: jnp.tanh((x * w).max()), (1, 1), (6, 7), "wrap", shared=((3, 3),)
    ),
    "log, on a grid that fits no block": Case(
        lambda a, x: a * jnp.log(x).sum(), grid=(131,), shared=((),), positive=True
    ),
    "constant results": Case(lambda a, x: (a * 2, 1.5, x[:0], True), shared=((),)),
    "bfloat16": SMALL_NETWORK.but(dtype=jnp.bfloat16),
    "float16": PRODUCT.but(dtype=np.float16),
}


def triton():
    """The module of the Triton launcher. JAX has no Triton from 0.12.2 on."""
    pytest.importorskip("jax.experimental.pallas.triton")
    return pytest.importorskip("functad.kernels.pallas._triton")
