"""The derivatives of a transfer, each of which is a transfer again.

Forward mode runs the jvp of one particle's function. The transpose runs that function's transpose,
and every value keeps its role: a cotangent is read as its result was written, and a gradient is
written as its input was read. Nothing but the inputs is kept for the backward pass.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad
from jax.sharding import use_abstract_mesh

from functad.core import (
    Flags,
    abstract,
    compat,
    equations,
    evaluate,
    fill,
    jvp_jaxpr,
    nonzero,
    only,
    or_zeros,
    pull_back,
    scatter,
    widen,
    without_dead_code,
)
from functad.kernels._meshless import NO_MESH
from functad.kernels._primitive import harmonize
from functad.kernels.particles._primitive import pruned, transfer_p
from functad.kernels.particles._transfer import Role, Transfer, with_constants


class _Operand(NamedTuple):
    value: Any
    role: Role
    mapped: Flags  # For each enclosing `vmap`, whether the value has its axis.


def _operands(spec: Transfer, values: Sequence[Any]) -> list[_Operand]:
    """The corners, and then the inputs."""
    pairs = enumerate(zip(values, (Role.PARTICLE, *spec.inputs), strict=True))
    return [_Operand(x, role, tuple(marks[i] for marks in spec.mapped)) for i, (x, role) in pairs]


def _run(
    like: Transfer, jaxpr: core.ClosedJaxpr, operands: Sequence[_Operand], outputs: Sequence[Role]
) -> list[Array]:
    """Bind a transfer of this jaxpr, on the grid of `like`."""
    if not outputs:
        return []
    jaxpr, consts = with_constants(*compat.open_constants(jaxpr))
    corners, *inputs = operands
    inputs[:0] = [_Operand(x, Role.SHARED, (False,) * len(like.mapped)) for x in consts]
    spec = dataclasses.replace(
        like,
        jaxpr=jaxpr,
        inputs=tuple(x.role for x in inputs),
        outputs=tuple(outputs),
        mapped=tuple(zip(corners.mapped, *(x.mapped for x in inputs), strict=True)),
    )
    spec, needed = pruned(spec, [True] * len(outputs))
    values = [x.value for x in compress([corners, *inputs], needed)]
    return transfer_p.bind(*harmonize(values), spec=spec)


def _derived(spec: Transfer) -> Transfer:
    return dataclasses.replace(spec, primal=spec.primal or spec.jaxpr)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, spec: Transfer) -> tuple[list, list]:
    tangents = nonzero(tangents)
    moving = [x is not None for x in tangents]
    with use_abstract_mesh(NO_MESH):
        jvp = jvp_jaxpr(spec.jaxpr, moving[1:])
    operands = _operands(spec, primals)
    outs = _run(spec, jvp.primal_part(spec.jaxpr), operands, spec.outputs)
    slopes = _run(
        _derived(spec),
        without_dead_code(jvp.jaxpr, [False] * len(outs) + [True] * sum(jvp.moved)),
        [*operands, *compress(_operands(spec, tangents), moving)],
        list(compress(spec.outputs, jvp.moved)),
    )
    return outs, or_zeros(scatter(slopes, jvp.moved), outs)


def _transposed(jaxpr: core.ClosedJaxpr, linear: Flags, given: Flags) -> core.ClosedJaxpr:
    """From the inputs that are not `linear` and the `given` cotangents, the others' gradients."""
    fun = functools.partial(evaluate, jaxpr)
    types = [abstract(aval) for aval in jaxpr.in_avals]

    def gradients(known: list[Any], cotangents: list[Any]) -> list[Any]:
        if any(eqn.primitive is primitives.custom_lin_p for eqn in equations(jaxpr)):
            # The tangent of a `custom_vjp` function can be transposed, but not differentiated.
            def results(chosen: list[Any]) -> list[Any]:
                return only(fun(fill(chosen, known)), given)

            return jax.linear_transpose(results, only(types, linear))(cotangents)[0]
        zeros = scatter([jnp.zeros_like(x) for x in compress(types, linear)], linear)
        return pull_back(fun, fill(known, zeros), linear, cotangents)

    results = [abstract(aval) for aval in jaxpr.out_avals]
    with use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(gradients)(only(types, [not x for x in linear]), only(results, given))


def _transpose(cotangents: Sequence[Any], *values: Any, spec: Transfer) -> list[Any]:
    cotangents = nonzero(cotangents)
    given = tuple(x is not None for x in cotangents)
    linear = tuple(map(ad.is_undefined_primal, values))
    if not any(given):
        return [None] * len(values)
    operands = _operands(spec, values)
    wanted = list(compress(operands, linear))
    pairs = compress(zip(cotangents, spec.outputs, strict=True), given)
    seeds = [_Operand(x, role, (True,) * len(spec.mapped)) for x, role in pairs]
    found = _run(
        _derived(spec),
        _transposed(spec.jaxpr, linear[1:], given),
        [*compress(operands, [not x for x in linear]), *seeds],
        [x.role for x in wanted],
    )
    return scatter(list(map(_like_operand, found, wanted)), linear)


def _like_operand(gradient: Array, operand: _Operand) -> Array:
    """The gradient, summed over the `vmap` axes that its operand lacks, and sharded as that is."""
    if axes := [level for level, has in enumerate(operand.mapped) if not has]:
        gradient = jnp.sum(widen(gradient), axes).astype(gradient.dtype)
    sharding = operand.value.aval.sharding
    return jax.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient


ad.primitive_jvps[transfer_p] = _jvp
ad.primitive_transposes[transfer_p] = _transpose
