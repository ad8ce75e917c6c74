import dataclasses
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import functad as fd
from functad.core import Program, evaluate, mark_repeated
from functad.interop._passes import TAPES

torch = pytest.importorskip("torch")

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
MODES = pytest.mark.parametrize("mode", [lambda f: f, fd.jit], ids=["eager", "jit"])
X = np.float32([[-1.0, 2.0, 0.5], [3.0, -0.5, 1.5]])


@dataclasses.dataclass
class Model:
    w: object
    ids: object
    mask: object
    power: int = 2
    name: str = "model"


def program(m, model, x, *, scale):
    """One text for both libraries."""
    h = m.tanh(x @ model.w)[:, model.ids] ** model.power
    return {"h": [scale * h], "kept": m.where(model.mask, x, 0).sum(), "top": x.argmax(), "n": 3}


def close(found, wanted):
    assert len(fd.tree.leaves(found)) == len(fd.tree.leaves(wanted))
    fd.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), found, wanted)


def scalar(f):
    return lambda *args: jnp.sin((out := f(*args))["h"][0]).sum() * out["kept"]


def scanned(f):
    # Scaled down, or the second step magnifies the two libraries' different rounding.
    step = lambda model: lambda x, _: (jnp.sin(x * scalar(f)(model, x) / 8), None)
    return lambda model, x: jax.lax.scan(step(model), x, length=2)[0].sum()


NESTINGS = {
    "value": lambda f: f,
    "grad": lambda f: fd.grad(scalar(f), (0, 1)),
    "one argument": lambda f: fd.grad(scalar(f), 1),
    "grad of jit": lambda f: fd.grad(fd.jit(scalar(f)), (0, 1)),
    "jacrev": lambda f: fd.jacrev(f, (0, 1), chunk_size=4),
    "vmap of grad": lambda f: (
        lambda p, x: fd.vmap(fd.grad(scalar(f)), (None, 0))(p, jnp.stack([x, -x]))
    ),
    "scan": lambda f: fd.grad(scanned(f), (0, 1)),
    "checkpoint": lambda f: lambda p, x: jax.grad(jax.checkpoint(lambda x: scalar(f)(p, x)))(x),
}


@MODES
@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_structs_and_several_outputs_agree_with_jax(mode, nest):
    bridged = fd.torch_to_jax(lambda *args, **kwargs: program(torch, *args, **kwargs))
    model = Model(X.T / 3, jnp.array([1, 1, 0]), X > 0)
    found = mode(nest(lambda p, x: bridged(p, x, scale=0.5)))(model, X)
    close(found, fd.jit(nest(lambda p, x: program(jnp, p, x, scale=0.5)))(model, X))


@MODES
def test_a_loss_may_filter_and_runs_once_for_its_value_and_gradient(mode):
    runs = []

    def loss(x, mask):
        runs.append(1)
        return x[mask].square().sum()

    bridged = fd.torch_to_jax(loss, out_shape=jax.ShapeDtypeStruct((), "f"))
    both = mode(fd.value_and_grad(lambda x, mask: 3 * bridged(x, mask)))
    for mask in (X > 0, X > 2, X > 9):
        close(both(X, mask), (3 * (X[mask] ** 2).sum(), 6 * X * mask))
    assert len(runs) == 3


def test_dummy_values_are_used_once_and_only_for_tracing():
    seen = []
    f = fd.torch_to_jax(lambda x: seen.append(x.tolist()) or x.log())
    jax.grad(lambda x: f(x).sum())(jnp.array([2.0]))
    assert seen == [[2.0]]
    jax.eval_shape(f, jnp.ones(1)), jax.eval_shape(lambda x: f(2 * x), jnp.ones(1))
    assert len(seen) == 2


def test_outside_jit_the_shape_of_a_result_may_depend_on_values():
    f = fd.torch_to_jax(lambda x: x[x > 1])
    assert_array_equal(jax.grad(lambda x: f(x).sum())(X), X > 1)
    with pytest.raises(ValueError, match=r"result is empty for dummy.*pad or reduce"):
        jax.jit(f)(X)
    with pytest.raises(Exception, match=r"result is torch.float32\[4\], but dummy.*pad or reduce"):
        jax.jit(fd.torch_to_jax(lambda x: x[x > 0]))(X).block_until_ready()


