"""`fd.to_grid` and `fd.from_grid`: check the call, trace one particle, and bind one equation."""

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr
from jax.typing import ArrayLike

from functad.core import Traced, abstract, argument_name, function_name, wraps
from functad.kernels._bounds import check_indices
from functad.kernels._meshless import trace_without_mesh
from functad.kernels._primitive import harmonize
from functad.kernels.particles._primitive import transfer_p
from functad.kernels.particles._transfer import Role, Shape, Transfer, with_constants
from functad.tree import PyTree, describe, flatten, refuse_changes

BOUNDARIES = ("zero", "wrap", "edge")
BACKENDS = ("auto", "native", "pallas", "xla")
MAX_WINDOW = 2**16
MAX_CELLS = 2**30  # Cells are numbered with 32 bits, and numbers past the last stand for "outside".


def to_grid(
    fun: Callable[..., PyTree] | None = None,
    /,
    *,
    size: int | Sequence[int],
    ndim: int | None = None,
    boundary: str = "zero",
    backend: str = "auto",
) -> Callable[..., Any]:
    """Turn `fun(shared, particle)`, which gives a window, into a function that fills a grid.

    Call the result as `f(shared, particles, at=corners, shape=grid_shape)`. `particles` is a struct
    of arrays with one first axis, and `corners` holds the integer position of each window's first
    cell, in shape `(particles, ndim)`. The windows are summed where they overlap, in a fixed order.
    Axes after a window's own are channels, and a struct of windows gives a struct of grids.

    Gradients reach `shared`, the particles, and any value that `fun` closes over.

    Args:
        fun: The function of one particle. Leave it out to get a decorator.
        size: The window's length along each grid axis, or one number together with `ndim`.
        ndim: The number of grid axes: 1, 2 or 3.
        boundary: What is added outside the grid is dropped ("zero"), goes round to the other side
            ("wrap"), or goes to the nearest cell ("edge").
        backend: As for `fd.stencil`.

    >>> @fd.to_grid(size=(2,))
    ... def spread(_, x):
    ...     return jnp.stack([1 - x % 1, x % 1])
    >>> x = jnp.array([0.25, 1.5])
    >>> spread(None, x, at=jnp.floor(x).astype(int)[:, None], shape=(4,)).tolist()
    [0.75, 0.75, 0.5, 0.0]
    """
    options = _Options.checked(size, ndim, boundary, backend)
    if fun is None:
        return functools.partial(to_grid, size=options.window, boundary=boundary, backend=backend)

    @wraps(fun)
    def wrapped(shared: PyTree, particles: PyTree, *, at: ArrayLike, shape: Sequence[int]) -> Any:
        grid = _check_shape(shape, options.window)
        return _transfer(fun, options, (shared, particles), at, grid)

    return wrapped


def from_grid(
    fun: Callable[..., PyTree] | None = None,
    /,
    *,
    size: int | Sequence[int],
    ndim: int | None = None,
    boundary: str = "zero",
    backend: str = "auto",
) -> Callable[..., Any]:
    """Turn `fun(shared, particle, *windows)` into a function of all particles and whole grids.

    Call the result as `f(shared, particles, *grids, at=corners)`, with particles and corners as
    for `fd.to_grid`. A grid is an array, grid axes first and then any channels, or a struct of
    them. Each leaf of `fun`'s result gains the particles' axis in front.

    Gradients reach `shared`, the particles, the grids, and any value that `fun` closes over.

    Args:
        fun: The function of one particle. Leave it out to get a decorator.
        size: The window's length along each grid axis, or one number together with `ndim`.
        ndim: The number of grid axes: 1, 2 or 3.
        boundary: Outside the grid a window holds zeros ("zero"), the cells of the other side
            ("wrap"), or the nearest cell ("edge").
        backend: As for `fd.stencil`.

    >>> @fd.from_grid(size=(2,))
    ... def sample(_, x, window):
    ...     return (1 - x % 1) * window[0] + x % 1 * window[1]
    >>> x = jnp.array([0.25, 1.5])
    >>> sample(None, x, jnp.array([0.0, 4.0, 8.0]), at=jnp.floor(x).astype(int)[:, None]).tolist()
    [1.0, 6.0]
    """
    options = _Options.checked(size, ndim, boundary, backend)
    if fun is None:
        return functools.partial(from_grid, size=options.window, boundary=boundary, backend=backend)

    @wraps(fun)
    def wrapped(shared: PyTree, particles: PyTree, *grids: PyTree, at: ArrayLike) -> Any:
        grid = _check_grids(fun, grids, options.window)
        return _transfer(fun, options, (shared, particles, *grids), at, grid)

    return wrapped


