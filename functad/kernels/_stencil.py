"""`fd.stencil`: check the call, trace the cell, and bind it as one equation."""

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import Traced, abstract, argument_name, function_name
from functad.kernels._boundary import Field, Sides
from functad.kernels._boundary_option import Boundary, fit_boundary, parse_boundary
from functad.kernels._bounds import check_indices
from functad.kernels._cell import Cell
from functad.kernels._cell_index import NeedsIndex, index_field, providing_index
from functad.kernels._known import with_known_integers
from functad.kernels._meshless import trace_without_mesh
from functad.kernels._pass import Pass
from functad.kernels._primitive import harmonize, stencil_p
from functad.tree import Treedef, describe, flatten, refuse_changes

MAX_WINDOW = 2**22  # Tracing a cell numbers every entry of its windows.
BACKENDS = ("auto", "native", "pallas", "xla")


def stencil(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    radius: int | Sequence[int],
    ndim: int | None = None,
    boundary: Boundary = "zero",
    backend: str = "auto",
) -> Callable[..., Any]:
    """Turn `fun(shared, *windows)`, written for one cell, into `f(shared, *fields)` on whole grids.

    `shared` is a struct that all cells see, or `None`; its gradient is the sum over cells, and so
    is that of any value that `fun` closes over. Fields are arrays on one grid, or structs of
    them: grid axes first, then any channels. A window has `2 * radius + 1` entries a grid axis,
    then the channels. Each leaf of the result gains the grid's axes in front.

    Only the inputs are kept for the backward pass. Derivatives of any order, in either mode, are
    stencils again.

    Args:
        fun: The function of one cell. Leave it out to get a decorator.
        radius: How far a cell sees along each grid axis, or one number together with `ndim`.
        ndim: The number of grid axes: 1, 2 or 3.
        boundary: What lies outside the grid. A rule is a number, "zero", or one of `numpy.pad`'s
            "edge", "reflect", "symmetric" and "wrap". A tuple has one entry a grid axis, each a
            rule or a `(low, high)` pair of rules. A list has one rule or tuple a field argument.
        backend: "auto" is "native" (machine code) on a CPU, "pallas" on a GPU that supports it,
            and "xla" elsewhere or for a cell that those cannot compile. On a CPU,
            "pallas" runs the GPU kernels in an interpreter, which is slow.

    >>> @fd.stencil(radius=(1,), boundary="edge")
    ... def slope(scale, x):
    ...     return scale * (x[2] - x[0])
    >>> slope(0.5, jnp.array([0.0, 1.0, 4.0, 9.0])).tolist()
    [0.5, 2.0, 4.0, 2.5]
    """
    radii = _radii(radius, ndim)
    sides = parse_boundary(boundary, len(radii))
    if not isinstance(backend, str) or backend not in BACKENDS:
        known = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Unknown backend {backend!r}. Use one of {known}.")
    if fun is None:
        return functools.partial(stencil, radius=radii, boundary=boundary, backend=backend)

    @functools.wraps(fun, updated=())
    def wrapped(shared: Any = None, *fields: Any) -> Any:
        leaves, structs = _field_leaves(fun, fields, radii, sides)
        _check_signature(fun, len(fields))
        cell, values, out = _trace_cell(fun, shared, leaves, structs, radii)
        operands = harmonize(values)
        return out.unflatten(stencil_p.bind(*operands, spec=Pass(cell, backend)))

    return wrapped


def _radii(radius: Any, ndim: Any) -> tuple[int, ...]:
    if isinstance(radius, np.ndarray | jax.Array):
        radius = radius.tolist()
    if not isinstance(radius, Sequence):
        if ndim is None:
            raise ValueError(
                f"radius={radius!r} does not say how many axes are grid and how many are channels. "
                f"Add ndim, or give one radius a grid axis, as in radius=({radius}, {radius})."
            )
        if ndim not in (1, 2, 3):
            raise ValueError(f"ndim={ndim!r}, but a grid has 1, 2 or 3 axes. Use vmap for more.")
        radius = [radius] * ndim
    if not all(hasattr(r, "__index__") and r >= 0 for r in radius):
        raise ValueError(f"radius={tuple(radius)} must hold integers of 0 or more.")
    if ndim not in (None, len(radius)):
        raise ValueError(
            f"radius={tuple(radius)} does not match ndim={ndim}. Give one radius a grid axis."
        )
    if not 1 <= len(radius) <= 3:
        raise ValueError(
            f"radius={tuple(radius)} has {len(radius)} entries, but a grid has 1, 2 or 3 axes. "
            "Give one radius a grid axis; use vmap for more."
        )
    if (size := math.prod(2 * operator.index(r) + 1 for r in radius)) > MAX_WINDOW:
        raise ValueError(
            f"radius={tuple(radius)} makes a window of {size:,} cells, and the limit is "
            f"{MAX_WINDOW:,}. For so wide a linear filter use an FFT, or one stencil an axis."
        )
    return tuple(map(operator.index, radius))


class _Leaf(NamedTuple):
    """One array of a field argument."""

    array: jax.Array
    field: Field


