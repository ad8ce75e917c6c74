import gc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functad as fd

torch = pytest.importorskip("torch")
close = torch.testing.assert_close

MODES = pytest.mark.parametrize("mode", [lambda f: f, fd.jit], ids=["eager", "jit"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def normal(request):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float32):
        values = torch.randn(shape, generator=generator, dtype=dtype)
        return values.to(request.param).requires_grad_()

    return make


def program(m, p, x, *, scale):
    """One text for both libraries."""
    h = m.tanh(x @ p.w)[:, p.ids] ** p.power
    return {"h": [scale * h], "kept": m.where(p.mask, x, 0).sum(), "signs": x > 0, "name": p.name}


def model(w, x):
    ids = torch.tensor([1, 1, 0], device=w.device)
    return SimpleNamespace(w=w, ids=ids, mask=x > 0, power=2, name="net")


@MODES
def test_structs_and_several_outputs_agree_with_pytorch(mode, normal):
    w, x = normal(3, 2), normal(4, 3)
    bridged = fd.jax_to_torch(mode(lambda p, x, scale: program(jnp, p, x, scale=scale)))
    outs = [bridged(model(w, x), x, scale=0.5), program(torch, model(w, x), x, scale=0.5)]
    assert [out.pop("name") for out in outs] == ["net", "net"]
    close(*outs)
    close(*(torch.autograd.grad(out["h"][0].sin().sum() * out["kept"], [w, x]) for out in outs))
    with torch.no_grad():
        assert not bridged(model(w, x), x, scale=0.5)["kept"].requires_grad


@MODES
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_it_passes_gradcheck(mode, normal, dtype):
    f = fd.jax_to_torch(mode(lambda w, x: (jnp.sin(x @ w) * w.conj(), abs(x).sum(), x)))
    assert torch.autograd.gradcheck(f, (normal(2, dtype=dtype), normal(2, 2, dtype=dtype)))


def test_a_stencil_passes_gradcheck(normal):
    cell = fd.stencil(radius=(1, 1), boundary="edge")(lambda w, x: jnp.tanh((w * x).sum()))
    args = normal(3, 3, dtype=torch.float64), normal(4, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(fd.jax_to_torch(fd.jit(cell)), args)


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[:, ::2],
    "expanded": lambda x: x[0].expand(5, 4),
    "offset": lambda x: x[1:],
    "one column": lambda x: x[:1, 1:2].T,
    "one row": lambda x: x[:1].T,
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[1, 1],
    "conjugate": lambda x: (x * (1 + 2j)).conj(),
    "negative": lambda x: (x * (1 + 2j)).conj().imag,
    "bfloat16": lambda x: x.bfloat16(),
}


@MODES
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_keep_their_values(mode, normal, view, monkeypatch):
    x, square = normal(3, 4), lambda x: x * x
    bridged = fd.jax_to_torch(mode(square))
    for small in (1000, 0):  # By NumPy, and by DLPack.
        monkeypatch.setattr("functad.interop._jax_to_torch._SMALL_BYTES", small)
        outs = [bridged(view(x)), square(view(x))]
        close(*outs)
        close(*(torch.autograd.grad(y.sum().real, x) for y in outs))  # Sends an expanded gradient.


@MODES
def test_64_bit_values_are_kept_or_refused(mode):
    f = fd.jax_to_torch(mode(lambda p: p["x"] + 0))
    assert f({"x": torch.tensor(1 + 1e-12, dtype=torch.float64)}).item() == 1 + 1e-12
    assert not jax.config.jax_enable_x64
    assert f({"x": torch.tensor(-5)}).item() == -5
    for big in (torch.tensor(2**32 + 5), np.array(2**32 + 5), np.array(1 + 1e-12)):
        with pytest.raises(TypeError, match=r"p\['x'\] is (int|float)64.*jax_enable_x64"):
            f({"x": big})
    with jax.enable_x64():
        assert f({"x": torch.tensor(2**32 + 5)}).item() == 2**32 + 5


def test_a_tensor_overwritten_before_backward_gives_the_right_gradient_or_the_usual_error(normal):
    leaf = normal(1 << 16)
    x = leaf.clone()
    copied, shared = (
        fd.jax_to_torch(f)(x).sum() for f in (lambda x: x * x, fd.jit(lambda x: x * x))
    )
    x.add_(1)
    close(torch.autograd.grad(copied, leaf)[0], 2 * leaf)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        shared.backward()


@MODES
def test_writing_in_place_never_changes_a_jax_array(mode, normal):
    x, constant = normal(1 << 16), jnp.ones(64)
    before = x.detach().clone()
    f = fd.jax_to_torch(mode(lambda x: (x, constant, y := jnp.exp(x), y)))
    *outs, twin = f(x)
    for out in outs:
        out.mul_(3)
    close([x, twin], [before, before.exp()])
    assert constant.tolist() == [1] * 64
    close(torch.autograd.grad(outs[2].sum(), x)[0], 3 * before.exp())


def test_an_array_that_the_function_keeps_does_not_follow_the_tensor(normal):
    kept, x = [], normal(64).detach().fill_(1)
    fd.jax_to_torch(kept.append)(x)
    x.zero_()
    assert kept[0].tolist() == [1] * 64


def test_a_compiled_function_reads_the_tensor_in_place(monkeypatch):
    views, original = [], jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda x: views.append(original(x)) or views[-1])
    x = torch.ones(1 << 16)
    y = fd.jax_to_torch(jax.jit(jnp.sin))(x)
    assert views[0].unsafe_buffer_pointer() == x.data_ptr()
    assert not y.untyped_storage().resizable()  # Its memory is JAX's.


