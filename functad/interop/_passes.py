"""The forward and the backward pass of a PyTorch function, joined as a `jax.custom_vjp`.

A compiled program cannot hold PyTorch's graph, so a gradient is found in one of three ways:

- For a scalar loss, the forward pass computes the gradient too, and the backward pass scales it.
- Outside `jit`, the graph is kept under a number, its *ticket*. The ticket is a residual, so the
  graph lives as long as the pullback does.
- Otherwise the backward pass runs the function again, with the random numbers of the first run, and
  checks that the result is the same.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from functad.interop import _autograd, _random
from functad.interop._autograd import Runner, Tape
from functad.interop._callback import Job, call_now, is_immediate, sharded_as
from functad.interop._primitive import call_later
from functad.interop._results import Promise
from functad.interop._tensors import Device, Tensor, torch
from functad.tree import Treedef, is_inexact

TAPES: dict[int, Tape] = {}
"""The graphs that are kept, by ticket. No graph has ticket 0."""

_tickets = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Signature:
    """A function, with the structure and the types of its arguments."""

    runner: Runner
    treedef: Treedef
    types: tuple[jax.ShapeDtypeStruct, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    arguments: list[jax.Array]
    extra: list[jax.Array]
    """What `Forward` returns after the outputs."""
    wanted: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    avals: tuple[jax.core.ShapedArray, ...] = dataclasses.field(metadata={"static": True})


class Invocation:
    """One call of the function, on a flat list of arrays.

    It must not be put in a jaxpr. JAX keeps one structure of residuals for each `custom_vjp`
    equation, and ours depends on which arguments need a gradient.
    """

    promise: Promise
    """Set by the forward pass. Outside `jit` it is whatever the function returned."""

    def __init__(self, signature: Signature, predict: Callable[[], Promise], binding: bool) -> None:
        """If the prediction is not `binding`, it is made only where the call cannot run at once."""
        self.signature = signature
        self.predict = predict
        self.binding = binding

    def primal(self, *arrays: jax.Array) -> list[jax.Array]:
        return self._run(arrays, ())[0]

    def differentiable(self, *arrays: jax.Array) -> list[jax.Array]:
        call = jax.custom_vjp(self.primal)
        call.defvjp(self._fwd, self._bwd, symbolic_zeros=True)
        return call(*arrays)

    def _fwd(self, *primals: CustomVJPPrimal) -> tuple[list[jax.Array], _Residuals]:
        arrays = [jnp.asarray(x.value) for x in primals]
        wanted = tuple(i for i, x in enumerate(primals) if x.perturbed and is_inexact(arrays[i]))
        outs, extra = self._run(arrays, wanted)
        avals = tuple(jax.typeof(arrays[i]) for i in wanted)
        return outs, _Residuals([] if self.promise.is_loss else arrays, extra, wanted, avals)

    def _bwd(
        self, saved: _Residuals, cotangents: Sequence[jax.Array]
    ) -> tuple[jax.Array | None, ...]:
        found: list[jax.Array | None] = [None] * len(self.signature.types)
        # An output with no cotangent is left out, since zero times an infinite slope is NaN.
        given = tuple(i for i in self.promise.floats if not isinstance(cotangents[i], SymbolicZero))
        if not (given and saved.wanted):
            return tuple(found)
        seeds = [jnp.asarray(cotangents[i]) for i in given]
        if self.promise.is_loss:
            gradients = [(seeds[0] * g).astype(g.dtype) for g in saved.extra]
        else:
            job = Backward(self.signature, self.promise, saved.wanted, given)
            inputs = [*saved.arguments, *seeds, *saved.extra]
            gradients = (
                call_now(job.run, inputs) if is_immediate(inputs) else call_later(job, inputs)
            )
        for i, gradient, aval in zip(saved.wanted, gradients, saved.avals, strict=True):
            found[i] = sharded_as(gradient, aval)
        return tuple(found)

    def _run(
        self, arrays: Sequence[jax.Array], wanted: tuple[int, ...]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The outputs, and what the backward pass needs besides the arguments."""
        if is_immediate(arrays):
            found = self._run_now(arrays, wanted)
        else:
            self.promise = self.predict()
            found = call_later(Forward(self.signature, self.promise, wanted), arrays)
        count = len(self.promise.types)
        return found[:count], found[count:]

    def _run_now(self, arrays: Sequence[jax.Array], wanted: tuple[int, ...]) -> list[jax.Array]:
        ticket = next(_tickets) % (2**31 - 1) + 1
        kept: list[Tape] = []

        def run(device: Device, views: list[Tensor]) -> list[Tensor]:
            promise = self.predict() if self.binding else None
            done = _forward(self.signature, promise, wanted, device, views, ticket)
            self.promise = done.promise
            if wanted and not done.promise.is_loss:
                kept.append(done.tape)
            return [*done.tape.outs, *done.extra]

        found = call_now(run, arrays)
        if kept:
            TAPES[ticket] = kept[0]
            weakref.finalize(found[-1], TAPES.pop, ticket, None)
        return found


