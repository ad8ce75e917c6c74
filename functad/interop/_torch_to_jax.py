"""`torch_to_jax`: a PyTorch function as a `jax.custom_vjp`.

A compiled program cannot hold PyTorch's graph, so a gradient is found in one of three ways:

- For a scalar loss, the forward pass computes the gradient too, and the backward pass scales it.
- Outside `jit`, the graph lives as long as its ticket, a residual, and is used while it does.
- Otherwise the backward pass runs the function again, with the random numbers of the first run,
  and checks that the result is the same.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from functad.core import abstract, call_naming
from functad.interop import _autograd, _tensors
from functad.interop._autograd import Runner, Tape
from functad.interop._callback import call_later, call_now, is_immediate, sharded_as, vary_with
from functad.interop._tensors import torch
from functad.tree import Treedef, describe, flatten, is_inexact, show

_TAPES: dict[int, Tape] = {}
_TICKETS = itertools.count(1)


def torch_to_jax(fn: Callable[..., Any], *, out_shape: Any = None) -> Callable[..., Any]:
    """Make a differentiable JAX function of a PyTorch one. Both take and return structs.

    It works under `jit` and `vmap`. `fn` gets tensors of its own, which it may overwrite, and may
    use shapes that depend on values as long as those of its results do not. Pass the parameters
    that need gradients as arguments: closing over one warns.

    Args:
        fn: A function of structs of tensors.
        out_shape: Its result as a struct of `jax.ShapeDtypeStruct`s, or a function that makes that
            from arguments of those. Without it, tracing calls `fn` once on dummy values.

    >>> positive_part = fd.torch_to_jax(lambda x: x[x > 0].sum())
    >>> fd.jit(fd.grad(positive_part))(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 1.0]
    """
    _tensors.require_torch()
    runner, name = Runner(fn), call_naming(getattr(fn, "forward", fn))

    @functools.lru_cache(maxsize=256)
    def predict(treedef: Treedef, types: tuple[Any, ...], x64: bool) -> _Result:
        if out_shape is None:
            return _try_dummies(runner, treedef, types)
        args, kwargs = treedef.unflatten(types)
        return _declared(out_shape(*args, **kwargs) if callable(out_shape) else out_shape)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = flatten((args, kwargs), name=name)
        treedef.check_static(name)
        for i, x in enumerate(leaves):
            where = lambda i=i: name(treedef.paths[i])
            leaves[i] = _tensors.as_array(x, where)
            _tensors.check_dtype(leaves[i], where)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        expected = functools.partial(predict, treedef, types, jax.enable_x64.value)
        call = _Call(_Signature(runner, treedef, types), expected, out_shape is not None)
        if is_immediate(leaves):
            outs = call.primal(*leaves)
        else:
            flat = jax.custom_vjp(call.primal)
            flat.defvjp(call.forward, call.backward, symbolic_zeros=True)
            outs = flat(*vary_with(leaves, leaves))
        return call.result.treedef.unflatten(outs)

    return wrapped


@dataclasses.dataclass(frozen=True)
class _Signature:
    runner: Runner
    treedef: Treedef
    types: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Result:
    """The structure, shapes and dtypes that JAX is promised."""

    treedef: Treedef
    types: tuple[Any, ...]
    declared: bool = False

    @staticmethod
    def of(tape: Tape) -> "_Result":
        dtypes = [_tensors.numpy_dtype(x) for x in tape.outs]
        return _Result.typed(tape.out, [x.shape for x in tape.outs], dtypes, "result")

    @staticmethod
    def typed(treedef: Treedef, shapes: list, dtypes: list, name: str) -> "_Result":
        types = [
            jax.ShapeDtypeStruct(
                tuple(shape), _tensors.jax_dtype(dtype, lambda i=i: show(name, treedef.paths[i]))
            )
            for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]
        return _Result(treedef, tuple(types), name == "out_shape")

    @property
    def floats(self) -> list[int]:
        return [i for i, x in enumerate(self.types) if is_inexact(x)]

    @property
    def is_loss(self) -> bool:
        floats = [self.types[i] for i in self.floats]
        return len(floats) == 1 and not floats[0].shape and floats[0].dtype.kind != "c"

    def conform(self, tape: Tape) -> None:
        """Put the tape's outputs in the promised order and dtypes, or say how they differ."""
        source = "out_shape says" if self.declared else "dummy arguments gave"
        if tape.out != self.treedef:
            result = tape.out.unflatten(tape.outs)
            found = self.treedef.flatten_up_to(result, "result", lambda _: False)
            if not self.declared or len(found) != len(tape.outs):
                raise ValueError(
                    f"The result has other leaves or Python values than {source}. Return "
                    "whatever depends on the arguments as tensors, always in one structure."
                )
            tape.outs = found
        for i, (x, wanted) in enumerate(zip(tape.outs, self.types, strict=True)):
            where = lambda i=i: show("result", self.treedef.paths[i])
            fits = _tensors.is_tensor(x) and x.shape == wanted.shape
            if fits and (dtype := _tensors.numpy_dtype(x)) != wanted.dtype:
                fits = dtype.kind == wanted.dtype.kind in "iu"
            if not fits:
                raise ValueError(
                    f"{where()} is {describe(x)}, but {source} {describe(wanted)}. Give the right "
                    "out_shape; under jit, pad or reduce a result whose shape depends on values."
                )
            tape.outs[i] = _tensors.narrow(x, wanted.dtype, where)