def _field_leaves(
    fun: Callable[..., Any],
    arguments: Sequence[Any],
    radius: tuple[int, ...],
    sides: tuple[Sides, ...] | list[tuple[Sides, ...]],
) -> tuple[list[_Leaf], Treedef]:
    """The arrays in the field arguments, checked, and the structure of those arguments."""
    if not arguments:
        raise TypeError(
            f"{function_name(fun)} got no field. A stencil takes what all cells share first, and "
            f"then arrays: call {function_name(fun)}(None, x) if nothing is shared."
        )
    if isinstance(sides, list) and len(sides) != len(arguments):
        raise ValueError(
            f"boundary is a list of {len(sides)}, but {function_name(fun)} got {len(arguments)} "
            "field argument(s). A list has one entry a field argument; for one entry a grid axis, "
            "use a tuple."
        )

    def name(path: Sequence[Any]) -> str:
        return argument_name(fun, path[0].idx + 1) + jax.tree_util.keystr(tuple(path[1:]))

    arrays, structs = flatten(tuple(arguments), name=name, share=False)
    structs.check_static(name, hashable=False)
    paths = structs.paths
    for i in sorted(set(range(len(arguments))) - {path[0].idx for path in paths}):
        raise _not_a_field(argument_name(fun, i + 1), arguments[i])
    grid = getattr(arrays[0], "shape", ())[: len(radius)]
    leaves = []
    for path, x in zip(paths, arrays, strict=True):
        if not hasattr(x, "shape"):
            raise _not_a_field(name(path), x)
        if x.ndim < len(radius):
            raise ValueError(
                f"{name(path)} is {describe(x)}, which has too few axes for radius={radius}. "
                "Give one radius a grid axis, and pass what is not on the grid in the first "
                "argument."
            )
        if x.shape[: len(radius)] != grid:
            raise ValueError(
                f"{name(path)} is on the grid {x.shape[: len(radius)]}, but {name(paths[0])} is "
                f"on {grid}. Put all fields on one grid, with grid axes first and channels last."
            )
        array = jnp.asarray(x)
        own = sides[path[0].idx] if isinstance(sides, list) else sides
        leaves.append(_Leaf(array, fit_boundary(own, radius, array, name(path))))
    return leaves, structs


def _not_a_field(name: str, x: Any) -> TypeError:
    return TypeError(
        f"{name} is {describe(x)}, but each argument after the first must be an array on the grid, "
        "or a struct of such arrays. Pass the rest in the first argument."
    )


def _check_signature(fun: Callable[..., Any], count: int) -> None:
    try:
        inspect.signature(fun, follow_wrapped=False).bind(None, *[None] * count)
    except ValueError:  # It has no signature.
        pass
    except TypeError as error:
        raise TypeError(
            f"{function_name(fun)} does not fit a call with {count} field(s): {error}. A cell "
            "takes what all cells share, even if that is None, and then one window a field."
        ) from None


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _numbers(field: jax.Array) -> jax.Array:
    """A field of random keys goes to the backend as its integers."""
    return jax.random.key_data(field) if _is_key(field) else field


def _trace_cell(
    fun: Callable[..., Any],
    shared: Any,
    leaves: Sequence[_Leaf],
    structs: Treedef,
    radius: tuple[int, ...],
) -> tuple[Cell, list[Any], Treedef]:
    """The cell, the values of its shared inputs and of its fields, and its result's structure."""

    def name(path: Any) -> str:
        return argument_name(fun, 0) + jax.tree_util.keystr(path)

    parameters, treedef = flatten(shared, name=name)
    treedef.check_static(name, hashable=False)
    window = tuple(2 * r + 1 for r in radius)

    def flat(parameters: list[Any], windows: list[Any], indices: list[Any]) -> Any:
        restored = [
            jax.random.wrap_key_data(w, impl=jax.random.key_impl(x)) if _is_key(x) else w
            for w, (x, _) in zip(windows, leaves, strict=True)
        ]
        struct = treedef.unflatten(parameters)
        with (
            refuse_changes(struct, name, f"The cell {function_name(fun)}"),
            providing_index(tuple(w[radius] for w in indices)),
        ):
            return fun(struct, *structs.unflatten(restored))

    def traced_on(*groups: Sequence[jax.Array]) -> Traced:
        windows = [[abstract(x, window + x.shape[len(radius) :]) for x in xs] for xs in groups]
        try:
            return trace_without_mesh(flat, [abstract(x) for x in parameters], *windows)
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                f"{function_name(fun)} needs the value of a window or parameter in Python (in an "
                "`if`, `and`, `max`, `float` or the like), but one trace must serve all cells. Use "
                "jnp.where(condition, a, b), `&`, jnp.maximum and other jax.numpy functions."
            ) from error

    arrays = [_numbers(leaf.array) for leaf in leaves]
    fields = [leaf.field for leaf in leaves]
    traced = None
    with contextlib.suppress(NeedsIndex):
        traced = traced_on(arrays, [])
    if traced is None:
        # Each coordinate is one more field. Whatever cuts the grid then cuts it with the others.
        axes, grid = range(len(radius)), arrays[0].shape[: len(radius)]
        indices = [jax.lax.broadcasted_iota("int32", grid, axis) for axis in axes]
        traced = traced_on(arrays, indices)
        arrays += indices
        fields += [index_field(axis, len(radius)) for axis in axes]
    if traced.jaxpr.effects:
        raise TypeError(
            f"{function_name(fun)} has a side effect (a debug print, an io_callback or a write to "
            "a ref), but cells run in no set order, and again going back. Return the value."
        )
    check_indices(traced.jaxpr, traced.closure, len(traced.closure) + len(parameters))
    jaxpr, closure = with_known_integers(traced.jaxpr, traced.closure)
    values = [*closure, *parameters]
    return Cell(jaxpr, len(values), radius, tuple(fields)), values + arrays, traced.out
