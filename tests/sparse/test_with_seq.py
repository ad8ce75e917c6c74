"""Bags of ids: padding, filtered elements and untaken cases touch no row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd
from functad import seq
from tests.sparse.checks import assert_rows, check, table

BAGS = [[7, 2, 7], [], [5], [9, 2, 4, 11, 3]]


def look(e, i):
    return jnp.sum(jnp.sin(e[i]) * jnp.arange(1, 4))


def total(fn, bags):
    return seq.sum(seq.map(lambda bag: jnp.tanh(fn(bag)), bags))


def summed(e, bags):
    return total(lambda bag: seq.sum(seq.map(lambda i: look(e, i) + e[1, 0], bag)), bags)


def filtered(e, bags):
    odd = lambda bag: seq.filter(lambda i: i % 2 == 1, bag)
    return total(lambda bag: seq.sum(seq.map(lambda i: look(e, i), odd(bag))), bags)


def matched(e, bags):
    cases = {None: lambda _: e[20, 1], int: lambda i: look(e, i)}
    return total(lambda bag: seq.sum(seq.map(lambda i: fd.match(i, cases), bag)), bags)


def scanned(e, bags):
    step = lambda c, i: (jnp.sin(c) + look(e, i), None)
    return total(lambda bag: seq.scan(step, 0.0, bag)[0], bags)


def branched(e, bags):
    one = lambda i: jax.lax.cond(i > 6, lambda: look(e, i), lambda: 0.0)
    return total(lambda bag: seq.sum(seq.map(one, bag)), bags)


CASES = {
    "bags": (summed, BAGS, [1, 2, 3, 4, 5, 7, 9, 11]),
    "filter": (filtered, BAGS, [3, 5, 7, 9, 11]),
    "filter keeps nothing": (filtered, [[2, 4], [6]], []),
    "match": (matched, [[3, None], [], [8]], [3, 8, 20]),
    "scan": (scanned, BAGS, [2, 3, 4, 5, 7, 9, 11]),
    "cond": (branched, BAGS, [7, 9, 11]),
}


@pytest.mark.parametrize("name", CASES)
def test_only_real_elements_touch_rows(name):
    f, bags, rows = CASES[name]
    got = check(f, table(3), fd.pack(bags), rows=rows)
    if rows and name != "cond":
        assert_rows(got, jax.jit(jax.grad(lambda e: f(e, bags)))(table(3)))


def test_a_batch_of_empty_bags_touches_nothing():
    empty = fd.Ragged.from_lengths(np.zeros(0, "i4"), np.zeros(3, "i4"))
    check(summed, table(3), empty, rows=[])
