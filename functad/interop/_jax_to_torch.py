"""`jax_to_torch`: a JAX function as one node of PyTorch's graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import call_naming, function_name
from functad.interop import _tensors
from functad.interop._tensors import torch
from functad.transforms import Linear, linearize
from functad.tree import Treedef, flatten, is_inexact, show

# Under this size, a compiled function takes a NumPy copy faster than DLPack makes a view.
_SMALL_BYTES = 1 << 16


def jax_to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a differentiable PyTorch function of a JAX one. Both take and return structs.

    Tensors reach `fn` as JAX arrays, and the arrays that it returns become tensors. Compile `fn`
    with `fd.jit` or `jax.jit` first where you can: then its backward pass is compiled too, and it
    reads the tensors in place. A float64 tensor turns on JAX's 64-bit types for the call.

    >>> import torch
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> fd.jax_to_torch(fd.jit(jnp.square))(x).sum().backward()
    >>> x.grad
    tensor([2., 4.])
    """
    _tensors.require_torch()
    name, forward = call_naming(fn), functools.partial(_forward, fn)
    passes = _Passes(forward, _backward, False)
    if hasattr(fn, "lower"):
        passes = _Passes(jax.jit(forward, static_argnums=(0, 1)), jax.jit(_backward), True)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = flatten((args, kwargs), _tensors.is_tensor, name)
        treedef.check_static(name, hashable=passes.compiled)
        where = lambda i: lambda: name(treedef.paths[i])
        call = _Call(function_name(fn), passes, treedef, leaves, where)
        outs = _function().apply(call, *leaves)
        return call.out.unflatten(outs)

    return wrapped


@dataclasses.dataclass(frozen=True)
class _Passes:
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    compiled: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """What the forward pass learns besides arrays."""

    out: Treedef
    linear: Linear | None = None
    borrowed: tuple[int | None, ...] = ()  # For each residual, the input that it is, if any.


def _forward(
    fn: Callable[..., Any], treedef: Treedef, wanted: tuple[int, ...], inputs: list[Any]
) -> tuple[_Plan, list[Any], list[Any]]:
    """`(plan, output leaves, the residuals that are not inputs)`."""
    found: list[Treedef] = []

    def flat(*primals: Any) -> tuple[list[Any], list[Any]]:
        changed = dict(zip(wanted, primals, strict=True))
        args, kwargs = treedef.unflatten(changed.get(i, x) for i, x in enumerate(inputs))
        leaves, out = flatten(fn(*args, **kwargs), name="result")
        out.check_static("result", hashable=False)
        found.append(out)
        for i, x in enumerate(leaves):
            where = lambda i=i: show("result", out.paths[i])
            leaves[i] = _tensors.as_array(x, where)
            _tensors.check_dtype(leaves[i], where)
        return [x for x in leaves if is_inexact(x)], leaves

    if not wanted:
        leaves = flat()[1]
        return _Plan(found[0]), leaves, []
    _, linear, residuals, leaves = linearize(flat, [inputs[i] for i in wanted])
    positions = {id(x): i for i, x in enumerate(inputs)}
    plan = _Plan(found[0], linear, tuple(positions.get(id(x)) for x in residuals))
    return plan, leaves, [x for x in residuals if id(x) not in positions]


def _backward(plan: _Plan, residuals: list[Any], cotangents: list[Any]) -> list[Any]:
    assert plan.linear is not None
    # For complex numbers, each library's gradient is the conjugate of the other's.
    conjugate = lambda x: jnp.conj(x) if x is not None and jnp.iscomplexobj(x) else x
    return [*map(conjugate, plan.linear.pull(residuals, [*map(conjugate, cotangents)]))]


