"""`vmap` over structs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from functad.core import argument_name
from functad.tree import Treedef, describe, flatten, show

R = TypeVar("R")


def _is_axis(x: Any) -> bool:
    return x is None or type(x) is int


def _axes(spec: Any, treedef: Treedef, name: str) -> list[int | None]:
    axes = treedef.flatten_up_to(spec, name, _is_axis)
    for i, axis in enumerate(axes):
        if not _is_axis(axis):
            raise TypeError(
                f"{show(name, treedef.paths[i])} is {describe(axis)}. Use an integer or None."
            )
    return axes


def vmap(f: Callable[..., R], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., R]:
    """Map `f` over an axis of the arrays in its arguments, as `jax.vmap` does.

    An axis is an integer, `None`, or a struct of those shaped as the top of the value it is for.
    Keyword arguments are mapped over axis 0. Static leaves and Python floats are the same for
    every call. To map over the items of a `Ragged`, use `seq.map`.

    >>> fd.vmap(lambda p, x: p["w"] * x, in_axes=(None, 0))({"w": 2.0}, jnp.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """
    distinct = tuple({None, *(x for x in flatten(out_axes, _is_axis)[0] if _is_axis(x))})

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> R:
        specs = [in_axes] * len(args) if _is_axis(in_axes) else in_axes
        if not isinstance(specs, tuple | list) or len(specs) != len(args):
            raise ValueError(
                f"in_axes is {describe(in_axes)}, but the call has {len(args)} positional "
                "arguments. Give one axis for all, or a tuple with one entry an argument."
            )
        keys = [*range(len(args)), *kwargs]
        name = lambda key: argument_name(f, key) if isinstance(key, int) else key
        call = dict(zip(keys, [*args, *kwargs.values()], strict=True))
        flat, axis_of = {}, {}
        for key, spec in zip(keys, [*specs, *[0] * len(kwargs)], strict=True):
            if spec is not None:
                leaves, treedef = flat[key] = flatten(call[key], name=name(key))
                treedef.check_static(name(key), hashable=False)
                for i, axis in enumerate(_axes(spec, treedef, f"in_axes for {name(key)}")):
                    if axis is not None and type(leaves[i]) not in (float, complex):
                        axis_of[key, i] = axis
        _check_sizes(flat, axis_of, name)
        results: list[tuple[Treedef, list[int | None]]] = []

        def one(*slices: Any) -> tuple[list[Any], ...]:
            sliced, given = dict(zip(axis_of, slices, strict=True)), dict(call)
            for key, (leaves, treedef) in flat.items():
                given[key] = treedef.unflatten(
                    sliced.get((key, i), x) for i, x in enumerate(leaves)
                )
            out = f(*[given.pop(i) for i in range(len(args))], **given)  # type: ignore
            leaves, treedef = flatten(out, name="result")
            treedef.check_static("result", hashable=False)
            axes = _axes(out_axes, treedef, "out_axes")
            results.append((treedef, axes))
            # JAX needs the axes before the structure is known, so group the leaves by axis.
            return tuple([x for x, a in zip(leaves, axes, strict=True) if a == d] for d in distinct)

        groups = jax.vmap(one, tuple(axis_of.values()), distinct)(
            *(flat[key][0][i] for key, i in axis_of)
        )
        sources, (treedef, axes) = dict(zip(distinct, map(iter, groups), strict=True)), results[0]
        return treedef.unflatten([next(sources[axis]) for axis in axes])

    return wrapped


def _check_sizes(flat: dict, axis_of: dict, name: Callable[[Any], str]) -> None:
    where = lambda key, i: show(name(key), flat[key][1].paths[i])
    sizes: dict[int, tuple] = {}
    for (key, i), axis in axis_of.items():
        leaf = flat[key][0][i]
        if not -jnp.ndim(leaf) <= axis < jnp.ndim(leaf):
            raise ValueError(
                f"{where(key, i)} is {describe(leaf)}, which has no axis {axis} to map over. "
                "Give it None in in_axes."
            )
        sizes.setdefault(jnp.shape(leaf)[axis], (key, i))
    if not sizes:
        raise ValueError(
            "vmap found no array to map over. Pass one; for a Python list, use seq.map."
        )
    if len(sizes) > 1:
        if ragged := [key for key, i in axis_of if flat[key][1].layout[i]]:
            raise ValueError(
                f"{name(ragged[0])} holds a Ragged, and the mapped sizes {list(sizes)} differ. "
                "Map over its items with seq.map, or give it None in in_axes."
            )
        found = " and ".join(f"{size} for {where(*place)}" for size, place in sizes.items())
        raise ValueError(f"The mapped axis has size {found}. Make them equal, or give one None.")
