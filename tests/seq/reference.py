"""The list functions as Python loops in plain JAX, and the checker that compares against them."""

import builtins
import dataclasses
import enum
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd
from functad import seq


def _reduction(combine, nothing):
    def reduce(xs, initial=None):
        if len(xs) == 0:
            return nothing if initial is None else initial
        return jax.tree.map(lambda *ls: combine(jnp.stack(jnp.broadcast_arrays(*ls)), 0), *xs)

    return reduce


_REDUCTIONS = {
    "sum": _reduction(jnp.sum, 0.0),
    "mean": _reduction(jnp.mean, 0.0),
    "max": _reduction(jnp.max, -np.inf),
    "min": _reduction(jnp.min, np.inf),
    "prod": _reduction(jnp.prod, 1.0),
}


def _segment(xs, ids, *, like, reduce="sum"):
    at = lambda k: [x for x, i in zip(xs, ids, strict=True) if i == k]
    fill = lambda y: jnp.broadcast_to(y, jnp.shape(xs[0])) if len(xs) else y
    return [fill(_REDUCTIONS[reduce](at(k))) for k in range(len(like))]


def _scan(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, ys


def _match(value, cases):
    value = bool(value) if isinstance(value, jax.Array) and value.dtype == bool else value
    for case, fn in cases.items():
        if case is value or case is ... or (isinstance(case, type) and isinstance(value, case)):
            return fn(value)
    raise AssertionError(value)


LOOPS = types.SimpleNamespace(
    **_REDUCTIONS,
    map=lambda fn, *xss: [fn(*row) for row in zip(*xss, strict=True)],
    softmax=lambda xs: list(jax.nn.softmax(jnp.stack(list(xs)), axis=0)) if len(xs) else [],
    length=len,
    argmax=_reduction(jnp.argmax, -1),
    argmin=_reduction(jnp.argmin, -1),
    logsumexp=_reduction(jax.nn.logsumexp, -np.inf),
    cumsum=lambda xs: list(itertools.accumulate(xs)),
    sort=lambda xs, key=None, reverse=False: sorted(xs, key=key, reverse=reverse),
    reverse=lambda xs: list(xs)[::-1],
    slice=lambda xs, start, stop: list(xs)[start:stop],
    concat=lambda xs, ys: [*xs, *ys],
    indices=lambda xs: list(range(len(xs))),
    filter=lambda keep, xs: [x for x in xs if keep(x)],
    take=lambda xs, i: xs[i],
    segment=_segment,
    scan=_scan,
    flatten=lambda xss: [x for xs in xss for x in xs],
    split_key=lambda key, like: [jax.random.fold_in(key, i) for i in range(len(like))],
    match=_match,
    one_hot=lambda m: np.eye(len(type(m)), dtype=np.float32)[list(type(m)).index(m)],
    grad=jax.grad,
    jit=lambda f: f,
    custom_vjp=jax.custom_vjp,
    tree_map=jax.tree.map,
)


def ours():
    listed = {name: getattr(seq, name) for name in seq.__all__}
    return types.SimpleNamespace(
        **listed,
        match=fd.match,
        one_hot=fd.one_hot,
        grad=fd.grad,
        jit=fd.jit,
        custom_vjp=fd.custom_vjp,
        tree_map=fd.tree.map,
    )


def assert_close(actual, expected):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        assert np.all(np.isfinite(b)), "the reference itself is not finite"
        np.testing.assert_allclose(a, b, rtol=3e-4, atol=3e-5)


def check(model, params, items, *, plain=True, packed=None):
    """`model(ops, params, item)` gives one value and gradient by loops, plain lists and packed."""
    weights = np.linspace(0.5, 1.5, len(items), dtype=np.float32)

    def loss(ops, params, items):
        each = ops.map(lambda item: jnp.sum(jnp.asarray(model(ops, params, item), float)), items)
        return ops.sum(ops.map(lambda y, w: jnp.sin(y) * w, each, weights))

    expected = jax.value_and_grad(lambda p: loss(LOOPS, p, items))(params)
    both = fd.value_and_grad(lambda p, items: loss(ours(), p, items))
    assert_close(fd.jit(both)(params, fd.pack(items) if packed is None else packed), expected)
    if plain:
        assert_close(both(params, items), expected)


class Kind(enum.Enum):
    LIN = "lin"
    LOG = 7
    ROOT = -1


@dataclasses.dataclass
class Circle:
    r: float


@dataclasses.dataclass
class Path:
    steps: list[float]


@dataclasses.dataclass
class Atom:
    kind: Kind
    x: float
    pos: np.ndarray
    shells: list[float]


@dataclasses.dataclass
class Bond:
    i: int
    j: int
    order: float | None


@dataclasses.dataclass
class Mol:
    name: str
    q: float
    atoms: list[Atom]
    bonds: list[Bond]
    shape: Circle | Path | None
    cloud: np.ndarray


def molecules(sizes=((3, 2), (0, 0), (2, 3), (1, 0)), seed=0):
    rng = np.random.default_rng(seed)
    real = lambda *shape: rng.normal(size=shape).astype(np.float32)

    def atom(k):
        kind = list(Kind)[k % 3]
        x = -0.7 - rng.random() if kind is Kind.LIN else 0.5 + rng.random()
        return Atom(kind, x, real(2), (0.5 + rng.random(rng.integers(3))).tolist())

    def mol(k, atoms, bonds):
        links = [
            Bond(b % atoms, (b + 1) % atoms, [None, 1.5][b % 2]) for b in builtins.range(bonds)
        ]
        shape = [Path([0.4, 1.1]), None, Circle(1.3), Path([])][k % 4]
        return Mol(
            f"m{k}", 0.3 + k, [atom(k + a) for a in range(atoms)], links, shape, real(k + 1, 2)
        )

    return [mol(k, *size) for k, size in enumerate(sizes)]