@dataclasses.dataclass(frozen=True)
class _Options:
    window: Shape
    boundary: str
    backend: str

    @classmethod
    def checked(cls, size: Any, ndim: int | None, boundary: str, backend: str) -> "_Options":
        choices = ("boundary", boundary, BOUNDARIES), ("backend", backend, BACKENDS)
        for name, value, known in choices:
            if not isinstance(value, str) or value not in known:
                names = ", ".join(map(repr, known))
                raise ValueError(f"Unknown {name} {value!r}. Use one of {names}.")
        return cls(_window(size, ndim), boundary, backend)


def _window(size: Any, ndim: int | None) -> Shape:
    if isinstance(size, np.ndarray | Array):
        size = size.tolist()
    if ndim not in (None, 1, 2, 3):
        raise ValueError(f"ndim={ndim!r}, but a grid has 1, 2 or 3 axes. Use vmap for more.")
    if not isinstance(size, Sequence):
        if ndim is None:
            raise ValueError(
                f"size={size!r} does not say how many axes are grid and how many are channels. "
                f"Add ndim, or give one size a grid axis, as in size=({size}, {size})."
            )
        size = [size] * ndim
    if not all(hasattr(n, "__index__") and n >= 1 for n in size):
        raise ValueError(f"size={tuple(size)} must hold integers of 1 or more.")
    if not 1 <= len(size) <= 3 or ndim not in (None, len(size)):
        raise ValueError(
            f"size={tuple(size)} has {len(size)} entries, but the grid has {ndim or '1, 2 or 3'} "
            "axes. Give one size a grid axis."
        )
    if math.prod(size) > MAX_WINDOW:
        raise ValueError(f"size={tuple(size)} is too large: a window holds {MAX_WINDOW:,} cells.")
    return tuple(map(operator.index, size))


def _check_shape(shape: Any, window: Shape) -> Shape:
    try:
        grid = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(
            f"shape={shape!r} must hold integers that are known while tracing, as in "
            f"shape={(64,) * len(window)}."
        ) from None
    if len(grid) != len(window):
        raise ValueError(
            f"shape={grid} does not match size={window}. Give one length a grid axis, and leave "
            "out the channels: they come from the window."
        )
    if min(grid) < 1 or math.prod(grid) > MAX_CELLS:
        raise ValueError(f"A grid has from 1 to 2**30 cells, but this one has the shape {grid}.")
    return grid


def _named_leaves(tree: PyTree, root: str) -> list[tuple[str, Any]]:
    """The arrays of a struct, each with its path."""
    leaves, treedef = flatten(tree, name=root)
    return [(root + keystr(path), x) for path, x in zip(treedef.paths, leaves, strict=True)]


def _check_grids(fun: Callable[..., PyTree], grids: Sequence[PyTree], window: Shape) -> Shape:
    """The shape that all the grids have, without their channels."""
    leaves = [
        leaf for i, x in enumerate(grids, 2) for leaf in _named_leaves(x, argument_name(fun, i))
    ]
    if not leaves:
        raise TypeError(
            f"{function_name(fun)} got no grid. Call it as {function_name(fun)}(shared, particles, "
            "grid, at=corners), with None if nothing is shared."
        )
    first, shape = leaves[0][0], jnp.shape(leaves[0][1])[: len(window)]
    for name, x in leaves:
        if jnp.ndim(x) < len(window):
            raise ValueError(
                f"{name} is {describe(x)}, which has too few axes to be a grid for size={window}. "
                "Give one size a grid axis, and pass what is not a grid in the first argument."
            )
        if x.shape[: len(window)] != shape:
            raise ValueError(
                f"{name} is on the grid {x.shape[: len(window)]}, but {first} is on {shape}. Put "
                "all on one grid, with grid axes first and channels last."
            )
    return _check_shape(shape, window)


def _check_corners(at: Any, ndim: int) -> Array:
    if not hasattr(at, "dtype"):
        raise TypeError(
            f"`at` is {describe(at)}. Pass an integer array of shape (particles, {ndim})."
        )
    if not jnp.issubdtype(at.dtype, jnp.integer):
        raise TypeError(
            f"`at` is {describe(at)}, but a corner is the integer position of a window's first "
            "cell. Round it down yourself, as in at=jnp.floor(x).astype(int)."
        )
    if at.ndim != 2 or at.shape[1] != ndim:
        fix = "at[:, None]" if at.ndim == ndim == 1 else f"at.reshape(-1, {ndim})"
        raise ValueError(
            f"`at` has the shape {at.shape}, but must have the shape (particles, {ndim}): one row "
            f"a particle, and one column a grid axis. Try {fix}, a transpose, or vmap for a batch."
        )
    return jnp.asarray(at)


