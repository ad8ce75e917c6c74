"""The equation for a call of PyTorch in a traced program.

A bare callback would do for running it. The call is a primitive of its own for what JAX's
transforms must do with it:

- A derivative is set up afresh for the arguments that need one, however many ways the same jaxpr is
  differentiated.
- `jax.checkpoint` runs the call again going back. The first run saves the state of PyTorch's random
  generators, and the second starts from it.
- `vmap` loops over the examples.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from functad.core import cast, fill, only, widen
from functad.interop._callback import Job, compiled
from functad.interop._random import Recorded, Replayed, WithoutDraws
from functad.tree import is_inexact

torch_p = core.Primitive("functad_torch")
torch_p.multiple_results = True


def call_later(job: Job, arrays: Sequence[jax.Array], repeated: bool = False) -> list[jax.Array]:
    """The results of the job, as an equation. For `repeated`, see `core.mark_repeated`."""
    return torch_p.bind(*arrays, job=job, repeated=repeated) if job.types() else []


def _run(*arrays: jax.Array, job: Job, repeated: bool) -> list[jax.Array]:
    return compiled(WithoutDraws(job) if repeated else job)(*arrays)


def _abstract_eval(
    *avals: jax.core.AbstractValue, job: Job, repeated: bool
) -> list[jax.core.AbstractValue]:
    # Traced, and not read from `job.types()`, for the marks that types have inside `shard_map`.
    return list(jax.make_jaxpr(compiled(job))(*avals).out_avals)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, job: Job, repeated: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    moving = [type(tangent) is not ad.Zero and is_inexact(tangent) for tangent in tangents]

    def results(chosen: list[jax.Array]) -> list[jax.Array]:
        return job.differentiable(*fill(chosen, primals))

    outs, out_tangents = jax.jvp(results, (only(primals, moving),), (only(tangents, moving),))
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs]
    return outs, fill(only(out_tangents, [is_inexact(x) for x in outs]), zeros)


def _batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], *, job: Job, repeated: bool
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, dims, strict=True))
    mapped = [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    results = _for_each(job, repeated, mapped, only(arrays, [dim is None for dim in dims]))
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnums=(0, 1))  # Or a `vmap` outside `jit` compiles each time.
def _for_each(
    job: Job, repeated: bool, mapped: list[jax.Array], shared: list[jax.Array]
) -> list[jax.Array]:
    # The loop adds up the examples' gradients for a shared argument, in the dtype that it sees.
    widened = jax.tree.map(widen, shared)

    def one_example(example: list[jax.Array]) -> list[jax.Array]:
        restored = jax.tree.map(lambda x, original: cast(x, original.dtype), widened, shared)
        return call_later(job, fill(example, restored), repeated)

    return jax.lax.map(one_example, mapped)


def _under_checkpoint(
    saveable: Callable[..., object],
    unknown: Sequence[bool],
    available: Sequence[bool],
    eqn: core.JaxprEqn,
) -> tuple[core.JaxprEqn | None, core.JaxprEqn | None, list[bool], list[bool], list[core.Var]]:
    """Split the call for `jax.checkpoint`, given which operands the backward pass has `available`.

    Returns its equations in the forward and the backward pass; for each result, whether it is
    unknown going forward, and whether it is available going back; and what must be saved for that.
    """
    no = [False] * len(eqn.outvars)
    yes = [True] * len(eqn.outvars)
    pairs = zip(eqn.invars, available, strict=True)
    needed = [v for v, there in pairs if isinstance(v, core.Var) and not there]
    if any(unknown):
        return None, eqn, yes, yes, needed
    avals = [v.aval for v in eqn.invars]
    if saveable(eqn.primitive, *avals, **eqn.params) is True:
        return eqn, None, no, no, []
    job = eqn.params["job"]
    recorded = Recorded(job)
    state = core.Var(_abstract_eval(*avals, job=recorded, repeated=False)[-1])
    first = eqn.replace(params=eqn.params | {"job": recorded}, outvars=[*eqn.outvars, state])
    again = eqn.replace(params=eqn.params | {"job": Replayed(job)}, invars=[*eqn.invars, state])
    return first, again, no, yes, [*needed, state]


torch_p.def_impl(_run)
torch_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(torch_p, mlir.lower_fun(_run))
ad.primitive_jvps[torch_p] = _jvp
batching.primitive_batchers[torch_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[torch_p] = _under_checkpoint