@MODES
def test_out_shape_is_a_struct_or_a_function_and_is_checked(mode):
    f = lambda x: {"a": x.sum(0), "b": x.argmax()}
    like = lambda x: {"b": np.zeros((), np.int64), "a": jax.ShapeDtypeStruct(x.shape[1:], x.dtype)}
    for out_shape in (like, like(X)):
        close(mode(fd.torch_to_jax(f, out_shape=out_shape))(X), {"a": X.sum(0), "b": np.int32(3)})
    with pytest.raises(Exception, match=r"result\['a'\] is .*\[3\], but out_shape says .*\[2\]"):
        jax.block_until_ready(mode(fd.torch_to_jax(f, out_shape=like(X.T)))(X))
    with pytest.raises(TypeError, match=r"out_shape is a tuple.*ShapeDtypeStruct"):
        mode(fd.torch_to_jax(f, out_shape=(2, 3)))(X)


def test_a_python_value_that_depends_on_the_arguments_is_refused_under_jit():
    with pytest.raises(Exception, match="other leaves or Python values"):
        jax.block_until_ready(fd.jit(fd.torch_to_jax(lambda x: (x, int((x > 0).sum()))))(X))


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[:, ::2],
    "offset": lambda x: x[1:],
    "one column": lambda x: x[:1, 1:2].T,
    "empty": lambda x: x[:0],
}


@MODES
@pytest.mark.parametrize("view", [*VIEWS, "expanded"])
def test_views_keep_their_values(mode, view):
    ours = VIEWS.get(view, lambda x: x[0].expand(4, 3))
    theirs = VIEWS.get(view, lambda x: jnp.broadcast_to(x[0], (4, 3)))
    both = lambda f: lambda x: (f(x), jax.grad(lambda x: (f(x) ** 2).sum())(x))
    bridged = fd.torch_to_jax(ours, out_shape=X[:0] if view == "empty" else None)
    close(mode(both(bridged))(X), jax.jit(both(theirs))(X))


@MODES
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "bfloat16", "complex64"])
def test_dtypes_cross_unchanged(mode, dtype):
    x = jnp.arange(3).astype(dtype)
    found = mode(fd.torch_to_jax(lambda x: x.flip(0)))(x)
    assert (found.dtype, found.tolist()) == (x.dtype, x[::-1].tolist())


@MODES
def test_complex_gradients_follow_jax(mode):
    z = jnp.array([1 + 2j, -0.5j])
    for f in (lambda z: (z * z.conj() + z**2).conj(), lambda z: (z**3).real.sum()):
        pull = lambda f: lambda z: jax.vjp(f, z)[1](f(z))
        close(mode(pull(fd.torch_to_jax(f)))(z), jax.jit(pull(f))(z))


@MODES
@pytest.mark.parametrize("value", [2**32 + 5, 1 + 1e-12])
def test_64_bit_results_are_kept_or_refused(mode, value):
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    f = mode(fd.torch_to_jax(lambda x: [torch.tensor(value, dtype=dtype)]))
    with pytest.raises(Exception, match=r"result\[0\] is (int|float)64.*jax_enable_x64"):
        jax.block_until_ready(f(1.0))
    with jax.enable_x64():
        assert f(1.0)[0].item() == value


@pytest.mark.parametrize("value", [2**32 + 5, 1 + 1e-12])
def test_64_bit_arguments_are_kept_or_refused(value):
    f = fd.torch_to_jax(lambda x: x)
    with pytest.raises(TypeError, match=r"x is (int|float)64.*jax_enable_x64"):
        f(np.array([value]))
    with jax.enable_x64():
        assert f(np.array([value])).item() == jax.jit(f)(np.array([value])).item() == value


@MODES
def test_writing_in_place_never_changes_a_jax_array(mode):
    x = jnp.array(X)
    f = fd.torch_to_jax(lambda x: x.mul_(2).relu_())
    found = mode(lambda x: (f(x), jax.grad(lambda x: (f(x) + x).sum())(x), x + 0))(x)
    close(found, (2 * X * (X > 0), 1 + 2 * (X > 0), X))
    assert_array_equal(x, X)