def _declared(out_shape: Any) -> _Result:
    leaves, treedef = flatten(out_shape, name="out_shape")
    if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
        raise TypeError(
            f"out_shape is {describe(out_shape)}. Give the result's struct, with a "
            "jax.ShapeDtypeStruct(shape, dtype) for each tensor."
        )
    shapes, dtypes = [x.shape for x in leaves], [np.dtype(x.dtype) for x in leaves]
    return _Result.typed(treedef, shapes, dtypes, "out_shape")


def _try_dummies(runner: Runner, treedef: Treedef, types: Sequence[Any]) -> _Result:
    """Floats inside (0, 1) suit logarithms and probabilities, and 0 is always an index."""
    default = jax.default_device.value or jax.default_backend()
    device = torch.device("cpu" if getattr(default, "platform", default) == "cpu" else "cuda")
    generator, dummies = torch.Generator().manual_seed(0), []
    for x in types:
        if is_inexact(x):
            dummy = torch.empty(x.shape).uniform_(0.25, 0.75, generator=generator)
        else:
            dummy = torch.full(x.shape, x.dtype == bool)
        dummies.append(dummy.to(device, _tensors.torch_dtype(x.dtype)))
    try:
        with _autograd.forked(device):
            tape = runner.run(treedef, dummies, ())
    except Exception as error:
        error.add_note(
            f"torch_to_jax called {runner.name} on dummy values on {device}, to learn the shapes "
            "of its results. If it cannot run on those, pass out_shape."
        )
        raise
    # The compiler drops a call whose result is empty, so a wrong guess would never be noticed.
    for path, x in zip(tape.out.paths, tape.outs, strict=True):
        if not x.numel() and all(dummy.numel() for dummy in dummies):
            raise ValueError(
                f"{show('result', path)} is empty for dummy arguments, so its shape may depend "
                "on values. Under jit, pad or reduce it; if it is always empty, pass out_shape."
            )
    return _Result.of(tape)