@dataclasses.dataclass(frozen=True)
class Forward(Job):
    """Gives the outputs. If any gradient is `wanted`, what the backward pass needs comes after.

    For a loss that is the gradients. Otherwise it is the random state, a checksum and a ticket.
    """

    signature: Signature
    promise: Promise
    wanted: tuple[int, ...]

    def types(self) -> list[jax.ShapeDtypeStruct]:
        if self.promise.is_loss or not self.wanted:
            return [*self.promise.types, *(self.signature.types[i] for i in self.wanted)]
        checksum = jax.ShapeDtypeStruct((2 * len(self.promise.floats),), np.float32)
        ticket = jax.ShapeDtypeStruct((), np.int32)
        return [*self.promise.types, _random.state_type(), checksum, ticket]

    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        done = _forward(self.signature, self.promise, self.wanted, device, views, ticket=0)
        return [*done.tape.outs, *done.extra]

    def differentiable(self, *arrays: jax.Array) -> list[jax.Array]:
        if self.wanted:
            return super().differentiable(*arrays)
        return Invocation(self.signature, lambda: self.promise, True).differentiable(*arrays)


class _Done(NamedTuple):
    promise: Promise
    tape: Tape
    extra: list[Tensor]


def _forward(
    signature: Signature,
    promise: Promise | None,
    wanted: tuple[int, ...],
    device: Device,
    views: list[Tensor],
    ticket: int,
) -> _Done:
    run = functools.partial(signature.runner.run, signature.treedef, views, wanted)
    may_run_again = wanted and not (promise and promise.is_loss)
    tape, state = _random.recording(run, device) if may_run_again else (run(), None)
    promise = promise or Promise.of(tape)
    promise.enforce(tape)
    if wanted and promise.is_loss:
        extra = tape.pull({i: torch.ones_like(tape.outs[i]) for i in promise.floats})
    elif state is not None:
        extra = [state, _autograd.checksum(tape.outs), torch.tensor(ticket, dtype=torch.int32)]
    else:
        extra = []
    return _Done(promise, tape, extra)


@dataclasses.dataclass(frozen=True)
class Backward(Job):
    """Takes the arguments, the cotangents of the `given` outputs, and `Forward`'s last three."""

    signature: Signature
    promise: Promise
    wanted: tuple[int, ...]
    given: tuple[int, ...]

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [self.signature.types[i] for i in self.wanted]

    def run(self, device: Device, views: list[Tensor]) -> list[Tensor]:
        *rest, state, checksum, ticket = views
        count = len(self.signature.types)
        tape = TAPES.get(int(ticket))
        if tape is None:
            runner = self.signature.runner
            with _random.rewound(state, device):
                tape = runner.run(self.signature.treedef, rest[:count], self.wanted)
            self.promise.enforce(tape)
            _autograd.check_same(runner.name, tape.outs, checksum)
        return tape.pull(dict(zip(self.given, rest[count:], strict=True)))
