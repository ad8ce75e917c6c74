"""The attributes that a bound method, a callable object or a partial reads from its own objects.

`fd.jit(model.loss)` bakes `model.gain` into the program, so it must compile again when that
changes. But such an object is often a whole trainer, whose step count and parameters change at each
call, so comparing all of it would compile for ever. Python has no hook that reports which
attributes a call reads. So this module looks in the bytecode for `self.a.b`, and follows it into
further methods and properties. It misses a read that goes through a plain function or `getattr`.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from functad.tree import Fact, Fingerprint, facts, is_library, node_of

_ABSENT = object()


class _Read(NamedTuple):
    """`owner.name` is read. Unless `whole`, only further attributes of its value are."""

    owner: object
    name: str
    whole: bool
    path: str

    def value(self) -> object:
        value = getattr(self.owner, self.name, None)
        # The next read has this value as its owner, and so keeps its id from being used again.
        return value if self.whole else id(value)


class BoundState:
    """Follows the state that `fun` reads from the objects that it is bound to."""

    def __init__(self, fun: Callable[..., object]) -> None:
        self._fun = fun
        self._reads = _Search(fun).reads
        self._last = self._fingerprint()

    def __bool__(self) -> bool:
        return bool(self._reads)

    def now(self) -> Fingerprint:
        """Equal at two times if `fun` would read the same values."""
        if self._fingerprint() != self._last:
            # An attribute may now hold another object, whose own attributes are read.
            self._reads = _Search(self._fun).reads
            self._last = self._fingerprint()
        return self._last

    def _fingerprint(self) -> Fingerprint:
        owners = _Alive([read.owner for read in self._reads])
        return Fingerprint([owners, *(read.value() for read in self._reads)])

    def facts(self) -> dict[str, Fact]:
        """The same state by path, to say what has changed."""
        found = ((read.path, facts(read.value())) for read in self._reads if read.whole)
        return {path + inside: fact for path, parts in found for inside, fact in parts.items()}


class _Alive:
    """Keeps objects alive for as long as a fingerprint holds their ids."""

    def __init__(self, objects: list[object]) -> None:
        self.objects = objects

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alive)

    def __hash__(self) -> int:
        return 0


class _Search:
    """Finds the `reads` of a callable, without running any of the user's code."""

    def __init__(self, fun: Callable[..., object]) -> None:
        self.reads: list[_Read] = []
        self._seen: set[tuple[int, object]] = set()
        self._follow_call(fun, "self")

    def _is_new(self, owner: object, what: object) -> bool:
        new = (id(owner), what) not in self._seen
        self._seen.add((id(owner), what))
        return new

    def _follow_call(self, fun: object, path: str) -> None:
        while isinstance(fun, types.FunctionType) and hasattr(fun, "__wrapped__"):
            fun = fun.__wrapped__  # type: ignore
        if isinstance(fun, types.MethodType):
            self._follow_method(fun.__func__, fun.__self__, path)
        elif isinstance(fun, functools.partial):
            self._follow_call(fun.func, path)
            if any(map(_has_attributes, (*fun.args, *fun.keywords.values()))):
                self.reads += [_Read(fun, part, True, part) for part in ("args", "keywords")]
        elif _has_attributes(fun):
            self._follow_method(type(fun).__call__, fun, path)

    def _follow_method(self, function: object, owner: object, path: str) -> None:
        code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore
        if code and code.co_argcount and _has_attributes(owner) and self._is_new(owner, code):
            for chain in _attribute_chains(code, code.co_varnames[0]):
                self._follow_chain(owner, chain, path)

    def _follow_chain(self, owner: object, chain: Sequence[str], path: str) -> None:
        for name, further in itertools.zip_longest(chain, chain[1:]):
            on_class = inspect.getattr_static(type(owner), name, None)
            if isinstance(on_class, property):
                return self._follow_method(on_class.fget, owner, path)
            value = inspect.getattr_static(owner, name, _ABSENT)
            if isinstance(value, types.MemberDescriptorType):  # A slot.
                value = getattr(owner, name, None)
            elif value is on_class and hasattr(type(value), "__get__"):
                return self._follow_method(value, owner, path)
            if value is _ABSENT:
                return None
            path = f"{path}.{name}"
            # Of an ordinary object, only the attributes that are used count.
            partly = _has_attributes(value) and (further or callable(value)) and not node_of(value)
            if self._is_new(owner, (name, bool(partly))):
                self.reads.append(_Read(owner, name, not partly, path))
            if not partly:
                return None
            owner = value
        return self._follow_call(owner, path)


def _has_attributes(x: object) -> bool:
    """Whether this is an object of the user's, or a namespace, whose attributes may be set."""
    if isinstance(x, type):
        return not is_library(x)
    frozen = getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False)
    settable = not is_library(type(x)) or (hasattr(x, "__dict__") and type(x).__hash__ is None)
    return settable and not frozen


def _attribute_chains(code: types.CodeType, variable: str) -> Iterator[list[str]]:
    """`["a", "b"]` for each `variable.a.b` in the code, or in a function defined inside it."""
    chain = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if chain is not None and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
            continue
        if chain:
            yield chain
        # From Python 3.13, one instruction may load two variables. The last is on top.
        loaded = instruction.argval
        loaded = loaded[-1] if isinstance(loaded, tuple) and loaded else loaded
        is_variable = "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
        chain = [] if is_variable and loaded == variable else None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and variable in constant.co_freevars:
            yield from _attribute_chains(constant, variable)
