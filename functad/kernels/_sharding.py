"""Run one pass on many devices: each computes its own block, and only halos travel.

Left to itself, XLA would gather a sharded volume to feed a loop over slabs or a Pallas kernel.
Where types show the sharding (`Explicit` meshes), the blocks run under `shard_map`. Where only the
compiler knows it (`Auto` meshes), they run under `custom_partitioning`, which tells us then.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding, PartitionSpec

from functad.codegen import Unsupported
from functad.core import compat, evaluate, widen
from functad.kernels import _dispatch
from functad.kernels._boundary import is_constant
from functad.kernels._cell import Cell, is_symbolic
from functad.kernels._halos import Halo
from functad.kernels._meshless import NO_MESH
from functad.kernels._pass import Axes, Pass


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes over which each batch and grid axis of a pass is split."""

    spec: Pass
    names: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, spec: Pass, operands: Sequence[Any]) -> "Split":
        """Follow the operands, the first one winning. Shared leaves and channels are not split."""
        names: dict[str, tuple[str, ...]] = {}
        for i, x in enumerate(operands):
            for axis, entry in zip(spec.operand_axes(i), mesh_axes(x), strict=False):
                over = entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
                if over and axis not in names and not set(over) & {*sum(names.values(), ())}:
                    names[axis] = over
        return cls(spec, names)

    def feasible(self, operands: Sequence[Any], mesh: Any) -> "Split":
        """Leave whole each axis whose blocks would be uneven, or thinner than a halo."""
        cell, sizes = self.spec.cell, self.spec.sizes(operands)
        reach = [
            r + (r > 0 and any("reflect" in field.sides[axis] for field in cell.fields))
            for axis, r in enumerate(cell.radius)
        ]
        least = dict(zip(self.spec.grid_axes, reach, strict=True))

        def fits(axis: str) -> bool:
            size, rest = divmod(sizes[axis], math.prod(mesh.shape[n] for n in self.names[axis]))
            if is_symbolic([size, rest]):  # At least one plane a block, if it divides at all.
                return rest == 0 and least.get(axis, 0) <= 1
            return not rest and size >= max(1, least.get(axis, 0))

        return Split(self.spec, {axis: over for axis, over in self.names.items() if fits(axis)})

    def partition(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*map(self.names.get, axes))

    def operand_specs(self, count: int) -> tuple[PartitionSpec, ...]:
        return tuple(self.partition(self.spec.operand_axes(i)) for i in range(count))

    def result_specs(self) -> tuple[PartitionSpec, ...]:
        return tuple(map(self.partition, self.spec.result_axes()))

    def run_block(self, mesh: Any, platform: str, *operands: Any) -> tuple[Any, ...]:
        """What one device runs."""
        spec, cell, xs = self.spec, self.spec.cell, list(operands)
        over = [self.names.get(axis, ()) for axis in spec.grid_axes]
        padded = _padded_axes(cell, over)

        def halo(i: int, a: int) -> Halo:
            field = cell.fields[i - cell.num_shared]
            # A cell reads only its own entry of such a field, so no neighbour need be asked.
            names = over[a] if field.along is None else ()
            return Halo(cell.radius[a], field.sides[a], mesh, names)

        for i, a in itertools.product(spec.fields, padded):
            xs[i] = halo(i, a).extend(xs[i], spec.operand_axes(i).index(spec.grid_axes[a]))
        results = _dispatch.run(spec, platform, xs, padded)
        for j, i in enumerate(spec.sources):
            g = widen(results[j])
            if i not in spec.fields:
                g = lax.psum(g, sum(over, ()))
            for a in reversed(padded) if i in spec.fields else ():
                g = halo(i, a).retract(g, len(spec.mapped) + a)
            results[j] = g.astype(results[j].dtype)
        return tuple(results)


def _padded_axes(cell: Cell, over: Sequence[tuple[str, ...]]) -> tuple[int, ...]:
    """The grid axes on which a block gets its halos before the backend runs."""
    split = [axis for axis, names in enumerate(over) if names and cell.radius[axis]]
    constants = [
        {repr(rule) for sides in field.sides for rule in sides if is_constant(rule)}
        for field in cell.fields
    ]
    # A corner holds the later axis's constant. So if constants differ, the backend must not pad an
    # axis that comes before one that has its halo already.
    if split and max(map(len, constants)) > 1:
        return tuple(axis for axis in range(split[-1] + 1) if cell.radius[axis])
    return tuple(split)


