"""`jit` over structs: its options, and the function that it returns.

The cache of compiled programs is in `_compiler.py`.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload

import jax

from functad.core import wraps
from functad.transforms._bound import BoundState
from functad.transforms._compiler import (
    Arguments,
    Compiler,
    Flat,
    Prepared,
    Variant,
    positions,
    shared_compiler,
)
from functad.transforms._groups import Grouping
from functad.transforms._mesh import with_auto_axes
from functad.transforms._static import (
    Argnames,
    Argnums,
    Chosen,
    hold_static,
    insert_static,
    only_static,
    release_static,
)
from functad.tree import Changes, PyTree, Treedef, flatten, node_of

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Jitted(Protocol[P, R]):
    """What `jit` returns."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    def eval_shape(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    def trace(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Traced: ...
    def clear_cache(self) -> None: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Jitted[P, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...


@overload
def jit(f: Callable[P, R], **options: Any) -> Jitted[P, R]: ...
@overload
def jit(f: None = None, **options: Any) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(  # pyright: ignore[reportInconsistentOverload]
    f: Callable[..., Any] | None = None,
    *,
    donate_argnums: Argnums = (),
    donate_argnames: Argnames = None,
    static_argnums: Argnums = None,
    static_argnames: Argnames = None,
    in_shardings: PyTree = None,
    out_shardings: PyTree = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: dict[str, object] | None = None,
) -> Any:
    """Compile a function of structs. Without `f`, return a decorator.

    Arrays and Python floats are traced. Integers, bools, strings, enums, functions, other objects
    and static fields select the compiled program, so each new value compiles again, as does a
    change to an object's attributes. After 8 compiles a `RecompileWarning` says which value keeps
    changing. The result has `.lower`, `.eval_shape` and `.clear_cache`, as that of `jax.jit` has.
    Its `.trace`, which `jax.export` calls, is JAX's own and takes pytrees.

    Args:
        f: The function.
        donate_argnums: Arguments whose arrays may be overwritten, and must not be used afterwards.
        donate_argnames: The same, by name.
        static_argnums: Arguments that are static as a whole, floats included. They must be
            hashable.
        static_argnames: The same, by name.
        in_shardings: One sharding, or a struct of them shaped as the top of the tuple of positional
            arguments that are not static. `None` leaves the choice to JAX.
        out_shardings: The same, for the result.
        keep_unused: As for `jax.jit`.
        inline: As for `jax.jit`.
        compiler_options: As for `jax.jit`.

    >>> fd.jit(lambda p: p["w"] ** p["n"])({"w": 3.0, "n": 2}).item()
    9.0
    """

    def decorate(f: Callable[..., Any]) -> Any:
        if not callable(f):
            raise TypeError(f"fd.jit takes a function, but got {f!r}.")
        options = _Options(
            static=Chosen.of(f, static_argnums, static_argnames, "static"),
            donated=Chosen.of(f, donate_argnums, donate_argnames, "donate"),
            in_shardings=in_shardings,
            out_shardings=out_shardings,
            for_jax={"keep_unused": keep_unused, "compiler_options": compiler_options}
            | ({"inline": inline} if inline else {}),
        )
        if options.static.overlaps(options.donated):
            raise ValueError("An argument is both static and donated. Name it in only one option.")
        wrapped = compiled_function(f, shared_compiler(_JitCompiler, f, options))
        wrapped.trace = functools.partial(_trace_with_jax, f, options)
        return wrapped

    return decorate if f is None else decorate(f)


class _Options(NamedTuple):
    static: Chosen
    donated: Chosen
    in_shardings: PyTree
    out_shardings: PyTree
    for_jax: dict[str, Any]


def _is_sharding(x: object) -> bool:
    return node_of(x) is None


class _JitCompiler(Compiler):
    """Turns options that are given for arguments and structs into options for their leaves."""

    def __init__(self, function: Callable[[], Any], bound: BoundState, options: _Options) -> None:
        super().__init__(function, bound)
        self.options = options

    def prepare(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Prepared:
        if self.options.static.any:
            args, kwargs = hold_static(self.options.static, args, kwargs)
        return super().prepare(args, kwargs)

    def apply(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        return super().apply(*release_static(args, kwargs))

    def compile(self, flat: Flat, treedef: Treedef, leaves: list[Any], arguments: Arguments) -> Any:
        options = dict(self.options.for_jax)
        donated = self._donated(treedef, leaves, arguments) if self.options.donated.any else ()
        if self.options.in_shardings is not None:
            options["in_shardings"] = self._in_shardings(treedef, arguments)
        if self.options.out_shardings is not None:
            grouping = Grouping(self.options.out_shardings, _is_sharding, "out_shardings")
            options["out_shardings"] = (grouping.labels, None), None
            flat = _with_grouped_result(flat, grouping)
        return jax.jit(flat, donate_argnums=positions(donated), **options), donated

    def finish(self, call: Prepared, out: tuple[Any, Changes | None]) -> PyTree:
        if self.options.out_shardings is not None:
            out = Grouping.join(*out[0]), out[1]
        return super().finish(call, out)

    def _donated(self, treedef: Treedef, leaves: list[Any], arguments: Arguments) -> list[bool]:
        marks = self.options.donated.flags(*arguments)
        donated = treedef.flatten_up_to(marks, "", lambda x: isinstance(x, bool))
        # An NNX variable is listed once, though an argument that is not donated may hold it too.
        everywhere, unshared = flatten(arguments, share=False)
        marked = unshared.flatten_up_to(marks, "", lambda x: isinstance(x, bool))
        if len(everywhere) == len(leaves):
            return donated
        kept = {id(x) for x, given in zip(everywhere, marked, strict=True) if not given}
        return [given and id(x) not in kept for x, given in zip(leaves, donated, strict=True)]

    def _in_shardings(self, treedef: Treedef, arguments: Arguments) -> tuple[object, ...]:
        """One sharding for each leaf."""
        static, _ = self.options.static.flags(*arguments)
        count = static.count(False)
        given = self.options.in_shardings
        given = [given] * count if _is_sharding(given) else given
        if not isinstance(given, tuple | list) or len(given) != count:
            raise ValueError(
                f"in_shardings is {given!r}, but the call has {count} positional arguments that "
                "are not static. Give one sharding for all, or a tuple with one entry an argument."
            )
        next_given = iter(given).__next__
        by_argument = tuple(None if flag else next_given() for flag in static)

        def name(path: tuple) -> str:
            return f"in_shardings for {self.name(path)}"

        return tuple(treedef.flatten_up_to((by_argument, None), name, _is_sharding))


def _with_grouped_result(flat: Flat, grouping: Grouping) -> Callable[..., Any]:
    @functools.wraps(flat)
    def grouped(*leaves: jax.Array) -> tuple[Any, Changes | None]:
        result, changes = flat(*leaves)
        return grouping.split(result), changes

    return grouped


def _trace_with_jax(
    f: Callable[..., Any], options: _Options, /, *args: PyTree, **kwargs: PyTree
) -> jax.stages.Traced:
    """What `jax.export` stores must take and return pytrees, so this is JAX's `jit` throughout."""
    shardings = {"in_shardings": options.in_shardings, "out_shardings": options.out_shardings}
    jitted = jax.jit(
        f,
        static_argnums=options.static.numbers,
        static_argnames=options.static.names,
        donate_argnums=options.donated.numbers,
        donate_argnames=options.donated.names,
        **{name: value for name, value in shardings.items() if value is not None},
        **options.for_jax,
    )
    return jitted.trace(*args, **kwargs)


def compiled_function(f: Callable[..., Any], compiler: Compiler) -> Any:
    """A function that looks like `f` and runs through `compiler`, with JAX's further methods."""

    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call = compiler.prepare(args, kwargs)
        return compiler.finish(call, call.variant.jitted(*call.inputs))

    def lower(*args: PyTree, **kwargs: PyTree) -> _Stage:
        call = compiler.prepare(args, kwargs)
        lowered = call.variant.jitted.lower(*call.inputs)
        return _Stage(lowered, f, compiler, call.variant, only_static(*call.arguments))

    @wraps(f)  # It also keeps `f` alive, which the compiler may hold only weakly.
    def eval_shape(*args: PyTree, **kwargs: PyTree) -> PyTree:
        call = compiler.prepare(args, kwargs)
        result, _ = call.variant.jitted.eval_shape(*call.inputs)
        return compiler.finish(call, (result, None))

    function: Any = with_auto_axes(wraps(f)(wrapped))
    if isinstance(f, types.FunctionType):
        vars(function).update(vars(f))
    function.__wrapped__ = f
    function.lower = with_auto_axes(lower)
    function.eval_shape = with_auto_axes(eval_shape)
    function.clear_cache = compiler.clear
    return function


@dataclasses.dataclass(frozen=True)
class _Stage:
    """JAX's `Lowered`, and then its `Compiled`, which here is called with structs."""

    stage: Any
    function: Callable[..., Any]  # Kept alive, since the compiler may hold it only weakly.
    compiler: Compiler
    variant: Variant
    static: Arguments  # The arguments that `static_argnums` or `static_argnames` chose.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        return dataclasses.replace(self, stage=self.stage.compile(*args, **kwargs))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = self.compiler.prepare(*insert_static(self.static, args, kwargs))
        if call.variant is not self.variant:
            raise TypeError(
                "The arguments' structure or static leaves differ from those that this program "
                "was compiled for. Lower it again, or call the function itself."
            )
        return self.compiler.finish(call, self.stage(*call.inputs))
