"""The transforms on packed lists, against the same program on Python lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import functad as fd
from functad import seq

ITEMS = [
    {"xs": [1.0, 2.0, 0.5], "c": 0.5, "n": 1},
    {"xs": [], "c": 2.0, "n": 2},
    {"xs": [3.0], "c": 1.5, "n": 3},
]


def close(found, wanted):
    unpacked = lambda x: fd.unpack(x) if isinstance(x, fd.Ragged) else x
    found = jax.tree.map(unpacked, found, is_leaf=lambda x: isinstance(x, fd.Ragged))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), found, wanted)


def model(w, items):
    def one(item):
        ys = seq.map(lambda x: jnp.log(x) * item["c"] * w, item["xs"])
        return {"ys": ys, "total": seq.sum(ys, 0.0) * item["n"] + w, "n": item["n"]}

    return seq.map(one, items)


def score(out):
    return seq.sum(seq.map(lambda o: o["total"] ** 2 + seq.sum(o["ys"], 0.0), out))


def test_pullbacks_and_tangents_agree_with_lists():
    def everything(w, items):
        out, pullback = fd.vjp(model, w, items)
        tangent = fd.jvp(model, (w, items), (1.0, items))[1]
        return pullback(out), pullback.of(score), tangent

    wanted = fd.jit(everything)(2.0, ITEMS)
    close(wanted[1], fd.jit(fd.grad(lambda *args: score(model(*args)), (0, 1)))(2.0, ITEMS))
    close(fd.jit(everything)(2.0, fd.pack(ITEMS)), wanted)


def nested(w, xss):
    return seq.map(lambda xs: seq.map(lambda x: w * x * seq.sum(xs), xs), xss)


XSS = [[1.0, 2.0], [], [3.0]]


def test_a_packed_cotangent_works_if_its_lists_match_and_is_never_misread():
    _, pullback = fd.vjp(fd.jit(nested), 2.0, fd.pack(XSS))
    good, bad = fd.pack([[1.0, 0.0], [], [2.0]]), fd.pack([[1.0], [0.0], [2.0]])
    close(pullback(good), (21.0, [[8.0, 2.0], [], [24.0]]))
    stacked = pullback.batch(fd.tree.map(lambda x: jnp.stack([x, 2 * x, x]), good), chunk_size=2)
    close(stacked[0], np.array([21, 42, 21]))
    close(fd.tree.map(lambda x: x[1], stacked[1]), [[16.0, 4.0], [], [48.0]])
    for wrong in (bad, fd.pack([[1.0] * 20, [], [2.0]]), XSS):
        with pytest.raises(ValueError, match=r"cotangent.*seq.map or fd.tree.map"):
            pullback(wrong)
    consume = fd.jit(lambda pullback, cotangent: pullback(cotangent)[0])
    assert consume(pullback, good) == 21
    assert np.isnan(consume(pullback, bad))


def test_a_cotangent_may_be_made_from_the_output_without_its_other_fields():
    out, pullback = fd.vjp(fd.jit(model), 2.0, fd.pack(ITEMS))
    cotangent = seq.map(lambda o: {"ys": None, "total": 1.0, "n": None}, out)
    close(pullback(cotangent)[0], 3 + 4.5 * np.log(3))
    with pytest.raises(ValueError, match="other lengths"):
        pullback(seq.filter(lambda o: o["total"] > 0, seq.filter(lambda o: o["n"] > 1, out)))


@pytest.mark.parametrize("jacobian", [fd.jacrev, fd.jacfwd])
def test_jacobians_hold_the_flat_columns(jacobian):
    totals = lambda xss: seq.map(lambda xs: seq.sum(seq.map(jnp.square, xs)), xss)
    (block,) = fd.tree.leaves(fd.jit(jacobian(totals, chunk_size=3))(fd.pack(XSS)))
    wanted = np.zeros(block.shape)
    wanted[:3, :3] = [[2, 4, 0], [0, 0, 0], [0, 0, 6]]
    close(block, wanted)
    close(jacobian(nested)(2.0, fd.pack(XSS)), [[3.0, 6.0], [], [9.0]])


def test_hessian():
    f = lambda xs: seq.sum(seq.map(jnp.log, xs)) ** 2
    (block,) = fd.tree.leaves(fd.jit(fd.hessian(f))(fd.pack([2.0, 3.0])))
    wanted = jax.jit(jax.hessian(lambda x: jnp.log(x).sum() ** 2))(np.float32([2, 3]))
    close(block, np.pad(wanted, (0, len(block) - 2)))


@fd.custom_vjp
def squares(xs, c):
    return seq.map(lambda x: c * x * x, xs)


def squares_bwd(saved, gs):
    xs, c = saved
    by_c = seq.sum(seq.map(lambda x, g: x * x * g, xs, gs), 0.0)
    return seq.map(lambda x, g: 2 * c * x * g, xs, gs), by_c


squares.defvjp(lambda xs, c: (squares(xs, c), (xs, c)), squares_bwd)


def energy(xs, c):
    return seq.sum(seq.map(lambda x: jnp.sin(c * x), xs), 0.0 * c) ** 2


def pulled(xs, c):
    out, pullback = fd.vjp(lambda xs, c: seq.map(lambda x: jnp.sin(c * x), xs), xs, c)
    by_xs, by_c = pullback(out)
    return seq.sum(by_xs, 0.0) + by_c + pullback.of(lambda ys: seq.sum(ys, 0.0))[1]


INSIDE = {
    "vjp": pulled,
    "jvp": lambda xs, c: fd.jvp(energy, (xs, c), (xs, 1.0))[1],
    "jacrev": lambda xs, c: fd.jacrev(lambda c: energy(xs, c) * np.arange(3), chunk_size=2)(c),
    "jacfwd": lambda xs, c: fd.jacfwd(lambda v: energy(xs, v @ v), chunk_size=2)(c * np.arange(3)),
    "hessian": lambda xs, c: fd.hessian(energy, 1)(xs, c),
    "custom_vjp": lambda xs, c: seq.sum(seq.map(jnp.sin, squares(xs, c)), 0.0),
}


@pytest.mark.parametrize("inside", INSIDE.values(), ids=INSIDE)
def test_inside_a_map_and_under_an_outer_gradient(inside):
    def total(items):
        each = seq.map(lambda item: jnp.sum(inside(item["xs"], item["c"])), items)
        return seq.sum(each), each

    run = fd.jit(fd.grad(total, has_aux=True))
    close(run(fd.pack(ITEMS)), run(ITEMS))


def test_check_grads_sees_through_padding():
    xs = fd.pack([1.0, 2.0])
    fd.check_grads(fd.jit(squares), (xs, 0.5))
    fd.check_grads(fd.jit(nested), (2.0, fd.pack(XSS)))
    wrong = fd.custom_vjp(lambda xs, c: squares(xs, c))
    wrong.defvjp(lambda xs, c: (squares(xs, c), (xs, 1.05 * c)), squares_bwd)
    with pytest.raises(AssertionError, match=r"for xs.values\[[01]\] is 4.7\d% off"):
        fd.check_grads(fd.jit(wrong), (xs, 0.5))