class _Call:
    """One call: its forward pass, and what its backward passes need."""

    out: Treedef

    def __init__(
        self, name: str, passes: _Passes, treedef: Treedef, leaves: list[Any], where: Callable
    ) -> None:
        self.name, self.passes, self.treedef, self.where = name, passes, treedef, where
        tensors = {i: x for i, x in enumerate(leaves) if _tensors.is_tensor(x)}
        for i, x in tensors.items():
            _tensors.check_dense(x, where(i))
        self.devices = {i: x.device for i, x in tensors.items()}
        cuda = [x.device for x in tensors.values() if x.is_cuda]
        self.device = cuda[0] if cuda else next(iter(self.devices.values()), None)
        self.wanted = tuple(i for i, x in tensors.items() if x.requires_grad)
        self.wanted *= torch.is_grad_enabled()
        wide = any(x.dtype in (torch.float64, torch.complex128) for x in tensors.values())
        self.x64 = wide or jax.enable_x64.value  # The backward pass may run on another thread.
        self.on_host = not cuda and jax.default_backend() == "cpu"
        # A compiled program keeps no hold on its arguments, and nobody else holds its results.
        self.shares = passes.compiled and not jax.config.jax_disable_jit  # type: ignore

    def forward(self, ctx: Any, *leaves: Any) -> tuple[Any, ...]:
        with jax.enable_x64(self.x64):
            inputs = [self._array(x, self.where(i)) for i, x in enumerate(leaves)]
            self.plan, outs, residuals = self.passes.forward(self.treedef, self.wanted, inputs)
            tensors = self._tensors(outs, [*inputs, *residuals])
        self.out, self.floats = self.plan.out, [is_inexact(x) for x in outs]
        # PyTorch watches the tensors that we read in place, and objects if they are overwritten.
        self.watched = sorted({i for i in self.plan.borrowed if self.shares and i in self.devices})
        ctx.save_for_backward(*(leaves[i] for i in self.watched))
        ctx.set_materialize_grads(False)
        take = iter(residuals).__next__
        self.residuals = [
            take() if i is None else None if i in self.watched else inputs[i]
            for i in self.plan.borrowed
        ]
        return tuple(tensors)

    def backward(self, ctx: Any, *grads: Any) -> list[Any]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"jax_to_torch({self.name}) has first derivatives only, but the backward pass was "
                "run with create_graph=True. Take the inner derivative inside the JAX function."
            )
        saved = dict(zip(self.watched, ctx.saved_tensors, strict=True))
        with jax.enable_x64(self.x64):
            views = {i: self._array(x, self.where(i)) for i, x in saved.items()}
            pairs = zip(self.plan.borrowed, self.residuals, strict=True)
            residuals = [x if i is None else views.get(i, x) for i, x in pairs]
            cotangents = [
                g if g is None else self._array(g.to_dense(), lambda: "a gradient")
                for g, is_float in zip(grads, self.floats, strict=True)
                if is_float
            ]
            found = self.passes.backward(self.plan, residuals, cotangents)
            tensors = self._tensors(found, [*residuals, *cotangents])
        engine = getattr(torch._C, "_autograd", None)
        if not getattr(engine, "_get_current_graph_task_keep_graph", lambda: True)():
            self.residuals = []  # As PyTorch frees its own, so that a kept loss holds no memory.
        by_input = {i: g.to(self.devices[i]) for i, g in zip(self.wanted, tensors, strict=True)}
        return [by_input.get(i) for i in range(len(self.treedef.layout))]

    def _array(self, x: Any, where: _tensors.Where) -> Any:
        if not _tensors.is_tensor(x):
            return _tensors.as_array(x, where) if isinstance(x, np.ndarray | np.generic) else x
        x = _tensors.narrow(x, _tensors.jax_dtype(_tensors.numpy_dtype(x), where), where)
        small = x.nbytes < _SMALL_BYTES and x.dtype.itemsize >= 4
        if small and self.shares and self.on_host:
            return x.numpy(force=True).copy()
        return (_tensors.array_view if self.shares else _tensors.array_copy)(x.to(self.device))

    def _tensors(self, arrays: Sequence[Any], held: Sequence[Any]) -> list[Any]:
        """Hand results to PyTorch, once JAX has finished reading the tensors that it was lent."""
        held = [x for x in held if isinstance(x, jax.Array)]
        for x in (*arrays, *held):
            x.block_until_ready()
        taken = {x.unsafe_buffer_pointer() for x in held if _tensors.on_one_cpu(x)}
        tensors = []
        for x in arrays:
            free = self.shares and _tensors.on_one_cpu(x) and x.unsafe_buffer_pointer() not in taken
            if free:
                taken.add(x.unsafe_buffer_pointer())
            tensor = _tensors.tensor_view(x) if free else _tensors.tensor_copy(x)
            tensors.append(tensor if self.device is None else tensor.to(self.device))
        return tensors


@functools.cache
def _function() -> Any:
    class JaxFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: _Call, *leaves: Any) -> tuple[Any, ...]:
            ctx.call = call
            return call.forward(ctx, *leaves)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            return None, *ctx.call.backward(ctx, *grads)

    return JaxFunction
