"""The derivatives of a stencil, each of which is again a pass over the grid with some cell.

- Forward mode runs the cell's own jvp, over the fields and their tangents.
- That pass is linear in the tangents. Its transpose is the *backward pass*: at each cell, pull the
  cotangent back through the original cell, and add the gradients where the cell read its inputs.
- A backward pass `B(x, ct)` is the gradient in `u` of a sum over cells, `<ct, J(x) u>`. So its own
  jvp and its transpose are backward passes too, of a cell that computes one term of that sum.

Custom rules are traced here, from the caller's own cell, and never taken from a cache.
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
from jax.interpreters import ad
from jax.sharding import use_abstract_mesh

from functad.core import (
    Flags,
    abstract,
    at_origin,
    compat,
    custom_vjp_names,
    equations,
    evaluate,
    is_custom,
    jvp_jaxpr,
    nonzero,
    only,
    or_zeros,
    pull_back,
    push_forward,
    scatter,
    wide,
    widen,
)
from functad.kernels._boundary import Field
from functad.kernels._cell import Cell
from functad.kernels._meshless import NO_MESH
from functad.kernels._pass import Origin, Pass
from functad.kernels._primitive import harmonize, stencil_p, stencil_vjp_p


class _Operand(NamedTuple):
    value: Any
    field: Field | None  # None if all cells share the value.
    mapped: Flags  # For each enclosing `vmap`, whether the value has its axis.


def _operands(spec: Pass, values: Sequence[Any]) -> list[_Operand]:
    """Values that stand for the first operands of `spec`."""
    return [
        _Operand(x, spec.field(i), tuple(marks[i] for marks in spec.mapped))
        for i, x in enumerate(values)
    ]


def _tangents(spec: Pass, values: Sequence[Any]) -> list[_Operand]:
    """Values that stand for the tangents of the first operands of `spec`."""
    return [x._replace(field=x.field and x.field.tangent()) for x in _operands(spec, values)]


def _arranged(
    like: Pass, jaxpr: core.ClosedJaxpr, operands: Sequence[_Operand]
) -> tuple[Pass, list[Any], list[int]]:
    """A forward pass of the cell `jaxpr`, its operands in order, and where each of ours went.

    A cell takes its shared inputs before its windows, and has no constants.
    """
    jaxpr, consts = compat.open_constants(jaxpr)
    every = [*(_Operand(x, None, (False,) * len(like.mapped)) for x in consts), *operands]
    order = sorted(range(len(every)), key=lambda i: every[i].field is not None)
    jaxpr = compat.closed(jaxpr.jaxpr.replace(invars=[jaxpr.jaxpr.invars[i] for i in order]))
    fields = tuple(operand.field for operand in every if operand.field is not None)
    cell = Cell(jaxpr, len(every) - len(fields), like.cell.radius, fields)
    mapped = tuple(zip(*(every[i].mapped for i in order), strict=True))
    places = [order.index(i) for i in range(len(consts), len(every))]
    return Pass(cell, like.backend, mapped=mapped), [every[i].value for i in order], places


def _tangent_pass(
    spec: Pass, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Pass, list[Any], Cell]:
    """The forward pass that gives the results' tangents, its operands, and the cell for values."""
    moving = tuple(x is not None for x in tangents)
    with use_abstract_mesh(NO_MESH):
        jvp = jvp_jaxpr(spec.cell.jaxpr, moving)
    inner = jvp.jaxpr.jaxpr
    info = inner.debug_info.with_unknown_names()
    slopes = inner.replace(outvars=inner.outvars[len(jvp.moved) :], debug_info=info)
    operands = [*_operands(spec, primals), *compress(_tangents(spec, tangents), moving)]
    new, values, places = _arranged(spec, core.ClosedJaxpr(slopes, jvp.jaxpr.consts), operands)
    count = len(primals)
    origin = Origin(spec, tuple(places[:count]), tuple(scatter(places[count:], moving)), jvp.moved)
    cell = dataclasses.replace(spec.cell, jaxpr=jvp.primal_part(spec.cell.jaxpr))
    return dataclasses.replace(new, origin=origin), values, cell


def _backward(
    spec: Pass, inputs: Sequence[Any], cotangents: Sequence[_Operand], wanted: Flags
) -> list:
    """The gradients of a forward pass, or `None`s. Each has the axes of all enclosing `vmap`s."""
    given = tuple(ct.value is not None for ct in cotangents)
    if not any(given) or not any(wanted):
        return [None] * len(inputs)
    cell, pullback = spec.cell, None
    if any(map(is_custom, equations(cell.jaxpr))):
        # Cells with equal values may have different rules, and must not share compiled code.
        fun = functools.partial(evaluate, cell.jaxpr)
        with use_abstract_mesh(NO_MESH):
            trace = jax.make_jaxpr(lambda xs, cts: pull_back(fun, xs, wanted, cts))
            pullback = trace(list(cell.jaxpr.in_avals), only(cell.out_avals, given))
    cotangents = list(compress(cotangents, given))
    mapped = tuple(
        (*marks, *(ct.mapped[level] for ct in cotangents))
        for level, marks in enumerate(spec.mapped)
    )
    back = Pass(cell, spec.backend, given, wanted, mapped, pullback)
    operands = harmonize([*inputs, *(ct.value for ct in cotangents)])
    return scatter(stencil_vjp_p.bind(*operands, spec=back), wanted)


def _summed(spec: Pass, gradients: Sequence[Any]) -> list[Any]:
    """Sum each operand's gradient over the `vmap` axes that the operand does not have."""

    def total(operand: _Operand) -> Array | None:
        axes = [level for level, has in enumerate(operand.mapped) if not has]
        if operand.value is None or not axes:
            return operand.value
        return jnp.sum(widen(operand.value), axes).astype(operand.value.dtype)

    return list(map(total, _operands(spec, gradients)))


