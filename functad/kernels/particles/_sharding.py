"""Run a transfer on many devices: each takes its own particles, and has the whole grid.

What the particles add to a grid or to a sum is then added up across the devices. As for a stencil,
`Explicit` meshes use `shard_map`, and `Auto` meshes `custom_partitioning`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from functad.core import widen
from functad.kernels._meshless import NO_MESH
from functad.kernels._sharding import mesh_axes, mesh_of, without_source_lines
from functad.kernels.particles._transfer import PARTICLES, Axes, Role, Transfer

Run = Callable[..., Sequence[Array]]
"""From a transfer's operands to its results, on one device."""


@dataclasses.dataclass(frozen=True)
class _Split:
    """The mesh axes over which the particles and each batch axis are split."""

    spec: Transfer
    names: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, spec: Transfer, operands: Sequence[Any], mesh: Any) -> "_Split":
        """Follow the operands, the first one winning. An axis with uneven blocks stays whole."""
        names: dict[str, tuple[str, ...]] = {}
        for i, x in enumerate(operands):
            for axis, entry, size in zip(spec.operand_axes(i), mesh_axes(x), x.shape, strict=False):
                over = entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
                free = axis not in names and not set(over) & {*sum(names.values(), ())}
                if over and free and size % math.prod(mesh.shape[name] for name in over) == 0:
                    names[axis] = over
        return cls(spec, names)

    def partition(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*map(self.names.get, axes))

    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        count = 1 + len(self.spec.inputs)
        return tuple(self.partition(self.spec.operand_axes(i)) for i in range(count))

    def result_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.partition, self.spec.result_axes()))

    def run_block(self, run: Run, *operands: Array) -> tuple[Array, ...]:
        """What one device runs."""
        over = self.names.get(PARTICLES)
        return tuple(
            lax.psum(widen(x), over).astype(x.dtype) if over and role is not Role.PARTICLE else x
            for x, role in zip(run(*operands), self.spec.outputs, strict=True)
        )


def _placed(mesh: Any, specs: Sequence[PartitionSpec]) -> tuple[NamedSharding, ...]:
    return tuple(NamedSharding(mesh, each) for each in specs)


def result_shardings(spec: Transfer, avals: Sequence[Any]) -> tuple[NamedSharding, ...]:
    mesh = mesh_of(avals)
    return _placed(mesh, _Split.of(spec, avals, mesh).result_specs())


def run_explicit(run: Run, spec: Transfer, *operands: Array) -> list[Array]:
    avals = [jax.typeof(x) for x in operands]
    mesh = mesh_of(avals)
    split = _Split.of(spec, avals, mesh)
    blocks = jax.shard_map(
        functools.partial(split.run_block, run),
        mesh=mesh,
        in_specs=split.operand_specs(),
        out_specs=split.result_specs(),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return list(blocks(*jax.reshard(operands, _placed(mesh, split.operand_specs()))))


def run_auto(run: Run, spec: Transfer, *operands: Array) -> list[Array]:
    types = spec.result_types(operands)

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        split = _Split.of(spec, operands, mesh)

        # The caller's mesh is still in context, and its `Explicit` axes mean nothing in a block.
        def block(*xs: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return without_source_lines(functools.partial(split.run_block, run), xs)

        results = _placed(mesh, split.result_specs())
        return mesh, block, results, _placed(mesh, split.operand_specs())

    fresh = (f"own{i}" for i in itertools.count())

    def label(axes: Axes, shape: Sequence[int]) -> ArrayMapping:
        return ArrayMapping(*axes, *(next(fresh) for _ in shape[len(axes) :]))

    rule = SdyShardingRule(
        tuple(label(spec.operand_axes(i), x.shape) for i, x in enumerate(operands)),
        tuple(label(axes, t[0]) for axes, t in zip(spec.result_axes(), types, strict=True)),
    )
    # With several devices this function gives only the types: the blocks are what is compiled.
    whole: Any = custom_partitioning(lambda *_: tuple(jnp.empty(*t) for t in types))
    whole.def_partition(partition, sharding_rule=rule)
    return list(whole(*operands))
