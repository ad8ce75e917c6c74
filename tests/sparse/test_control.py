import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import functad as fd
from functad.core import gate
from tests.sparse.checks import N, assert_rows, check, check_derivatives, table, touched

IDS = np.array([7, 1, 7, 4], "i4")


def look(e, k):
    return jnp.sum(jnp.sin(e[k]) * jnp.arange(1, 4))


def either(e, k):
    return lax.cond(k > 3, lambda: look(e, k), lambda: 2 * look(e, k + 10) * e[0, 1])


def scan(f, i, **options):
    last, ys = lax.scan(lambda c, k: (jnp.sin(c) + f(k), c * f(k)), 1.0, i, **options)
    return last + ys.sum()


def mapped(f, i):
    return jnp.sum(jax.vmap(f)(i) ** 2)


def search(e, k):
    return lax.while_loop(lambda k: (e[k, 0] < 1) & (k < 20), lambda k: k + 1 + (e[k, 1] > 0), k)


@jax.custom_jvp
def skewed(e, k, scale):
    return scale * e[k], k


@skewed.defjvp
def _(primals, tangents):
    (e, k, scale), (de, _, dscale) = primals, tangents
    no_tangent = np.zeros(k.shape, jax.dtypes.float0)
    return skewed(e, k, scale), (3 * de[k + 1] * e[k] + dscale, no_tangent)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def loop(e, i, **options):
    body = lambda n, s: (jnp.sin(s[0]) + look(e, i[n]) * s[1][n, 0], s[1], n)
    return fd.loop(body, (1.0, e, -1), 4, **options)[0]


def two_steps(state):
    return state[2] >= 1


