"""`loop` together with stencils, pullbacks, packed lists and many devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import functad as fd
from functad import seq
from tests.loops.test_loop import close, scan

IMAGE = np.random.default_rng(0).standard_normal((12, 12)).astype("float32")
W = np.float32([0.8, -0.5])


@fd.stencil(radius=(1, 1), boundary="edge")
def score(w, image, labels):
    return w[0] * image[0, 1] + w[1] * (labels[2, 1] - labels[1, 0])


def plain_score(w, image, labels):
    image, labels = jnp.pad(image, 1, "edge"), jnp.pad(labels, 1, "edge")
    return w[0] * image[:-2, 1:-1] + w[1] * (labels[2:, 1:-1] - labels[1:-1, :-2])


def model(w, image, loop=fd.loop, score=score, **options):
    body = lambda i, labels: fd.decide(score(w, image, labels))
    return loop(body, jnp.zeros_like(image), 9, bits=lambda labels: labels, **options)


plain = lambda w, image: model(w, image, scan, plain_score)


@pytest.mark.parametrize("checkpoints", [None, 3])
def test_a_pullback_is_reused_without_compiling_again(checkpoints, caplog):
    _, pullback = fd.vjp(lambda w, x: model(w, x, checkpoints=checkpoints), W, IMAGE)
    seeds = np.stack([IMAGE, IMAGE.T, np.ones_like(IMAGE)])
    want = jax.jit(lambda: jax.vmap(jax.vjp(plain, W, IMAGE)[1])(seeds))()
    pullback(seeds[0])
    with jax.log_compiles():
        got = [pullback(seeds[n]) for n in (2, 0, 1, 2)]
    assert not [r for r in caplog.records if "Compiling" in r.getMessage()]
    close(got, [[g[n] for g in want] for n in (2, 0, 1, 2)])
    close(pullback.batch(seeds), want)
    close(fd.jit(lambda pullback: pullback(seeds[2]))(pullback), got[0])


def test_an_output_left_out_of_a_pullback_makes_no_nan():
    body = lambda i, s: (s[0] * 2, jnp.sqrt(s[0] - s[0]))
    _, pullback = fd.vjp(lambda x: fd.loop(body, (x, 0.0), 3), 1.0)
    assert pullback((1.0, None)) == (8,)


@pytest.mark.parametrize(("dtype", "tol"), [("float64", 1e-12), ("bfloat16", 0.06)])
def test_other_precisions(dtype, tol, x64):
    w, image = jnp.asarray(W, dtype), jnp.asarray(np.sign(IMAGE), dtype)
    gradient = lambda f: jax.jit(jax.grad(lambda w, x: f(w, x).mean()))
    got = gradient(lambda w, x: model(w, x, checkpoints=3))(w, image)
    assert got.dtype == dtype
    close(got.astype(float), gradient(plain)(w.astype(float), image.astype(float)), tol)


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_a_ragged_state(checkpoints):
    lists = [[1.0, 2.0], [], [0.5, -1.0, 3.0]]

    def body(w, xss):
        return seq.map(lambda xs: seq.map(lambda x: jnp.sin(w * x + seq.mean(xs)), xs), xss)

    total = lambda xss: seq.sum(seq.map(seq.sum, xss))
    ours = lambda w, xss: total(fd.loop(lambda i, s: body(w, s), xss, 3, checkpoints=checkpoints))
    got = fd.jit(fd.grad(ours, (0, 1)))(0.7, fd.pack(lists))
    want = fd.jit(fd.grad(lambda w, xss: total(body(w, body(w, body(w, xss)))), (0, 1)))(0.7, lists)
    close([got[0], fd.unpack(got[1])], want)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (("x", None), {}),
        ((None, "x"), {"checkpoints": 3}),
        ((None, "x"), {"until": lambda labels: labels.sum() < 0}),
    ],
)
@pytest.mark.sampled
def test_a_sharded_volume_is_never_gathered(kind, spec, options):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    both = lambda f: jax.value_and_grad(lambda w, x: (f(w, x) * x).sum(), (0, 1))
    want = jax.jit(both(plain))(W, IMAGE)
    with jax.set_mesh(mesh):
        image = jax.device_put(IMAGE, NamedSharding(mesh, PartitionSpec(*spec)))
        compiled = jax.jit(both(lambda w, x: model(w, x, **options))).lower(W, image).compile()
        close(compiled(W, image), want)
    assert "all-gather" not in compiled.as_text()
    assert "all-to-all" not in compiled.as_text()
    assert "u8[2,12,12]" not in compiled.as_text()  # No device holds all of the bits.
    assert "u8[1,12,12]" not in compiled.as_text()


def mapped_gradient(loop, varying=False, **options):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))

    def block(w, x):
        w = jax.lax.pcast(w, "x", to="varying") if varying else w
        body = lambda i, s: fd.decide(w[0] * x + w[1] * s + i / 4)
        return loop(body, x * 0, 5, bits=lambda s: s, **options)

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("x")), "out_specs": PartitionSpec("x")}
    return jax.jit(jax.grad(lambda w: jax.shard_map(block, mesh=mesh, **specs)(w, IMAGE).sum()))(W)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}])
def test_inside_shard_map(options):
    close(mapped_gradient(fd.loop, **options), mapped_gradient(scan))


def test_devices_stop_at_their_own_steps_or_say_why_not():
    until = lambda s: s.sum() > 20
    close(*(mapped_gradient(loop, True, until=until) for loop in (fd.loop, scan)))
    with pytest.raises(TypeError, match="pcast"):
        mapped_gradient(fd.loop, until=until)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}, {"until": lambda s: s[1] >= 3}])
def test_rows_of_a_closed_over_table(options):
    ids = jnp.array([7, 2, 7, 5, 11])

    def loss(table, loop):
        body = lambda i, s: (jnp.tanh(s[0] + table[ids[i]]), s[1] + 1)
        return loop(body, (jnp.ones(12), 0), 5, **options)[0].sum()

    rows = fd.jit(fd.grad(loss, sparse=True))(IMAGE, fd.loop)
    close(rows.todense(), fd.jit(fd.grad(loss))(IMAGE, scan))
    touched = [2, 7] if "until" in options else [2, 5, 7, 11]
    assert [i for i in rows.indices.tolist() if i < 12] == touched
