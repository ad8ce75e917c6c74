"""What one tile computes: the function's values, or a derivative of any order.

A *sweep* is a sum over tiles. Each input is either shared by all tiles, or a volume of which a tile
reads its patch. Each result is either summed over the tiles, or a volume into which each tile adds
its patch. Reading and adding are each other's transposes, and so are sharing and summing. So the
derivative of a sweep, in either mode, is the sweep of one tile's derivative.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from functad.core import Flags, abstract, fill, only, scatter, wide

OnTile = Callable[[list[Array]], list[Array]]


class Kind(enum.Enum):
    SHARED = enum.auto()  # As a result, it may have further leading axes, which the host sums too.
    VOLUME = enum.auto()
    CELLS = enum.auto()  # A volume that is a result, and zero outside the tile: no need to add.


class Port(NamedTuple):
    """An input or a result of a sweep, with its type for the whole volume."""

    kind: Kind
    type: jax.ShapeDtypeStruct

    @staticmethod
    def of(kind: Kind, x: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> "Port":
        aval = abstract(x, shape)
        return Port(kind, jax.ShapeDtypeStruct(aval.shape, dtype or aval.dtype))


@dataclasses.dataclass(frozen=True)
class Values:
    """The function itself."""

    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    order = 0

    def on_tile(self, fun: OnTile, bounds: Array) -> OnTile:
        """`fun` gives values for a whole patch, in which the tile lies within `bounds`."""

        def own_cells(x: Array) -> Array:
            inside = True
            for axis, (low, high) in enumerate(bounds):
                shape = [n if d == axis else 1 for d, n in enumerate(x.shape)]
                index = lax.broadcasted_iota("int32", shape, axis)
                inside &= (low <= index) & (index < high)
            # A select, not a product: the halo may hold anything.
            return jnp.where(inside, x, jnp.zeros((), x.dtype))

        def result(x: Array, port: Port) -> Array:
            # The host adds up the planes' sums in float64, and integers, which could overflow here.
            if port.kind is Kind.CELLS or jnp.issubdtype(x.dtype, jnp.integer):
                return own_cells(x)
            return jnp.sum(
                own_cells(x), tuple(range(1, x.ndim)), int if x.dtype == bool else wide(x.dtype)
            )

        return lambda inputs: list(map(result, fun(inputs), self.results))


@dataclasses.dataclass(frozen=True)
class Jvp:
    """`(*inputs, *tangents of the moving) -> tangents of the chosen results`."""

    of: "Sweep"
    moving: Flags
    chosen: Flags

    @property
    def order(self) -> int:
        return self.of.order + 1

    @property
    def inputs(self) -> tuple[Port, ...]:
        return (*self.of.inputs, *compress(self.of.inputs, self.moving))

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple(compress(self.of.results, self.chosen))

    def on_tile(self, fun: OnTile, bounds: Array) -> OnTile:
        inner = self.of.on_tile(fun, bounds)

        def tangents(inputs: list[Array]) -> list[Array]:
            primals, given = inputs[: len(self.moving)], inputs[len(self.moving) :]

            def chosen(moving: list[Array]) -> list[Array]:
                return list(
                    compress(inner(fill(scatter(moving, self.moving), primals)), self.chosen)
                )

            return jax.jvp(chosen, [list(compress(primals, self.moving))], [given])[1]

        return tangents


@dataclasses.dataclass(frozen=True)
class Vjp:
    """`(*inputs, *cotangents of the given results) -> gradients of the wanted inputs`."""

    of: "Sweep"
    wanted: Flags
    given: Flags
    with_values: bool = False  # The results of `of` follow the gradients.

    @property
    def order(self) -> int:
        return self.of.order + 1

    @property
    def inputs(self) -> tuple[Port, ...]:
        seeds = compress(self.of.results, self.given)
        return (
            *self.of.inputs,
            *(p._replace(kind=Kind.VOLUME) if p.kind is Kind.CELLS else p for p in seeds),
        )

    @property
    def results(self) -> tuple[Port, ...]:
        gradients = [
            Port.of(kind, x, dtype=wide(x.dtype) if kind is Kind.SHARED else None)
            for kind, x in compress(self.of.inputs, self.wanted)
        ]
        return (*gradients, *(self.of.results if self.with_values else ()))

    def on_tile(self, fun: OnTile, bounds: Array) -> OnTile:
        inner = self.of.on_tile(fun, bounds)

        def gradients(inputs: list[Array]) -> list[Array]:
            primals, seeds = inputs[: len(self.wanted)], inputs[len(self.wanted) :]

            def chosen(wanted: list[Array]) -> tuple[list[Array], list[Array]]:
                results = inner(fill(wanted, primals))
                return list(compress(results, self.given)), results

            outs, pullback, values = jax.vjp(chosen, only(primals, self.wanted), has_aux=True)
            (found,) = pullback(
                [jnp.broadcast_to(ct, y.shape) for ct, y in zip(seeds, outs, strict=True)]
            )
            typed = [
                g.astype(port.type.dtype)
                for g, port in zip(compress(found, self.wanted), self.results, strict=False)
            ]
            return typed + values * self.with_values

        return gradients


def values_of(jaxpr: core.ClosedJaxpr, num_shared: int, reduce: bool) -> Values:
    """The sweep of a function whose first inputs are shared, and whose others are volumes."""
    kinds = [Kind.SHARED] * num_shared + [Kind.VOLUME] * (len(jaxpr.in_avals) - num_shared)

    def result(aval: Any) -> Port:
        return (
            Port.of(Kind.SHARED, aval, (), wide(aval.dtype))
            if reduce
            else Port.of(Kind.CELLS, aval)
        )

    return Values(tuple(map(Port.of, kinds, jaxpr.in_avals)), tuple(map(result, jaxpr.out_avals)))


Sweep = Values | Jvp | Vjp
