"""On arrays, the list functions export with a symbolic length."""

import jax
import jax.numpy as jnp
import numpy as np

import functad as fd
from functad import seq
from tests.seq.reference import LOOPS, assert_close, ours


def everything(s, w, rows, ids):
    xs = s.map(lambda row: s.sum(s.map(lambda x: jnp.sin(w * x), row)), rows)
    root = lambda x: s.match(x > 0, {True: lambda _: jnp.sqrt(x), False: lambda _: 0.0})
    structs = s.map(lambda x, i: {"x": x, "i": i}, xs, ids)
    lists = [
        s.softmax(xs),
        s.map(root, xs),
        s.map(lambda x: s.mean(s.map(lambda y: jnp.cos(x - y), xs)), xs),
        s.map(lambda t: t["x"] * t["i"], structs),
        s.filter(lambda x: x > 0, xs),
        s.scan(lambda c, x: (c * w + x, c), 0, xs)[1],
        s.map(lambda i: s.take(xs, i), ids),
        s.segment(xs, ids, like=xs, reduce="mean"),
        s.segment(xs, ids, like=np.zeros(2)),
        s.flatten(rows),
        s.flatten([xs, xs]),
        s.flatten(s.map(lambda x: [x, 2 * x], xs)),
        s.map(jax.random.uniform, s.split_key(jax.random.key(0), xs)),
    ]
    numbers = [s.sum(s.map(jnp.square, each)) for each in lists]
    numbers += [s.max(xs, initial=0.0), s.take(xs, -1), s.take(xs, s.length(xs) - 1) / s.length(xs)]
    numbers.append(s.take(structs, 0)["x"])
    return sum(numbers), numbers


def test_one_export_serves_every_length():
    n, width = jax.export.symbolic_shape("n, width")
    types = [((), "f4"), ((n, width), "f4"), ((n,), "i4")]
    run = jax.jit(fd.grad(lambda *args: everything(ours(), *args), has_aux=True))
    exported = jax.export.export(run)(*(jax.ShapeDtypeStruct(*t) for t in types))
    for shape in [(1, 2), (3, 2)]:
        rng = np.random.default_rng(shape[0])
        args = (
            jnp.float32(0.7),
            jnp.float32(rng.normal(size=shape)),
            np.arange(shape[0], dtype="i4") // 2,
        )
        expected = jax.grad(lambda *args: everything(LOOPS, *args), has_aux=True)(*args)
        assert_close(exported.call(*args), expected)


def test_structs_can_be_stacked_and_unequal_lengths_are_refused():
    n, m = (jax.ShapeDtypeStruct((size,), "f4") for size in jax.export.symbolic_shape("n, m"))
    stacked = jax.eval_shape(lambda xs: seq.stack(seq.map(lambda x: (x, 1), xs)), n)
    assert [x.shape for x in stacked] == [n.shape, n.shape]
    with np.testing.assert_raises_regex(ValueError, "list 1 has m elements and list 0 has n"):
        jax.eval_shape(lambda xs, ys: seq.map(jnp.add, xs, ys), n, m)