def _seeds(spec: Pass, cotangents: Sequence[Any]) -> list[_Operand]:
    """The cotangents of a forward pass's results, which have the axes of all enclosing `vmap`s."""
    mapped = (True,) * len(spec.mapped)
    return [_Operand(x, spec.cotangent_field, mapped) for x in cotangents]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, spec: Pass) -> tuple[list, list]:
    linear, operands, cell = _tangent_pass(spec, primals, nonzero(tangents))
    assert linear.origin is not None
    outs = stencil_p.bind(*primals, spec=dataclasses.replace(spec, cell=cell))
    moved = linear.origin.moved
    slopes = stencil_p.bind(*harmonize(operands), spec=linear) if any(moved) else []
    return outs, or_zeros(scatter(slopes, moved), outs)


def _transpose(cotangents: Sequence[Any], *operands: Any, spec: Pass) -> list[Any]:
    given = nonzero(cotangents)
    linear = tuple(map(ad.is_undefined_primal, operands))
    origin = spec.origin
    if origin is None or any(linear[i] for i in origin.primals):
        seeds = _seeds(spec, given)
        return _summed(spec, _backward(spec, at_origin(operands)[0], seeds, linear))
    # Pull back through the original cell, since its `custom_vjp` rules have no forward mode.
    seeds = _seeds(spec, scatter(given, origin.moved))
    wanted = tuple(i is not None and linear[i] for i in origin.tangents)
    found = _backward(origin.spec, [operands[i] for i in origin.primals], seeds, wanted)
    by_place = dict(zip(origin.tangents, found, strict=True))
    return _summed(spec, [by_place.get(i) for i in range(len(operands))])


def _pairing(
    spec: Pass, operands: Sequence[Any], directions: Sequence[_Operand]
) -> tuple[Pass, list[Any], list[int]]:
    """For a backward pass, the forward pass whose cells add up to `<gradients, directions>`.

    `directions` has an entry for each input of the cell, whose value is `None` to leave it out.
    """
    cell, given = spec.cell, spec.given
    assert given is not None
    moving = [u.value is not None for u in directions]
    fun = functools.partial(evaluate, cell.jaxpr)

    def term(inputs: list[Array], windows: list[Array], us: list[Array]) -> Array:
        cts = scatter([window[cell.radius] for window in windows], given)
        if custom_vjp_names(cell.jaxpr):
            pairs = zip(compress(pull_back(fun, inputs, moving, cts), moving), us, strict=True)
        else:  # The same number, but it reads only the entries of `u` that the cell reads of `x`.
            pairs = zip(cts, push_forward(fun, inputs, scatter(us, moving))[1], strict=True)
        products = [(widen(a) * widen(b)).real for a, b in pairs if a is not None and b is not None]
        return sum((x.sum().astype(dtype) for x in products), jnp.zeros((), dtype))

    ins = list(cell.jaxpr.in_avals)
    outs = [abstract(x, cell.window + x.shape) for x in compress(cell.out_avals, given)]
    dtype = max((wide(jnp.finfo(x.dtype).dtype) for x in outs), key=lambda d: d.itemsize)
    with use_abstract_mesh(NO_MESH):
        jaxpr = jax.make_jaxpr(term)(ins, outs, list(compress(ins, moving)))
    return _arranged(spec, jaxpr, [*_operands(spec, operands), *compress(directions, moving)])


def _gradient_of_sum(
    spec: Pass, operands: Sequence[Any], places: Sequence[int | None]
) -> list[Any]:
    """The gradient of the sum of all cells' one result, for the operands at these places."""
    sizes = spec.sizes(operands)
    ones = jnp.ones([sizes[axis] for axis in spec.grid_axes], spec.cell.out_avals[0].dtype)
    seed = _Operand(ones, spec.cotangent_field, (False,) * len(spec.mapped))
    found = _backward(spec, operands, [seed], tuple(i in places for i in range(len(operands))))
    return [None if i is None else found[i] for i in places]


def _vjp_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, spec: Pass) -> tuple[list, list]:
    outs = stencil_vjp_p.bind(*primals, spec=spec)
    # The pairing is linear in the directions, so its gradient in them is the same at any value.
    blanks = [
        jnp.zeros_like(x) if want else None for x, want in zip(primals, spec.wanted, strict=False)
    ]
    paired, operands, places = _pairing(spec, primals, _tangents(spec, blanks))
    by_place = dict(zip(places, nonzero(tangents), strict=False))
    moved, operands, _ = _tangent_pass(paired, operands, [*map(by_place.get, range(len(operands)))])
    assert moved.origin is not None
    if not any(moved.origin.moved):
        return outs, or_zeros([None] * len(outs), outs)
    directions = [moved.origin.primals[i] for i in places[len(primals) :]]
    return outs, _gradient_of_sum(moved, operands, directions)


def _vjp_transpose(cotangents: Sequence[Any], *operands: Any, spec: Pass) -> list[Any]:
    point, linear = at_origin(operands)
    directions = [
        x._replace(mapped=(True,) * len(spec.mapped))
        for x in _tangents(spec, scatter(nonzero(cotangents), spec.wanted))
    ]
    paired, values, places = _pairing(spec, point, directions)
    return _summed(spec, _gradient_of_sum(paired, values, only(places[: len(point)], linear)))


ad.primitive_jvps[stencil_p] = _jvp
ad.primitive_transposes[stencil_p] = _transpose
ad.primitive_jvps[stencil_vjp_p] = _vjp_jvp
ad.primitive_transposes[stencil_vjp_p] = _vjp_transpose
