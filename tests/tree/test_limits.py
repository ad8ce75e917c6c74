"""Deep structs work in every walk, and those past a limit are refused before any long work."""

import functools

import pytest

import functad as fd
from tests.tree.structs import Child, Plain


def chain(depth):
    return functools.reduce(lambda inner, _: Plain(inner), range(depth), 1.5)


def doubled(times):
    return functools.reduce(lambda a, _: [a, a], range(times), 1.5)


def total(tree):
    return sum(fd.tree.leaves(tree))


WALKS = {
    "leaves": lambda t: fd.tree.leaves(t),
    "map": lambda t: fd.tree.map(max, t, t),
    "map_with_path": lambda t: fd.tree.map_with_path(lambda _, x: x, t),
    "replace": lambda t: fd.tree.replace(t, lambda p: p[1], "changed"),
    "wrap": lambda t: fd.tree.unwrap(fd.tree.wrap(t)),
    "store": lambda t: fd.tree.from_dict(t, fd.tree.to_dict(t)),
    "ravel": lambda t: fd.tree.ravel(t)[1]([1.5]),
    "norm": fd.tree.norm,
    "vdot": lambda t: fd.tree.vdot(t, t) / 1.5,
    "jit": lambda t: fd.jit(lambda t: t)(t),
    "grad": fd.grad(lambda t: total(t) ** 2 / 2, wrt=lambda t: t[0]),
    "vjp": lambda t: fd.vjp(lambda t: t, t)[1](t),
    "vmap": lambda t: fd.vmap(lambda t: t, out_axes=None, axis_size=1)(t),
}


@pytest.mark.parametrize("name", WALKS)
def test_a_chain_near_the_limit_works(name):
    assert fd.tree.leaves(WALKS[name]([chain(1990), "static"])) == [1.5]


@pytest.mark.parametrize("name", WALKS)
def test_a_struct_past_a_limit_is_refused(name, monkeypatch):
    if name != "jit":  # Once is enough to walk the usual distance before the count.
        monkeypatch.setattr("functad.tree._flatten._NODES_BEFORE_CHECK", 3000)
    with pytest.raises(ValueError, match="more than 2,000 levels deep"):
        WALKS[name]([chain(10_000 if name == "jit" else 2001), "static"])
    with pytest.raises(ValueError, match="more than 10,000,000 nodes"):
        WALKS[name]([doubled(40), "static"])


def test_a_large_struct_within_the_limit_works():
    assert len(fd.tree.leaves(doubled(17))) == 2**17


def test_a_static_field_is_not_walked():
    tuples = functools.reduce(lambda a, _: (a, a), range(40), 1)
    assert fd.tree.leaves([Child(1.5, rate=doubled(40)), Child(2.5, rate=tuples)]) == [1.5, 2.5]
