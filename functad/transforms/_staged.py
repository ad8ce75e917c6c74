"""`checkpoint` and `eval_shape` over structs. Both trace their function, as `jit` does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import jax

from functad.core import call_naming, wraps
from functad.transforms._bound import BoundState
from functad.transforms._compiler import (
    Arguments,
    Compiler,
    Flat,
    call_on_copies,
    name_after,
    shared_compiler,
)
from functad.transforms._static import Argnames, Argnums, Chosen, hold_static, release_static
from functad.tree import (
    Changes,
    PyTree,
    Treedef,
    Wrapped,
    flatten,
    node_of,
    unwrap,
)

P = ParamSpec("P")
R = TypeVar("R")


@overload
def checkpoint(f: Callable[P, R], **options: Any) -> Callable[P, R]: ...
@overload
def checkpoint(f: None = None, **options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def checkpoint(  # pyright: ignore[reportInconsistentOverload]
    f: Callable[..., PyTree] | None = None,
    *,
    prevent_cse: bool | Sequence[bool] = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: Argnums = (),
    static_argnames: Argnames = (),
) -> Any:
    """Make a function whose intermediates are computed again in the backward pass, and not stored.

    It is `jax.checkpoint` over structs: arrays and Python floats are traced, as under `fd.jit`.
    Without `f`, it returns a decorator.

    Args:
        f: The function.
        prevent_cse: Keep the compiler from merging the two computations. It can be off inside a
            `scan`. A tuple has one entry for each positional argument that is not static.
        policy: Says which intermediates to store after all: see `jax.checkpoint_policies`.
        static_argnums: Arguments that reach `f` untouched.
        static_argnames: The same, by name.

    >>> float(fd.grad(fd.checkpoint(lambda p: p["w"] ** p["n"]))({"w": 3.0, "n": 2})["w"])
    6.0
    """

    def decorate(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
        static = Chosen.of(f, static_argnums, static_argnames, "static")
        compiler = shared_compiler(_Checkpointer, f, _Options(static, prevent_cse, policy))

        @wraps(f)
        def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            call = compiler.prepare(*hold_static(static, args, kwargs))
            return compiler.finish(call, call.variant.jitted(*call.inputs))

        return wrapped

    return decorate if f is None else decorate(f)


class _Options(NamedTuple):
    static: Chosen
    prevent_cse: bool | Sequence[bool]
    policy: Callable[..., bool] | None


class _Checkpointer(Compiler):
    """With the cache of `jit`, a layer that a model applies many times is traced only once."""

    compiles = False

    def __init__(self, function: Callable[[], Any], bound: BoundState, options: _Options) -> None:
        super().__init__(function, bound)
        self._options = options

    def apply(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        return super().apply(*release_static(args, kwargs))

    def compile(self, flat: Flat, treedef: Treedef, leaves: list[Any], arguments: Arguments) -> Any:
        static, flags, policy = self._options
        if not isinstance(flags, bool):
            flags = _flags_by_leaf(flags, static.flags(*arguments)[0], treedef)
        return jax.checkpoint(flat, prevent_cse=flags, policy=policy), ()


def _flags_by_leaf(
    flags: Sequence[PyTree], is_static: Sequence[bool], treedef: Treedef
) -> tuple[bool, ...]:
    if len(flags) != is_static.count(False):
        raise ValueError(
            f"prevent_cse has {len(flags)} entries, but the call has {is_static.count(False)} "
            "positional arguments that are not static. Give one entry each, or one bool for all."
        )
    next_flag = iter(flags).__next__
    by_argument = tuple(static or next_flag() for static in is_static), True
    return tuple(treedef.flatten_up_to(by_argument, "prevent_cse", lambda x: isinstance(x, bool)))


def eval_shape(f: Callable[..., R], /, *args: PyTree, **kwargs: PyTree) -> R:
    """Return the result of `f` with a `jax.ShapeDtypeStruct` for each array, computing nothing.

    An argument's arrays may be such structs too. Static leaves are passed and returned as they are.

    >>> fd.eval_shape(lambda n: {"w": jnp.zeros((n, n)), "name": "a"}, 1000)["w"].shape
    (1000, 1000)
    """
    leaves, treedef = flatten((args, kwargs), _has_shape_and_dtype, call_naming(f))
    treedef.check_static(call_naming(f), hashable=False)

    def flat(*leaves: jax.Array) -> tuple[Wrapped, Changes | None]:
        return call_on_copies(lambda args, kwargs: f(*args, **kwargs), treedef, leaves)

    result, _ = jax.eval_shape(name_after(flat, f, treedef), *leaves)
    return unwrap(result)


def _has_shape_and_dtype(x: object) -> bool:
    """JAX takes any such object for an array here."""
    return (
        hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type) and not node_of(x)
    )