BRANCHED = [0, 4, 7, 11]
PROGRAMS = {
    "jit": (lambda e, i: jax.jit(look)(jax.jit(lambda e: e)(e), i), [1, 4, 7]),
    "checkpoint": (lambda e, i: jax.checkpoint(look)(e, i) ** 2, [1, 4, 7]),
    "scan": (lambda e, i: scan(lambda k: look(e, k), i, reverse=True), [1, 4, 7]),
    "scan of scans": (
        lambda e, i: scan(lambda r: scan(lambda k: look(e, k), r), i.reshape(2, 2)),
        [1, 4, 7],
    ),
    "empty scan": (lambda e, i: scan(lambda k: look(e, k), i[:0]), []),
    "carried": (
        lambda e, i: lax.fori_loop(0, 2, lambda n, c: (c[0], c[1] + look(c[0], i[n])), (e, 0.0))[1],
        [1, 7],
    ),
    "cond": (lambda e, i: either(e, i[0]), [7]),
    "other branch": (lambda e, i: either(e, i[1]), [0, 11]),
    "scan of cond": (lambda e, i: scan(lambda k: either(e, k), i), BRANCHED),
    "vmap of cond": (lambda e, i: mapped(lambda k: either(e, k), i), BRANCHED),
    "no lane takes it": (lambda e, i: mapped(lambda k: either(e, k + 4), i), [5, 8, 11]),
    "two vmaps of cond": (
        lambda e, i: mapped(lambda r: mapped(lambda k: either(e, k), r), i.reshape(2, 2)),
        BRANCHED,
    ),
    "vmap of scan of cond": (
        lambda e, i: mapped(lambda r: scan(lambda k: either(e, k), r), i.reshape(2, 2)),
        BRANCHED,
    ),
    "vmap of nested switch": (
        lambda e, i: mapped(
            lambda k: lax.switch(
                k % 4,
                [lambda: either(e, k - 2), lambda: 0.0, lambda: scan(lambda j: look(e, j), i[:2])],
            ),
            i,
        ),
        [0, 1, 7, 12],
    ),
    "while finds ids": (lambda e, i: look(e, search(e, i[1])), None),
    "vmap of while": (lambda e, i: mapped(lambda k: look(e, search(e, k)), i), None),
    "custom rules on rows": (lambda e, i: jnp.sum(jax.nn.relu(clipped(e[i])) ** 3), [1, 4, 7]),
    "custom_jvp": (lambda e, i: jnp.sum(skewed(e, i, e[0, 0])[0] ** 2), [0, 2, 5, 8]),
    "scan of custom_jvp": (lambda e, i: scan(lambda k: skewed(e, k, 2.0)[0][0], i), [2, 5, 8]),
    "gate": (lambda e, i: look(gate(i[0] > 3, e), 2) + look(gate(i[1] > 3, e), 3), [2]),
    "vmap of gates": (
        lambda e, i: mapped(lambda k: look(gate(k > 1, gate(k < 7, e)), k) + look(e, 0), i),
        [0, 4],
    ),
    "lanes of a gated table": (
        lambda e, i: mapped(lambda t: look(t, 5), jax.vmap(gate, (0, None))(i > 3, e)[i[:2] % 4]),
        [5],
    ),
    "loop": (loop, [0, 1, 2, 3, 4, 7]),
    "loop with checkpoints": (lambda e, i: loop(e, i, checkpoints=2), [0, 1, 2, 3, 4, 7]),
    "loop until": (lambda e, i: loop(e, i, until=two_steps), [0, 1, 7]),
    "loop with both": (lambda e, i: loop(e, i, until=two_steps, checkpoints=2), [0, 1, 7]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lookups_inside_other_transforms(name):
    program, rows = PROGRAMS[name]
    check(program, table(3), IDS, rows=rows)


def test_nan_in_an_untaken_branch_stays_there():
    root = lambda e, k: lax.cond(e[k, 0] > 0, lambda: jnp.sqrt(e[k + 1, 0]), lambda: 0.0)
    e = np.zeros((N, 1), "f4")
    e[:4, 0] = 1, 4, -1, -1
    check(lambda e, i: mapped(lambda k: root(e, k), i), e, np.array([0, 2]))


def test_a_while_loop_that_needs_the_derivative_fails_as_it_does_densely():
    f = lambda e: lax.while_loop(lambda x: x < 5, lambda x: x + e[2, 0] ** 2, 0.0)
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        fd.grad(f, sparse=True)(table(3))


def test_a_table_passed_to_a_custom_vjp_is_refused():
    with pytest.raises(ValueError, match=r"custom_vjp_call.*Look the rows up outside"):
        fd.grad(lambda e: look(clipped(e), 1), sparse=lambda e: e)(table(3))


@pytest.mark.parametrize("mapped", [jax.vmap, lambda f: lambda ids: fd.seq.map(f, ids)])
def test_a_mapped_loop_looks_rows_up(mapped):
    def total(e, ids):
        return jnp.sum(mapped(lambda i: loop(e, i, checkpoints=2))(ids))

    e = jnp.asarray(table(3))
    ids = np.array([[7, 1, 7, 2], [3, 3, 0, 4]])
    rows, dense = jax.jit(lambda: [fd.grad(total, sparse=s)(e, ids) for s in (True, False)])()
    np.testing.assert_allclose(rows.todense(), dense, atol=1e-6)


def test_vmap_gives_each_example_its_rows():
    e, f = table(3), lambda e, k: either(e, k)
    rows = jax.jit(jax.vmap(fd.grad(f, sparse=True), (None, 0)))(e, IDS)
    want = jax.jit(jax.vmap(jax.grad(f), (None, 0)))(e, IDS)
    np.testing.assert_allclose(rows.todense(), want, atol=1e-5)


@pytest.mark.parametrize("name", ["scan of cond", "custom_jvp"])
def test_a_sparse_gradient_can_be_differentiated(name):
    f = PROGRAMS[name][0]
    sparse = lambda e: jnp.sum(fd.grad(f, sparse=True)(e, IDS).values ** 2)
    dense = lambda e: jnp.sum(jax.grad(f)(e, IDS) ** 2)
    got, want = jax.jit(lambda e: (jax.grad(sparse)(e), jax.grad(dense)(e)))(table(3))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_a_custom_rule_keeps_derivatives_of_what_the_gradient_holds_constant():
    check_derivatives(lambda e, scale: jnp.sum(skewed(e, IDS, scale)[0] ** 3), table(3))


def test_it_works_outside_jit():
    f = PROGRAMS["vmap of cond"][0]
    rows = fd.grad(f, sparse=True)(table(3), IDS)
    assert_rows(rows, jax.jit(jax.grad(f))(table(3), IDS))
    assert touched(rows) == BRANCHED
