"""Run one pass on many devices: each computes its own block, and only halos travel.

Left to itself, XLA would gather a sharded volume to feed a loop over tiles or a Pallas kernel.
Where types show the sharding (`Explicit` meshes), the blocks run under `shard_map`. Where only the
compiler knows it (`Auto` meshes), they run under `custom_partitioning`, which tells us then.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from functad.core import widen
from functad.kernels import _dispatch
from functad.kernels._call import Axes, Call
from functad.kernels._cell import Unsupported
from functad.kernels._halos import Halo
from functad.kernels._meshless import NO_MESH


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes over which each batch and grid axis of a call is split."""

    call: Call
    names: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, call: Call, operands: Sequence[Any]) -> "Split":
        """Follow the operands, the first one winning. Shared leaves and channels are not split."""
        names: dict[str, tuple[str, ...]] = {}
        for i, x in enumerate(operands):
            for axis, entry in zip(call.operand_axes(i), _spec(x), strict=False):
                over = entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
                if over and axis not in names and not set(over) & {*sum(names.values(), ())}:
                    names[axis] = over
        return cls(call, names)

    def feasible(self, operands: Sequence[Any], mesh: Any) -> "Split":
        """Leave whole each axis whose blocks would be uneven, or thinner than a halo."""
        cell, sizes = self.call.cell, self.call.sizes(operands)
        reach = [r + (r > 0 and cell.boundary == "reflect") for r in cell.radius]
        least = dict(zip(self.call.grid_axes, reach, strict=True))

        def fits(axis: str) -> bool:
            size, rest = divmod(sizes[axis], math.prod(mesh.shape[n] for n in self.names[axis]))
            return not rest and size >= max(1, least.get(axis, 0))

        return Split(self.call, {axis: over for axis, over in self.names.items() if fits(axis)})

    def spec(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*map(self.names.get, axes))

    def operand_specs(self, count: int) -> tuple[PartitionSpec, ...]:
        return tuple(self.spec(self.call.operand_axes(i)) for i in range(count))

    def result_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.spec, self.call.result_axes()))

    def run_block(self, mesh: Any, platform: str, *operands: Any) -> tuple[Any, ...]:
        """What one device runs."""
        call, cell, xs = self.call, self.call.cell, list(operands)
        over = [self.names.get(axis, ()) for axis in call.grid_axes]
        padded = tuple(a for a in range(cell.ndim) if over[a] and cell.radius[a])
        halos = {a: Halo(cell.radius[a], cell.boundary, mesh, over[a]) for a in padded}
        for i, a in itertools.product(call.fields, padded):
            axis = call.operand_axes(i).index(call.grid_axes[a])
            xs[i] = halos[a].extend(xs[i], axis)
        results = _dispatch.run(call, platform, xs, padded)
        for j, i in enumerate(call.sources):
            g = widen(results[j])
            if i not in call.fields:
                g = lax.psum(g, sum(over, ()))
            for a in reversed(padded) if i in call.fields else ():
                g = halos[a].retract(g, len(call.mapped) + a)
            results[j] = g.astype(results[j].dtype)
        return tuple(results)


def _spec(x: Any) -> tuple[Any, ...]:
    spec = tuple(getattr(x.sharding, "spec", ()))
    return spec + (None,) * (len(x.shape) - len(spec))


def mesh_of(avals: Sequence[Any]) -> Any:
    """The abstract mesh that the types name; it may be empty."""
    meshes = [a.sharding.mesh for a in avals if not a.sharding.mesh.empty]
    return meshes[0] if meshes else avals[0].sharding.mesh


def result_shardings(call: Call, avals: Sequence[Any]) -> list[NamedSharding]:
    """Outputs are sharded as the fields are, and each gradient as the operand that it is for."""
    mesh = mesh_of(avals)
    split = Split.of(call, avals)
    specs = split.result_specs()
    if call.backward:
        own = lambda i: _spec(avals[i])[sum(marks[i] for marks in call.mapped) :]
        specs = [PartitionSpec(*split.spec(call.batch_axes), *own(i)) for i in call.sources]
    return [NamedSharding(mesh, spec) for spec in specs]


def run_explicit(call: Call, platform: str, *operands: Any) -> list[Any]:
    avals = [jax.typeof(x) for x in operands]
    mesh = mesh_of(avals)
    split = Split.of(call, avals).feasible(avals, mesh)
    specs = split.operand_specs(len(avals))
    blocks = jax.shard_map(
        functools.partial(split.run_block, mesh, platform),
        mesh=mesh,
        in_specs=specs,
        out_specs=split.result_specs(),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    results = blocks(*jax.reshard(operands, tuple(NamedSharding(mesh, spec) for spec in specs)))
    return jax.reshard(list(results), result_shardings(call, avals))


def run_auto(call: Call, platform: str, *operands: Any) -> list[Any]:
    try:
        _dispatch.choose_pallas(call, platform)
    except Unsupported as error:  # Say so now: inside the compiler, the message would be buried.
        _dispatch.refuse_or_warn(call, error)
        call = dataclasses.replace(call, backend="xla")
    types = call.result_types(operands)

    def partition(mesh: Any, operands: Any, _: Any) -> tuple[Any, ...]:
        split = Split.of(call, operands).feasible(operands, mesh)
        place = lambda specs: tuple(NamedSharding(mesh, spec) for spec in specs)

        # The caller's mesh is still in context, and its `Explicit` axes mean nothing in a block.
        def block(*xs: Any) -> tuple[Any, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return split.run_block(mesh, platform, *xs)

        return mesh, block, place(split.result_specs()), place(split.operand_specs(len(operands)))

    fresh = (f"own{i}" for i in itertools.count())
    label = lambda axes, shape: ArrayMapping(*axes, *(next(fresh) for _ in shape[len(axes) :]))
    rule = SdyShardingRule(
        tuple(label(call.operand_axes(i), x.shape) for i, x in enumerate(operands)),
        tuple(label(axes, t[0]) for axes, t in zip(call.result_axes(), types, strict=True)),
    )
    # With several devices this function gives only the types: the blocks are what is compiled.
    whole: Any = custom_partitioning(lambda *_: tuple(jnp.empty(*t) for t in types))
    whole.def_partition(partition, sharding_rule=rule)
    return list(whole(*operands))