def mesh_axes(x: Any) -> tuple[Any, ...]:
    spec = tuple(getattr(x.sharding, "spec", ()))
    return spec + (None,) * (len(x.shape) - len(spec))


def mesh_of(avals: Sequence[Any]) -> Any:
    """The abstract mesh that the types name; it may be empty."""
    meshes = [a.sharding.mesh for a in avals if not a.sharding.mesh.empty]
    return meshes[0] if meshes else avals[0].sharding.mesh


def result_shardings(spec: Pass, avals: Sequence[Any]) -> list[NamedSharding]:
    """Outputs are sharded as the fields are, and each gradient as the operand that it is for."""
    mesh = mesh_of(avals)
    split = Split.of(spec, avals)
    specs = split.result_specs()
    if spec.backward:
        own = lambda i: mesh_axes(avals[i])[sum(marks[i] for marks in spec.mapped) :]
        specs = [PartitionSpec(*split.partition(spec.batch_axes), *own(i)) for i in spec.sources]
    return [NamedSharding(mesh, each) for each in specs]


def run_explicit(spec: Pass, platform: str, *operands: Any) -> list[Any]:
    avals = [jax.typeof(x) for x in operands]
    mesh = mesh_of(avals)
    split = Split.of(spec, avals).feasible(avals, mesh)
    specs = split.operand_specs(len(avals))
    blocks = jax.shard_map(
        functools.partial(split.run_block, mesh, platform),
        mesh=mesh,
        in_specs=specs,
        out_specs=split.result_specs(),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    results = blocks(*jax.reshard(operands, tuple(NamedSharding(mesh, each) for each in specs)))
    return jax.reshard(list(results), result_shardings(spec, avals))


def run_auto(spec: Pass, platform: str, *operands: Any) -> list[Any]:
    try:
        _dispatch.choose(spec, platform)
    except Unsupported as error:  # Say so now: XLA would wrap a later error in its own.
        _dispatch.refuse_or_warn(spec, platform, error)
        spec = dataclasses.replace(spec, backend="xla")
    types = spec.result_types(operands)

    def partition(mesh: Any, operands: Any, _: Any) -> tuple[Any, ...]:
        split = Split.of(spec, operands).feasible(operands, mesh)
        place = lambda specs: tuple(NamedSharding(mesh, each) for each in specs)

        # The caller's mesh is still in context, and its `Explicit` axes mean nothing in a block.
        def block(*xs: Any) -> tuple[Any, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return without_source_lines(functools.partial(split.run_block, mesh, platform), xs)

        return mesh, block, place(split.result_specs()), place(split.operand_specs(len(operands)))

    fresh = (f"own{i}" for i in itertools.count())
    label = lambda axes, shape: ArrayMapping(*axes, *(next(fresh) for _ in shape[len(axes) :]))
    rule = SdyShardingRule(
        tuple(label(spec.operand_axes(i), x.shape) for i, x in enumerate(operands)),
        tuple(label(axes, t[0]) for axes, t in zip(spec.result_axes(), types, strict=True)),
    )
    # With several devices this function gives only the types: the blocks are what is compiled.
    whole: Any = custom_partitioning(lambda *_: tuple(jnp.empty(*t) for t in types))
    whole.def_partition(partition, sharding_rule=rule)
    return list(whole(*operands))


def without_source_lines(fun: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """`fun(*args)`, as equations that remember no line of Python.

    XLA compiles a block as a module of its own, and copies its instructions into the program
    without renumbering their stack frames. The frames can then form a cycle, on which the compiler
    of JAX 0.10 spins for ever (in `StackFrames::IsPrefix`).
    """
    # A new thread's stack holds only frames of the standard library, which JAX leaves out.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        nowhere = thread.submit(source_info_util.current).result()

    def cleared(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(cleared, x))
        if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return x
        closed = compat.closed(x)
        eqns = [
            eqn.replace(source_info=nowhere, params={k: cleared(v) for k, v in eqn.params.items()})
            for eqn in closed.jaxpr.eqns
        ]
        jaxpr = closed.jaxpr.replace(eqns=eqns)
        return core.ClosedJaxpr(jaxpr, closed.consts) if closed is x else jaxpr

    return tuple(evaluate(cleared(jax.make_jaxpr(fun)(*args)), args))
