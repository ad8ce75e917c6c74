"""`jax_to_torch`: a JAX function as one node of PyTorch's graph.

The node's forward pass linearizes the function and keeps the residuals, and its backward pass
transposes that linear function. If the function is compiled, so are both passes. They then read
PyTorch's tensors in place. A residual that is simply one of the inputs is not copied: the tensor is
saved with PyTorch, which raises if it is overwritten before the backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functad.core import call_naming, function_name
from functad.interop import _tensors
from functad.interop._tensors import Tensor, torch
from functad.transforms import Linear, linearize
from functad.tree import Naming, PyTree, Treedef, flatten, is_inexact

# Under this size, a compiled function takes a NumPy copy faster than DLPack makes a view.
_SMALL_BYTES = 1 << 16


def jax_to_torch(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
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
    naming = call_naming(fn)
    forward = functools.partial(_forward, fn)
    if hasattr(fn, "lower"):  # As the result of `jax.jit`, `fd.jit` and their kin does.
        passes = _Passes(jax.jit(forward, static_argnums=(0, 1)), jax.jit(_backward), compiled=True)
    else:
        passes = _Passes(forward, _backward, compiled=False)

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, treedef = flatten((args, kwargs), _tensors.is_tensor, naming)
        treedef.check_static(naming, hashable=passes.compiled)
        node = _Node(function_name(fn), naming, passes, treedef, leaves)
        outs = _autograd_function().apply(node, *leaves)
        return node.plan.out.unflatten(outs)

    return wrapped


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """What the forward pass learns besides arrays."""

    out: Treedef
    linear: Linear | None = None
    borrowed: tuple[int | None, ...] = ()
    """For each residual, the position of the input that it is, if it is one."""


class _Forward(NamedTuple):
    plan: _Plan
    outs: list[jax.Array]
    residuals: list[jax.Array]
    """Those that are not borrowed."""


class _Passes(NamedTuple):
    forward: Callable[..., _Forward]
    backward: Callable[..., list[jax.Array]]
    compiled: bool


def _forward(
    fn: Callable[..., PyTree], treedef: Treedef, wanted: tuple[int, ...], inputs: list[jax.Array]
) -> _Forward:
    structures: list[Treedef] = []

    def flat(*primals: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """The float results, and then all results."""
        changed = dict(zip(wanted, primals, strict=True))
        args, kwargs = treedef.unflatten(changed.get(i, x) for i, x in enumerate(inputs))
        leaves, out = flatten(fn(*args, **kwargs), name="result")
        out.check_static("result", hashable=False)
        structures.append(out)
        arrays = _tensors.as_arrays(leaves, out, "result")
        return [x for x in arrays if is_inexact(x)], arrays

    if not wanted:
        _, outs = flat()
        return _Forward(_Plan(structures[0]), outs, [])
    _, linear, residuals, outs = linearize(flat, [inputs[i] for i in wanted])
    # JAX says that a residual is an input only by returning the same object. If we miss one, it is
    # copied, which is slower but as right.
    positions = {id(x): i for i, x in enumerate(inputs)}
    borrowed = tuple(positions.get(id(x)) for x in residuals)
    own = [x for x, i in zip(residuals, borrowed, strict=True) if i is None]
    return _Forward(_Plan(structures[0], linear, borrowed), outs, own)


def _backward(
    plan: _Plan, residuals: list[jax.Array], cotangents: list[jax.Array | None]
) -> list[jax.Array]:
    assert plan.linear is not None
    return _conjugate(plan.linear.pull(residuals, _conjugate(cotangents)))


def _conjugate(tree: PyTree) -> PyTree:
    """For complex numbers, each library's gradient is the conjugate of the other's."""
    return jax.tree.map(lambda x: jnp.conj(x) if jnp.iscomplexobj(x) else x, list(tree))


class _Node:
    """One call: its forward pass, and what its backward passes need."""

    plan: _Plan

    def __init__(
        self, name: str, naming: Naming, passes: _Passes, treedef: Treedef, leaves: list[PyTree]
    ) -> None:
        self.name = name
        self.passes = passes
        self.treedef = treedef
        self.where = functools.partial(_tensors.leaf_path, naming, treedef)
        tensors = {i: x for i, x in enumerate(leaves) if _tensors.is_tensor(x)}
        for i, x in tensors.items():
            _tensors.check_dense(x, self.where(i))
        self.devices = {i: x.device for i, x in tensors.items()}
        cuda = [x.device for x in tensors.values() if x.is_cuda]
        self.device = cuda[0] if cuda else next(iter(self.devices.values()), None)
        recording = torch.is_grad_enabled()
        self.wanted = tuple(i for i, x in tensors.items() if recording and x.requires_grad)
        wide = any(x.dtype in (torch.float64, torch.complex128) for x in tensors.values())
        self.x64 = wide or jax.enable_x64.value  # The backward pass may run on another thread.
        self.on_host = not cuda and jax.default_backend() == "cpu"
        # A compiled program keeps no hold on its arguments, and nobody else holds its results.
        self.shares = passes.compiled and not jax.config.jax_disable_jit  # type: ignore

    def forward(self, ctx: Any, *leaves: PyTree) -> tuple[Tensor, ...]:
        with jax.enable_x64(self.x64):
            inputs = [self._array(x, self.where(i)) for i, x in enumerate(leaves)]
            self.plan, outs, own = self.passes.forward(self.treedef, self.wanted, inputs)
            tensors = self._hand_over(outs, [*inputs, *own])
        self.floats = [is_inexact(x) for x in outs]
        # PyTorch watches the tensors that we read in place, and objects if they are overwritten.
        self.watched = sorted(i for i in self.devices if self.shares and i in self.plan.borrowed)
        ctx.save_for_backward(*(leaves[i] for i in self.watched))
        ctx.set_materialize_grads(False)  # An output with no gradient is left out, not zeroed.
        for i in self.watched:
            inputs[i] = None
        remaining = iter(own)
        self.residuals = [next(remaining) if i is None else inputs[i] for i in self.plan.borrowed]
        return tuple(tensors)

    def backward(self, ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"jax_to_torch({self.name}) has first derivatives only, but the backward pass was "
                "run with create_graph=True. Take the inner derivative inside the JAX function."
            )
        saved = zip(self.watched, ctx.saved_tensors, strict=True)
        with jax.enable_x64(self.x64):
            views = {i: self._array(x, self.where(i)) for i, x in saved}
            pairs = zip(self.plan.borrowed, self.residuals, strict=True)
            residuals = [x if i is None else views.get(i, x) for i, x in pairs]
            cotangents = [
                None if grad is None else self._array(grad.to_dense(), lambda: "a gradient")
                for grad, is_float in zip(grads, self.floats, strict=True)
                if is_float
            ]
            found = self.passes.backward(self.plan, residuals, cotangents)
            tensors = self._hand_over(found, [*residuals, *cotangents])
        if not _graph_is_retained():
            self.residuals = []  # As PyTorch frees its own, so that a kept loss holds no memory.
        by_input = {i: g.to(self.devices[i]) for i, g in zip(self.wanted, tensors, strict=True)}
        return [by_input.get(i) for i in range(len(self.treedef.layout))]

    def _array(self, x: PyTree, where: _tensors.Where) -> PyTree:
        if not _tensors.is_tensor(x):
            return _tensors.as_array(x, where) if isinstance(x, np.ndarray | np.generic) else x  # type: ignore
        x = _tensors.narrow(x, _tensors.jax_dtype(_tensors.numpy_dtype(x), where), where)
        small = x.nbytes < _SMALL_BYTES and x.dtype.itemsize >= 4  # NumPy has no bfloat16.
        if small and self.shares and self.on_host:
            return x.numpy(force=True).copy()
        return (_tensors.array_view if self.shares else _tensors.array_copy)(x.to(self.device))

    def _hand_over(
        self, arrays: Sequence[jax.Array], held: Sequence[ArrayLike | None]
    ) -> list[Tensor]:
        """Hand results to PyTorch. One that shares memory with an array still `held` is copied."""
        others = [x for x in held if isinstance(x, jax.Array)]
        for x in (*arrays, *others):
            x.block_until_ready()  # After this, JAX no longer reads the tensors that it was lent.
        taken = {x.unsafe_buffer_pointer() for x in others if _tensors.on_one_cpu(x)}
        tensors = []
        for x in arrays:
            if self.shares and _tensors.on_one_cpu(x) and x.unsafe_buffer_pointer() not in taken:
                taken.add(x.unsafe_buffer_pointer())
                tensor = _tensors.tensor_view(x)
            else:
                tensor = _tensors.tensor_copy(x)
            tensors.append(tensor if self.device is None else tensor.to(self.device))
        return tensors


def _graph_is_retained() -> bool:
    """Whether this backward pass has `retain_graph=True`. Only a private function tells."""
    engine = getattr(torch._C, "_autograd", None)
    return getattr(engine, "_get_current_graph_task_keep_graph", lambda: True)()


@functools.cache
def _autograd_function() -> Any:
    """The class is made on first use, since its base is PyTorch's."""

    class JaxFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, node: _Node, *leaves: PyTree) -> tuple[Tensor, ...]:
            ctx.node = node
            return node.forward(ctx, *leaves)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            return None, *ctx.node.backward(ctx, *grads)

    return JaxFunction