@MODES
def test_backward_four_times_with_retain_graph(mode, normal):
    x = normal(5)
    y = fd.jax_to_torch(mode(lambda x: jnp.exp(x) * x))(x).sum()
    grads = [torch.autograd.grad(y, x, retain_graph=k < 3)[0] for k in range(4)]
    close(grads[0], x.exp() * (x + 1))
    assert all(torch.equal(g, grads[0]) for g in grads)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_residuals_are_freed_by_the_backward_pass():
    x = torch.ones((), requires_grad=True)
    loss = fd.jax_to_torch(fd.jit(lambda x: jnp.sin(x + jnp.arange(977)).sum()))(x)
    held = lambda: sum(x.shape == (977,) for x in jax.live_arrays("cpu"))
    assert held() == 1
    loss.backward()
    gc.collect()
    assert held() == 0


@MODES
def test_an_unused_output_cannot_make_the_gradient_nan(mode):
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    fd.jax_to_torch(mode(lambda x: (x.sum(), jnp.sqrt(x).sum())))(x)[0].backward()
    assert x.grad.tolist() == [1, 1]


def test_a_training_loop_traces_once_and_converges(normal):
    traces, w, x = [], normal(3), normal(20, 3).detach()
    f = fd.jax_to_torch(fd.jit(lambda w, x: traces.append(1) or x @ w))
    optimizer = torch.optim.SGD([w], lr=0.3)
    for _ in range(60):
        optimizer.zero_grad()
        (f(w, x) - x.sum(1)).square().mean().backward()
        optimizer.step()
    close(w, torch.ones_like(w), atol=1e-3, rtol=0)
    assert len(traces) == 1


@MODES
def test_it_nests_with_checkpoint_and_with_torch_to_jax(mode, normal):
    x = normal(4)
    f = fd.jax_to_torch(mode(lambda x: x * fd.torch_to_jax(torch.sin, out_shape=lambda x: x)(x)))
    y = pytest.importorskip("torch.utils.checkpoint").checkpoint(f, x, use_reentrant=False)
    close(torch.autograd.grad(y.sum(), x)[0], x.sin() + x * x.cos())


def test_second_derivatives_are_an_error_and_never_a_missing_term():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(fd.jax_to_torch(jnp.sin)(x).sum(), x, create_graph=True)


def test_what_cannot_cross_is_named():
    with pytest.raises(TypeError, match=r"result\[0\] is key.*key_data"):
        fd.jax_to_torch(lambda: [jax.random.key(0)])()
    with pytest.raises(TypeError, match=r"net is a Linear, which holds arrays"):
        fd.jax_to_torch(lambda net: 0.0)(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"x is a torch.sparse_coo tensor"):
        fd.jax_to_torch(lambda x: x)(torch.ones(2).to_sparse())


@MODES
def test_jax_values_pass_through(mode):
    x, key = torch.ones(3, requires_grad=True), jax.random.key(0)
    f = fd.jax_to_torch(mode(lambda x, key, k: k * x * jax.random.normal(key, (3,))))
    (y := f(x, key, 2.0)).sum().backward()
    close([y, x.grad], [2 * torch.tensor(jax.random.normal(key, (3,)).tolist())] * 2)


@pytest.mark.gpu
@MODES
def test_cuda_work_waits_for_the_other_library(mode):
    f = fd.jax_to_torch(mode(lambda x, k: jnp.sin(k * x)))
    leaf, k = torch.randn(1 << 22, device="cuda", requires_grad=True), torch.tensor(2.0)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x = leaf.detach().requires_grad_()
            torch.cuda._sleep(50_000_000)
            y = f(x + 1, k)
            torch.cuda._sleep(50_000_000)
            close(torch.autograd.grad(y.square().sum(), x)[0], 2 * (4 * (x + 1)).sin())
