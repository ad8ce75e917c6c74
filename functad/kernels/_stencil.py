"""`fd.stencil`: check the call, trace the cell, and bind it as one equation."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functad.core import abstract, argument_name, function_name
from functad.kernels._boundary import Field
from functad.kernels._bounds import check_indices
from functad.kernels._cell import BOUNDARIES, Cell
from functad.kernels._meshless import trace_without_mesh
from functad.kernels._pass import Pass
from functad.kernels._primitive import harmonize, stencil_p
from functad.tree import Treedef, describe, flatten, is_traced, refuse_changes

MAX_WINDOW = 2**22  # Tracing a cell numbers every entry of its windows.
BACKENDS = ("auto", "native", "pallas", "xla")


def stencil(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    radius: int | Sequence[int],
    ndim: int | None = None,
    boundary: str = "zero",
    backend: str = "auto",
) -> Callable[..., Any]:
    """Turn `fun(shared, *windows)`, written for one cell, into `f(shared, *fields)` on whole grids.

    `shared` is a struct that all cells see, or `None`; its gradient is the sum over cells, and so
    is that of any value that `fun` closes over. Fields are arrays on one grid: grid axes first,
    then any channels. A window has `2 * radius + 1` entries a grid axis, then the channels. Each
    leaf of the result gains the grid's axes in front.

    Only the inputs are kept for the backward pass. Derivatives of any order, in either mode, are
    stencils again.

    Args:
        fun: The function of one cell. Leave it out to get a decorator.
        radius: How far a cell sees along each grid axis, or one number together with `ndim`.
        ndim: The number of grid axes: 1, 2 or 3.
        boundary: What lies outside the grid: "zero", "edge", "reflect" or "wrap", as in
            `numpy.pad`.
        backend: "auto" is "native" (machine code) on a CPU, "pallas" on a GPU that supports it,
            and "xla" elsewhere or, with a warning, for a cell that those cannot compile. On a CPU,
            "pallas" runs the GPU kernels in an interpreter, which is slow.

    >>> @fd.stencil(radius=(1,), boundary="edge")
    ... def slope(scale, x):
    ...     return scale * (x[2] - x[0])
    >>> slope(0.5, jnp.array([0.0, 1.0, 4.0, 9.0])).tolist()
    [0.5, 2.0, 4.0, 2.5]
    """
    radii = _radii(radius, ndim)
    for name, value, known in (("boundary", boundary, BOUNDARIES), ("backend", backend, BACKENDS)):
        if not isinstance(value, str) or value not in known:
            raise ValueError(f"Unknown {name} {value!r}. Use one of {', '.join(map(repr, known))}.")
    if fun is None:
        return functools.partial(stencil, radius=radii, boundary=boundary, backend=backend)

    @functools.wraps(fun, updated=())
    def wrapped(shared: Any = None, *fields: Any) -> Any:
        arrays = _check_fields(fun, fields, radii, boundary)
        _check_signature(fun, len(fields))
        cell, leaves, out = _trace_cell(fun, shared, arrays, radii, boundary)
        operands = harmonize([*leaves, *map(_numbers, arrays)])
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


def _check_fields(
    fun: Callable[..., Any], fields: Sequence[Any], radius: tuple[int, ...], boundary: str
) -> list[jax.Array]:
    if not fields:
        raise TypeError(
            f"{function_name(fun)} got no field. A stencil takes what all cells share first, and "
            f"then arrays: call {function_name(fun)}(None, x) if nothing is shared."
        )
    name = lambda i: argument_name(fun, i + 1)
    grid = getattr(fields[0], "shape", ())[: len(radius)]
    for i, field in enumerate(fields):
        if not is_traced(field) or not hasattr(field, "shape"):
            raise TypeError(
                f"{name(i)} is {describe(field)}, but each argument after the first must be an "
                "array on the grid. Pass fields one by one, and the rest in the first argument."
            )
        if field.ndim < len(radius):
            raise ValueError(
                f"{name(i)} is {describe(field)}, which has too few axes for radius={radius}. "
                "Give one radius a grid axis."
            )
        if field.shape[: len(radius)] != grid:
            raise ValueError(
                f"{name(i)} is on the grid {field.shape[: len(radius)]}, but {name(0)} is on "
                f"{grid}. Put all fields on one grid, with grid axes first and channels last."
            )
    for axis, (size, r) in enumerate(zip(grid, radius, strict=True)):
        if boundary == "reflect" and 0 < size <= r:
            raise ValueError(
                f'A radius of {r} is too wide for boundary="reflect" on axis {axis} of the grid '
                f"{grid}. Use a radius of at most {size - 1}, or another boundary."
            )
    return [jnp.asarray(field) for field in fields]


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
    fields: Sequence[jax.Array],
    radius: tuple[int, ...],
    boundary: str,
) -> tuple[Cell, list[Any], Treedef]:
    """The cell, the values of its shared inputs, and the structure of its result."""
    name = lambda path: argument_name(fun, 0) + jax.tree_util.keystr(path)
    leaves, treedef = flatten(shared, name=name)
    treedef.check_static(name, hashable=False)
    window = tuple(2 * r + 1 for r in radius)
    numbers = [jax.eval_shape(_numbers, x) if _is_key(x) else x for x in fields]
    windows = [abstract(x, window + x.shape[len(radius) :]) for x in numbers]

    def flat(leaves: list[Any], windows: list[Any]) -> Any:
        restored = [
            jax.random.wrap_key_data(w, impl=jax.random.key_impl(x)) if _is_key(x) else w
            for w, x in zip(windows, fields, strict=True)
        ]
        struct = treedef.unflatten(leaves)
        with refuse_changes(struct, name, f"The cell {function_name(fun)}"):
            return fun(struct, *restored)

    try:
        traced = trace_without_mesh(flat, [abstract(x) for x in leaves], windows)
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{function_name(fun)} needs the value of a window or parameter in Python (in an `if`, "
            "`and`, `max`, `float` or the like), but one trace must serve all cells. Use "
            "jnp.where(condition, a, b), `&`, jnp.maximum and other jax.numpy functions."
        ) from error
    if traced.jaxpr.effects:
        raise TypeError(
            f"{function_name(fun)} has a side effect (a debug print, an io_callback or a write to "
            "a ref), but cells run in no set order, and again going back. Return the value."
        )
    values = [*traced.closure, *leaves]
    check_indices(traced.jaxpr, traced.closure, len(values))
    rule = 0 if boundary == "zero" else boundary
    field = Field(((rule, rule),) * len(radius))
    return Cell(traced.jaxpr, len(values), radius, (field,) * len(fields)), values, traced.out
