"""`vmap` over structs: `jax.vmap` gets only the mapped leaves, and the rest is closed over."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from functad.core import call_naming, wraps
from functad.transforms._groups import Grouping, labels_of
from functad.tree import (
    Changes,
    Mutable,
    Naming,
    PyTree,
    Treedef,
    Watch,
    Wrapped,
    describe,
    flatten,
    is_rows,
    mutable_objects,
    show,
    unwrap,
    write_back,
)

R = TypeVar("R")
Axis = int | None


def _is_axis(x: object) -> bool:
    return x is None or type(x) is int


def _is_sparse_matrix(x: object) -> bool:
    """`jax.vmap` must get these whole, since it also changes the shape that they record."""
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(x, sparse.BCOO | sparse.BCSR)


def vmap(
    f: Callable[..., R],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
) -> Callable[..., R]:
    """Map `f` over an axis of the arrays in its arguments, as `jax.vmap` does.

    Static leaves and Python floats are the same for every example. To map over the items of a
    `Ragged`, use `seq.map`.

    Args:
        f: The function for one example.
        in_axes: The axis to map over: an integer, `None`, or a struct of those shaped as the top of
            the tuple of positional arguments. Keyword arguments are mapped over axis 0.
        out_axes: Where the mapped axis goes in the result, in the same form.
        axis_name: A name for the axis, for `lax.psum` and other collectives.
        axis_size: The number of examples. It is needed only if no array is mapped.
        spmd_axis_name: As for `jax.vmap`.

    >>> fd.vmap(lambda p, x: p["w"] * x, in_axes=(None, 0))({"w": 2.0}, jnp.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """
    grouping = Grouping(out_axes, _is_axis, "out_axes")
    options = {"axis_name": axis_name, "axis_size": axis_size, "spmd_axis_name": spmd_axis_name}
    name = call_naming(f)

    @wraps(f)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> R:
        specs = _axes_by_argument(in_axes, len(args))
        # An argument that is not mapped reaches `f` untouched, unless `f` may change it in place.
        untouched = [
            spec is None and not mutable_objects(x) for spec, x in zip(specs, args, strict=True)
        ]
        opened = tuple(None if skip else x for skip, x in zip(untouched, args, strict=True))
        originals: list[Mutable] = []
        leaves, treedef = flatten((opened, kwargs), _is_sparse_matrix, name, objects=originals)
        treedef.check_static(name, hashable=False)
        axes = _axes_by_leaf(specs, leaves, treedef, name)
        if any(axes):
            _check_rows_axes((opened, kwargs), (specs, 0), "in_axes", name)
        _check_sizes(leaves, axes, treedef, name, axis_size)
        object_axes = _axes_by_object(originals, leaves, axes, treedef)
        change_axes = tuple(dict.fromkeys(object_axes))

        def one_example(*mapped: jax.Array) -> tuple[Any, ...]:
            next_mapped = iter(mapped).__next__
            own = [x if a is None else next_mapped() for x, a in zip(leaves, axes, strict=True)]
            copies: list[Mutable] = []
            rebuilt, keywords = treedef.unflatten(own, copies)
            given = [x if skip else y for skip, x, y in zip(untouched, args, rebuilt, strict=True)]
            watch = Watch(copies)
            result = Wrapped._of(*flatten(f(*given, **keywords), _is_sparse_matrix, "result"))
            result._treedef.check_static("result", hashable=False)
            if any(grouping.labels):
                _check_rows_axes(unwrap(result), out_axes, "out_axes", "result")
            changes = watch.changes()
            by_axis = tuple(_only_on_axis(changes, object_axes, axis) for axis in change_axes)
            return grouping.split(result), by_axis

        mapped_axes = tuple(axis for axis in axes if axis is not None)
        result_axes = (grouping.labels, None), change_axes
        result, changes_by_axis = jax.vmap(one_example, mapped_axes, result_axes, **options)(
            *(x for x, axis in zip(leaves, axes, strict=True) if axis is not None)
        )
        for changes in changes_by_axis:
            write_back(originals, changes)
        return unwrap(Grouping.join(*result))

    return wrapped


def _axes_by_argument(in_axes: PyTree, count: int) -> tuple[PyTree, ...]:
    if _is_axis(in_axes):
        return (in_axes,) * count
    if not isinstance(in_axes, tuple | list) or len(in_axes) != count:
        raise ValueError(
            f"in_axes is {describe(in_axes)}, but the call has {count} positional arguments. "
            "Give one axis for all, or a tuple with one entry an argument."
        )
    return tuple(in_axes)


def _axes_by_leaf(
    specs: tuple[PyTree, ...], leaves: Sequence[Any], treedef: Treedef, name: Naming
) -> list[Axis]:
    axes = labels_of((specs, 0), treedef, _is_axis, lambda path: f"in_axes for {show(name, path)}")
    return [None if type(x) in (float, complex) else a for x, a in zip(leaves, axes, strict=True)]


def _check_rows_axes(tree: PyTree, axes: PyTree, option: str, name: Naming) -> None:
    """Raise if `Rows` are mapped over any axis but 0. It would be taken for their slots."""
    leaves, treedef = flatten(tree, is_rows, name)
    found = treedef.flatten_up_to(axes, option, _is_axis)
    for path, leaf, axis in zip(treedef.paths, leaves, found, strict=True):
        if is_rows(leaf) and any(flatten(axis, _is_axis)[0]):
            raise ValueError(
                f"{show(name, path)} is Rows, and {option} gives it {axis}. Rows can be stacked "
                "along axis 0 only. Give it 0, or call .todense() first."
            )


def _axes_by_object(
    objects: Sequence[Mutable], leaves: Sequence[Any], axes: Sequence[Axis], treedef: Treedef
) -> list[Axis]:
    """The axis on which each NNX object's new arrays come back: the one that its old arrays had.

    If they had none, or several, JAX checks that the new arrays are the same for all examples.
    """
    if not objects:
        return []
    copies: list[Mutable] = []
    # Two leaves may be one array, so each is replaced by a token that has its own identity.
    tokens = [jax.ShapeDtypeStruct((), float) for _ in leaves]
    axis_of = dict(zip(map(id, tokens), axes, strict=True))
    treedef.unflatten(tokens, copies)
    found = [{axis_of[id(leaf)] for leaf in flatten(x)[0]} for x in copies]
    return [own.pop() if len(own) == 1 else None for own in found]


def _only_on_axis(changes: Changes, object_axes: Sequence[Axis], axis: Axis) -> Changes:
    kept = [i for i, change in enumerate(changes.made) if object_axes[change.target] == axis]
    return Changes([changes.arrays[i] for i in kept], tuple(changes.made[i] for i in kept))


def _check_sizes(
    leaves: Sequence[Any], axes: Sequence[Axis], treedef: Treedef, name: Naming, size: int | None
) -> None:
    """Raise unless all mapped axes exist and have one size. JAX's own errors would have no path."""
    first_with_size: dict[int, int] = {}
    for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            continue
        if not -np.ndim(leaf) <= axis < np.ndim(leaf):
            raise ValueError(
                f"{show(name, treedef.paths[i])} is {describe(leaf)}, which has no axis {axis} to "
                "map over. Give it None in in_axes."
            )
        first_with_size.setdefault(np.shape(leaf)[axis], i)
    sizes = {*first_with_size, size} - {None}
    if not sizes:
        raise ValueError(
            "vmap found no array to map over. Pass one, or give axis_size. For a Python list, use "
            "seq.map."
        )
    if len(sizes) == 1:
        return
    for path, axis, is_layout in zip(treedef.paths, axes, treedef.layout, strict=True):
        if is_layout and axis is not None:
            raise ValueError(
                f"{show(name, path[:2])} holds a Ragged, and the mapped sizes "
                f"{list(first_with_size)} differ. Map over its items with seq.map, or give it None "
                "in in_axes."
            )
    found = [f"{n} for {show(name, treedef.paths[i])}" for n, i in first_with_size.items()]
    if size is not None:
        found.append(f"{size} in axis_size")
    raise ValueError(
        f"The mapped axis has size {' and '.join(found)}. Make them equal, or give one None."
    )
