import jax.numpy as jnp
import pytest

import functad as fd
from tests.tree.structs import Child, Plain, Strict


@pytest.mark.parametrize(
    ("selector", "value", "expected"),
    [
        (lambda p: p[0].w, 5.0, [Child(5.0), (1.0, 1.0), None, 3]),
        (lambda p: p[0].n, 5, [Child(1.0, 5), (1.0, 1.0), None, 3]),
        (lambda p: p[0].rate, 0.1, [Child(1.0, 3, 0.1), (1.0, 1.0), None, 3]),
        (lambda p: p[1], (7, 8, 9), [Child(1.0), (7, 8, 9), None, 3]),
        (lambda p: (p[1][1], p[2]), (7, Plain(8)), [Child(1.0), (1.0, 7), Plain(8), 3]),
        (lambda p: p, 0, 0),
    ],
)
def test_replace_changes_only_that_position(selector, value, expected):
    tree = [Child(1.0), (1.0, 1.0), None, 3]
    assert fd.tree.replace(tree, selector, value) == expected
    assert tree == [Child(1.0), (1.0, 1.0), None, 3]


def test_replace_in_a_frozen_class():
    assert fd.tree.replace(Strict(w=1.0), lambda p: p.w, 2.0) == Strict(w=2.0)


@pytest.mark.parametrize("selector", [lambda p: p.v, lambda p: p.w * 2, lambda p: jnp.ones(2)])
def test_a_selector_must_pick_parts(selector):
    with pytest.raises(ValueError, match="only picks fields"):
        fd.tree.replace(Plain(jnp.ones(2)), selector, 0)
    with pytest.raises(ValueError, match=r"wrt selector.*only picks fields"):
        fd.grad(lambda p: p.w.sum(), wrt=selector)(Plain(jnp.ones(2)))


def test_replace_counts_values():
    with pytest.raises(ValueError, match="picks 2 parts"):
        fd.tree.replace([1.0, 2.0], lambda p: (p[0], p[1]), 0.0)