@MODES
@pytest.mark.parametrize("keep", ["result", "base", "view", "numpy"])
def test_a_result_that_pytorch_still_holds_is_copied(mode, keep):
    held = []

    def f(x):
        base = np.empty(1 << 16, "f")
        start = -base.ctypes.data % 64 // 4
        y = torch.from_numpy(base[start : start + 6]).fill_(2) if keep == "numpy" else 2 * x
        held.append({"result": y, "base": y, "view": y[:], "numpy": base}[keep])
        return y[:] if keep == "base" else y

    found = mode(fd.torch_to_jax(f))(jnp.ones(6)).block_until_ready()
    held[-1][:] = 0
    assert_array_equal(found, np.full(6, 2))


def test_a_result_that_nobody_else_holds_is_shared():
    pointers = []
    f = fd.torch_to_jax(lambda x: (y := 2 * x, pointers.append(y.data_ptr()))[0])
    x = jax.device_put(np.ones(64, "f"), jax.devices("cpu")[0])
    assert f(x).unsafe_buffer_pointer() == pointers[0]
    if DEVICE == "cpu":
        assert f(jnp.ones(64)).unsafe_buffer_pointer() == pointers[1]


@MODES
def test_a_closed_over_tensor_overwritten_before_the_backward_pass(mode):
    scale = torch.full((3,), 3.0, device=DEVICE)
    many, loss = fd.torch_to_jax(lambda x: x * scale), fd.torch_to_jax(lambda x: (x * scale).sum())
    pullbacks = jax.block_until_ready(mode(lambda x: [fd.vjp(f, x)[1] for f in (many, loss)])(X))
    scale.fill_(5.0)
    assert_array_equal(pullbacks[1](1.0)[0], np.full((2, 3), 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pullbacks[0](X)


@MODES
def test_a_pullback_gives_the_same_gradient_four_times_and_skips_what_is_left_out(mode):
    f = fd.torch_to_jax(lambda x: (x.square().sum(), x.sqrt().sum()))
    pullback = mode(lambda x: fd.vjp(f, x)[1])(X)
    for _ in range(4):
        assert_array_equal(pullback((1.0, None))[0], 2 * X)


def test_outside_jit_the_graph_is_used_again_and_then_freed():
    runs = []
    f = fd.torch_to_jax(lambda x: runs.append(1) or x.sin())
    consume = jax.jit(lambda pullback: (pullback, pullback(jnp.ones((2, 3)))[0]))
    gc.collect()
    before = len(TAPES)
    for x in (X, 2 * X):
        pullback = fd.vjp(f, x)[1]
        again, gradient = consume(pullback)
        close([gradient, again(np.ones_like(X))[0]], [np.cos(x)] * 2)
    assert (len(runs), consume._cache_size()) == (2, 1)
    del pullback
    gc.collect()
    assert len(TAPES) == before
    close(again(np.ones_like(X))[0], np.cos(2 * X))


@MODES
def test_dropout_has_the_same_mask_in_both_passes(mode):
    f = fd.torch_to_jax(lambda x: torch.nn.functional.dropout(x, 0.5))
    both = mode(jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))
    (first, y), (second, z) = (jax.device_get(both(jnp.ones(64))) for _ in range(2))
    assert_array_equal([first, second], [y, z])
    assert (y != z).any()


def in_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0]


RECOMPUTED = {
    "checkpoint": jax.checkpoint,
    "nested": lambda f: jax.checkpoint(lambda x: f(jax.checkpoint(f)(x))),
    "checkpoint of scan": lambda f: jax.checkpoint(in_scan(jax.jit(f))),
    "scan of checkpoint": lambda f: in_scan(jax.checkpoint(f)),
    "vmap": lambda f: lambda x: jax.vmap(jax.checkpoint(f))(x.reshape(2, -1)).ravel(),
    "off the gradient's path": lambda f: jax.checkpoint(lambda x: x * f(jnp.ones(64))),
    "all saved": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable),
}
dropout = lambda x: torch.nn.functional.dropout(x, 0.5)