class _Call:
    """The rules of one call. JAX may run them long after it."""

    result: _Result
    avals: list[Any]

    def __init__(
        self, signature: _Signature, expected: Callable[[], _Result], declared: bool
    ) -> None:
        self.signature, self.expected, self.declared = signature, expected, declared

    def primal(self, *arrays: Any) -> list[Any]:
        return self._run(arrays, ())[0]

    def forward(self, *primals: Any) -> tuple[list[Any], Any]:
        arrays = [jnp.asarray(x.value) for x in primals]
        wanted = tuple(i for i, x in enumerate(primals) if x.perturbed and is_inexact(arrays[i]))
        self.avals = [jax.typeof(x) for x in arrays]
        outs, extra = self._run(arrays, wanted)
        # JAX keeps only the last structure of the residuals when it differentiates a jaxpr in
        # several ways. So their number is fixed, and what is wanted is in empty arrays' shapes.
        marks = [np.zeros((0, int(i in wanted)), bool) for i in range(len(arrays))]
        slots = len(arrays) if self.result.is_loss else 3
        extra += [np.zeros(0, bool) for _ in range(slots - len(extra))]
        return outs, (marks, [] if self.result.is_loss else arrays, extra)

    def backward(self, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (marks, arrays, extra), result = residuals, self.result
        wanted = tuple(i for i, mark in enumerate(marks) if mark.shape[-1])
        kept = tuple(i for i in result.floats if not isinstance(cotangents[i], SymbolicZero))
        seeds, grads = [jnp.asarray(cotangents[i]) for i in kept], []
        if kept and wanted and result.is_loss:
            grads = [(seeds[0] * g).astype(g.dtype) for g in extra[: len(wanted)]]
        elif kept and wanted:
            step = _Backward(self.signature, result, wanted, kept)
            inputs = [*arrays, *seeds, *extra]
            if is_immediate(inputs):
                grads = call_now(step, inputs)
            else:
                grads = call_later(step, [arrays[i] for i in wanted], inputs)
        found = {i: sharded_as(g, self.avals[i]) for i, g in zip(wanted, grads, strict=False)}
        return tuple(found.get(i) for i in range(len(self.signature.types)))

    def _run(self, arrays: Sequence[Any], wanted: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
        """The outputs, and what the backward pass needs besides the arguments."""
        if is_immediate(arrays):
            found = self._run_now(arrays, wanted)
        else:
            self.result = self.expected()
            step = _Forward(self.signature, self.result, wanted)
            found = call_later(step, step.types(), arrays)
        count = len(self.result.types)
        return found[:count], found[count:]

    def _run_now(self, arrays: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        ticket, kept = next(_TICKETS) % (2**31 - 1) + 1, []

        def step(device: Any, views: list[Any]) -> list[Any]:
            forward = _Forward(self.signature, self.expected() if self.declared else None, wanted)
            self.result, tape, extra = forward.run(device, views, ticket)
            kept.extend([tape] if wanted and not self.result.is_loss else [])
            return [*tape.outs, *extra]

        found = call_now(step, arrays)
        if kept:
            _TAPES[ticket] = kept[0]
            weakref.finalize(found[-1], _TAPES.pop, ticket, None)
        return found


@dataclasses.dataclass(frozen=True)
class _Forward:
    """Gives the outputs, and then a loss's gradients or `(random state, checksum, ticket)`."""

    signature: _Signature
    result: _Result | None
    wanted: tuple[int, ...]

    def types(self) -> list[Any]:
        assert self.result is not None
        if self.result.is_loss or not self.wanted:
            return [*self.result.types, *(self.signature.types[i] for i in self.wanted)]
        state = jax.ShapeDtypeStruct((_autograd.rng_size(),), np.uint8)
        checksum = jax.ShapeDtypeStruct((2 * len(self.result.floats),), np.float32)
        return [*self.result.types, state, checksum, abstract(np.int32(0))]

    def __call__(self, device: Any, views: list[Any]) -> list[Any]:
        _, tape, extra = self.run(device, views, 0)
        return [*tape.outs, *extra]

    def run(self, device: Any, views: list[Any], ticket: int) -> tuple[_Result, Tape, list[Any]]:
        may_replay = self.wanted and not (self.result and self.result.is_loss)
        before: Any = _autograd.rng_state(device) if may_replay else None
        tape = self.signature.runner.run(self.signature.treedef, views, self.wanted)
        result = self.result or _Result.of(tape)
        result.conform(tape)
        if not self.wanted:
            return result, tape, []
        if result.is_loss:
            return (
                result,
                tape,
                tape.pull({i: torch.ones_like(tape.outs[i]) for i in result.floats}),
            )
        if torch.equal(before, _autograd.rng_state(device)):
            before.zero_()
        extra = [before, _autograd.checksum(tape.outs), torch.tensor(ticket, dtype=torch.int32)]
        return result, tape, extra


@dataclasses.dataclass(frozen=True)
class _Backward:
    """Takes the arguments, the cotangents of the `kept` outputs and `_Forward`'s last three."""

    signature: _Signature
    result: _Result
    wanted: tuple[int, ...]
    kept: tuple[int, ...]

    def __call__(self, device: Any, views: list[Any]) -> list[Any]:
        *rest, state, checksum, ticket = views
        runner, count = self.signature.runner, len(self.signature.types)
        tape = _TAPES.get(int(ticket))
        if tape is None:
            with _autograd.rewound(state.cpu(), device):
                tape = runner.run(self.signature.treedef, rest[:count], self.wanted)
            self.result.conform(tape)
            _autograd.check_replay(runner.name, tape.outs, checksum)
        return tape.pull(dict(zip(self.kept, rest[count:], strict=True)))