def _check_particles(particles: PyTree, root: str, count: int) -> None:
    for name, x in _named_leaves(particles, root):
        if jnp.shape(x)[:1] != (count,):
            raise ValueError(
                f"{name} is {describe(x)}, but `at` has corners for {count} particles. Give each "
                f"array of {root} a first axis of {count}, and pass what all particles share in "
                "the first argument."
            )


def _check_signature(fun: Callable[..., PyTree], count: int) -> None:
    try:
        inspect.signature(fun, follow_wrapped=False).bind(*[None] * count)
    except ValueError:  # It has no signature.
        pass
    except TypeError as error:
        raise TypeError(
            f"{function_name(fun)} does not fit a call with {count} arguments: {error}. It takes "
            "what all particles share, even if that is None, then one particle, and then, for "
            "from_grid, one window a grid."
        ) from None


def _check_windows(fun: Callable[..., PyTree], traced: Traced, window: Shape) -> None:
    """Each leaf of what a `to_grid` function gives must be a window of numbers."""
    advice = f"Return arrays whose first axes are {window}, with any channels after them."
    if not traced.jaxpr.out_avals:
        raise TypeError(f"{function_name(fun)} returns no array, so no window. {advice}")
    for path, aval in zip(traced.out.paths, traced.jaxpr.out_avals, strict=True):
        name = f"The result{keystr(path)} of {function_name(fun)}"
        if aval.shape[: len(window)] != window:
            raise ValueError(
                f"{name} has the shape {aval.shape}, so it is not a window of size={window}. "
                + advice
            )
        if not jnp.issubdtype(aval.dtype, jnp.number):
            raise TypeError(
                f"{name} has the dtype {aval.dtype}, so its windows cannot be summed. Cast it to "
                "an integer or float dtype."
            )


def _transfer(
    fun: Callable[..., PyTree], options: _Options, args: Sequence[PyTree], at: Any, grid: Shape
) -> PyTree:
    """Run `fun` for each particle. With grids among the `args` it reads; without, it adds."""
    corners = _check_corners(at, len(grid))
    _check_particles(args[1], argument_name(fun, 1), len(corners))
    _check_signature(fun, len(args))
    traced, leaves, roles = _trace_particle(fun, args, options.window)
    result = Role.PARTICLE if args[2:] else Role.GRID
    if result is Role.GRID:
        _check_windows(fun, traced, options.window)
    check_indices(traced.jaxpr, traced.closure, len(traced.jaxpr.in_avals) - roles.count(Role.GRID))
    jaxpr, closure = with_constants(traced.jaxpr, traced.closure)
    roles = [Role.SHARED] * len(closure) + roles
    outputs = (result,) * len(traced.jaxpr.out_avals)
    spec = Transfer(jaxpr, tuple(roles), outputs, grid=grid, **vars(options))
    operands = harmonize([corners, *closure, *leaves])
    return traced.out.unflatten(transfer_p.bind(*operands, spec=spec))


def _trace_particle(
    fun: Callable[..., PyTree], args: Sequence[PyTree], window: Shape
) -> tuple[Traced, list[Any], list[Role]]:
    """The function of one particle, the leaves of its arguments, and the role of each."""

    def name(path: Any) -> str:
        return argument_name(fun, path[0].idx) + keystr(path[1:]) if path else "the arguments"

    def seen(x: Any, role: Role) -> jax.ShapeDtypeStruct:
        if role is Role.SHARED:
            return abstract(x)
        return abstract(
            x, x.shape[1:] if role is Role.PARTICLE else window + x.shape[len(window) :]
        )

    leaves, treedefs, roles = [], [], []
    for i, arg in enumerate(args):
        own, treedef = flatten(arg, name=argument_name(fun, i))
        treedef.check_static(argument_name(fun, i), hashable=False)
        leaves.append(own)
        treedefs.append(treedef)
        roles.append((Role.SHARED, Role.PARTICLE, Role.GRID)[min(i, 2)])

    def flat(*leaves: list[Any]) -> PyTree:
        structs = [treedef.unflatten(own) for treedef, own in zip(treedefs, leaves, strict=True)]
        with refuse_changes(structs, name, f"The particle function {function_name(fun)}"):
            return fun(*structs)

    groups = list(zip(leaves, roles, strict=True))
    try:
        traced = trace_without_mesh(flat, *([seen(x, role) for x in own] for own, role in groups))
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{function_name(fun)} needs the value of an array in Python (in an `if`, `and`, "
            "`max`, `float` or the like), but one trace must serve all particles. Use "
            "jnp.where(condition, a, b), `&`, jnp.maximum and other jax.numpy functions."
        ) from error
    if traced.jaxpr.effects:
        raise TypeError(
            f"{function_name(fun)} has a side effect (a debug print, an io_callback or a write to "
            "a ref), but particles run in no set order, and again going back. Return the value."
        )
    return traced, [x for own in leaves for x in own], [role for own, role in groups for _ in own]