@MODES
@pytest.mark.parametrize("name", RECOMPUTED)
def test_a_checkpoint_draws_the_same_numbers_going_back(mode, name):
    f = RECOMPUTED[name](fd.torch_to_jax(dropout))
    both = mode(jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))
    (first, y), (second, z) = (jax.device_get(both(jnp.ones(64))) for _ in range(2))
    assert_array_equal([first, second], [y, z])  # It is linear, and the input is 1.
    assert (y != z).any() and (y[:32] != y[32:]).any()


def test_a_checkpointed_loss_with_random_numbers():
    weights = 2.0 ** np.arange(16, dtype="f")  # The value spells out the mask.
    loss = jax.checkpoint(fd.torch_to_jax(lambda x: dropout(x).sum()))
    value, gradient = jax.jit(jax.value_and_grad(loss))(weights)
    assert value == gradient @ weights


def test_code_that_will_be_repeated_may_not_draw_random_numbers():
    def first_run(fn):
        f = in_scan(lambda x: jax.lax.cond(x[0, 0] < 9, jax.vmap(fd.torch_to_jax(fn)), abs, x))
        marked = mark_repeated(jax.make_jaxpr(jax.checkpoint(f))(X))
        return jax.block_until_ready(evaluate(marked, [X]))

    close(first_run(torch.sin), [np.sin(np.sin(X))])
    with pytest.raises(Exception, match=r"drew random numbers.*jax\.random"):
        first_run(dropout)


def test_two_traces_are_one_program():
    f = fd.torch_to_jax(torch.sin)
    for fun in (f, jax.grad(lambda x: f(x).sum())):
        assert len({Program(jax.make_jaxpr(lambda x, fun=fun: fun(x))(X)) for _ in range(2)}) == 1


def test_a_shared_narrow_argument_gets_its_whole_gradient():
    total = lambda w: jax.vmap(fd.torch_to_jax(torch.mul), (None, 0))(w, ones).astype("f").sum()
    ones = jnp.ones(320, "bfloat16")
    assert jax.jit(jax.grad(total))(ones[0]) == 320


def test_in_a_map_padding_does_not_count_for_a_backward_function_of_the_users():
    def penalised(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient + 1)
        return 2 * x

    f = fd.torch_to_jax(penalised)
    loss = lambda w: fd.seq.sum(fd.seq.map(lambda x: f(w * x), fd.pack([1.0, 2.0])))
    assert fd.jit(fd.grad(loss))(1.0) == 9


@MODES
def test_closing_over_a_parameter_warns_once_and_passing_it_works(mode):
    layer = torch.nn.Linear(3, 1, device=DEVICE)
    f = fd.torch_to_jax(layer)
    with pytest.warns(UserWarning, match="closes over tensors.*functional_call") as caught:
        jax.block_until_ready([mode(f)(X), mode(jax.grad(lambda x: f(x).sum()))(X)])
    assert len(caught) == 1
    assert layer.weight.grad is None
    loss = fd.torch_to_jax(lambda p, x: torch.func.functional_call(layer, p, x).sum())
    params = {name: p.numpy(force=True) for name, p in layer.named_parameters()}
    close(mode(fd.grad(loss))(params, X), {"weight": X.sum(0)[None], "bias": np.full(1, 2)})


@MODES
@pytest.mark.parametrize("out_shape", [None, jax.ShapeDtypeStruct((), "f")])
def test_an_exception_reaches_the_caller_with_its_message(mode, out_shape):
    def f(x):
        raise KeyError("no such voxel")

    with pytest.raises(Exception, match="no such voxel"):
        jax.block_until_ready(mode(jax.grad(fd.torch_to_jax(f, out_shape=out_shape)))(X))


@pytest.mark.parametrize("f", [lambda x: x.sin().sum(), lambda x: x.sin()])
def test_forward_mode_and_second_derivatives_are_errors(f):
    total = lambda x: fd.torch_to_jax(f)(x).sum()
    twice = jax.grad(lambda x: jax.grad(total)(x).sum())
    for derivative in (jax.jacfwd(total), fd.jacfwd(total), fd.hessian(total), twice):
        with pytest.raises((TypeError, ValueError, NotImplementedError)):
            derivative(X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments(kind):
    mesh, spec = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(kind,)), PartitionSpec("d")
    x = jax.device_put(X, NamedSharding(mesh, spec))
    f = fd.torch_to_jax(torch.sin, out_shape=lambda x: x)
    loss = fd.torch_to_jax(lambda x: x.sin().sum(), out_shape=jax.ShapeDtypeStruct((), "f"))
    local = jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        for g in (f, loss, local):
            gradient = jax.grad(lambda x, g=g: g(x).sum())
            close([gradient(x), jax.jit(gradient)(x)], [np.cos(X)] * 2)
        times = fd.torch_to_jax(torch.mul, out_shape=lambda w, x: x)
        shared = jax.shard_map(times, in_specs=(PartitionSpec(), spec), out_specs=spec)
        close(jax.jit(jax.grad(lambda w, x: shared(w, x).sum()))(np.float32(2), x), X.sum())


def test_it_runs_where_pytorch_has_gradients_off_and_on_other_threads():
    gradient, found = jax.grad(lambda x: fd.torch_to_jax(torch.sin)(x).sum()), []
    for off in (torch.no_grad, torch.inference_mode):
        with off():
            found += [gradient(X), jax.jit(gradient)(X).block_until_ready()]
    thread = threading.Thread(target=lambda: found.append(gradient(X)))
    thread.start(), thread.join()
    close(found, [np.cos(X)] * 5)


def test_what_cannot_cross_is_named():
    f = fd.torch_to_jax(lambda p: p["x"].to_sparse())
    with pytest.raises(TypeError, match=r"p\['x'\] is key.*key_data"):
        f({"x": jax.random.key(0)})
    with pytest.raises(TypeError, match=r"p\['x'\] is a Tensor"):
        f({"x": torch.ones(2)})
    with pytest.raises(TypeError, match=r"result is a torch.sparse_coo tensor.*dense"):
        f({"x": X})


@pytest.mark.gpu
@MODES
def test_cuda_arrays_stay_on_the_device_and_wait_for_each_other(mode):
    seen = set()

    def slow(x):
        seen.add(x.device.type)
        torch.cuda._sleep(20_000_000)
        return x.sin()

    f = fd.torch_to_jax(slow)
    x = jax.random.normal(jax.random.key(0), (2048, 2048))
    loss = lambda f: lambda x: (f(x @ x.T / 2048) ** 2).sum()
    ours, theirs = mode(jax.grad(loss(f))), jax.jit(jax.grad(loss(jnp.sin)))
    for scale in (1.0, 0.5, 2.0):
        found = ours(scale * x)
        assert found.device.platform == "gpu"
        close(found, theirs(scale * x))
    assert seen == {"cuda"}


@MODES
@pytest.mark.parametrize("fn", [torch.mul, lambda w, x: (w * x).sum()], ids=["array", "loss"])
def test_one_jaxpr_is_differentiated_in_several_ways(mode, fn):
    args = jnp.float32(2), jnp.array([1.0, 2.0, 3.0])
    run = jaxpr_as_fun(jax.make_jaxpr(fd.torch_to_jax(fn))(*args))
    wanted = {0: 6.0, 1: np.full(3, 2.0), (0, 1): (6.0, np.full(3, 2.0))}
    for argnums in (0, 1, 0, (0, 1), 1):
        close(mode(jax.grad(lambda *args: run(*args)[0].sum(), argnums))(*args), wanted[argnums])


@MODES
def test_named_results_may_lie_inside_a_struct(mode):
    f = fd.torch_to_jax(lambda x: {"top": x.max(0)})
    assert_array_equal(mode(jax.grad(lambda x: f(x)["top"][0].sum()))(X), X.max(0) == X)


@pytest.mark.parametrize("leave", [torch.Tensor.item, lambda x: x.numpy(force=True)])
def test_a_loss_that_has_left_the_graph_warns(leave):
    with pytest.warns(UserWarning, match="no tensor"):
        jax.grad(fd.torch_to_jax(lambda x: leave(x.sum())))(X)
    beside = fd.torch_to_jax(lambda x: (x.sum(), leave(x.sum())))
    assert_array_equal(jax.grad(beside, has_aux=True)(X)[0], np.ones_like(X))
