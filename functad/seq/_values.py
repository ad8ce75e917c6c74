"""What enums, unions and strings become when packed.

Each class here holds arrays. With a first axis it is a column, and without one it is the single
element that the function of a `seq.map` sees. Which Python value it stands for is not known while
tracing, so using it as one raises an error that says what to do instead.

The names of the fields are the keys that `fd.tree.to_dict` stores, and so never change.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from functad.seq._casts import as_array
from functad.seq._hints import field_hints, is_record
from functad.tree import LAYOUT_FIELD, PyTree, describe, flatten, static_field

_BINARY = "add sub mul truediv floordiv mod pow matmul and or"
_OTHERS = "neg abs lt le gt ge bool int float index"


class Opaque:
    """Stands for a Python value that is not known while tracing."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `array + opaque` to our `__radd__`.

    def _advice(self) -> str:
        raise NotImplementedError

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self._advice())

    def __getattr__(self, name: str) -> Any:
        raise _Refusal(name if name.startswith("_") else f"Cannot read .{name}. {self._advice()}")


class _Refusal(TypeError, AttributeError):
    """A `TypeError` to the user, and a plain no to `hasattr`."""


for _name in (*(side + op for op in _BINARY.split() for side in ("", "r")), *_OTHERS.split()):
    setattr(Opaque, f"__{_name}__", Opaque._refuse)


class OpaqueList(Opaque):
    """The base of `Ragged`, by which the modules that `Ragged` is built on can know one."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Code(Opaque):
    """An enum member, by its position in the order of definition."""

    code: jax.Array = dataclasses.field(metadata=LAYOUT_FIELD)
    cls: Any
    """The enum. In a gradient it is `None`, as all static leaves are."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Code) and other.cls is self.cls:
            return jnp.equal(self.code, other.code)
        # The rest goes by Python's own ==, so that an IntEnum or StrEnum equals its value.
        if isinstance(other, Code):
            table = jnp.array([[a == b for b in other.cls] for a in self.cls])
            return table[self.code, other.code]
        if hasattr(other, "dtype"):
            return self.value == other if issubclass(self.cls, int | float) else self._refuse()
        hits = [i for i, member in enumerate(self.cls) if member == other]
        return jnp.equal(self.code, hits[0] if hits else -1)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __hash__(self) -> int:
        self._refuse()

    @property
    def value(self) -> jax.Array:
        values = np.array([member.value for member in self.cls], object)
        if not all(isinstance(x, int | float) for x in values.flat):
            self._refuse()
        table = as_array(np.array(values.tolist()), f"The enum {self.cls.__name__}")
        return jnp.take(table, self.code, axis=0)

    def _advice(self) -> str:
        return (
            f"This {getattr(self.cls, '__name__', 'enum')} comes from a packed list, so it is not "
            "known while tracing. Use fd.match, fd.one_hot, fd.ordinal, or == with jnp.where."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Tagged(Opaque):
    """A union. It has a value for each of its `classes`, and `tag` says which one counts."""

    tag: jax.Array = dataclasses.field(metadata=LAYOUT_FIELD)
    cases: tuple[PyTree, ...]
    classes: tuple[type, ...] = static_field()

    __hash__ = __iter__ = __len__ = __getitem__ = Opaque._refuse  # type: ignore

    def __eq__(self, other: object) -> Any:
        """Only an optional enum, or a union of enums, can be compared."""
        only_enums = all(case is None or isinstance(case, Code) for case in self.cases)
        if not (only_enums and isinstance(other, enum.Enum)):
            self._refuse()
        hits = [(self.tag == i) & (case == other) for i, case in enumerate(self.cases)]
        return jnp.any(jnp.stack(hits), axis=0)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __getattr__(self, name: str) -> Any:
        # `hasattr` must not say no where the answer depends on the case.
        if not name.startswith("_") and any(
            is_record(cls) and (hasattr(cls, name) or name in field_hints(cls))
            for cls in vars(self).get("classes", ())
        ):
            self._refuse()
        return super().__getattr__(name)

    def _advice(self) -> str:
        union = " | ".join("None" if c is type(None) else c.__name__ for c in self.classes)
        return (
            f"This value is a packed {union}, and which it is is not known while tracing. "
            "Take it apart with fd.match(value, {case: function, ...})."
        )


_FILL = b"\xff"  # Never part of UTF-8.


@dataclasses.dataclass(frozen=True, eq=False)
class Text(Opaque):
    """A string as a row of bytes. Were it static, each batch's strings would compile anew."""

    utf8: ArrayLike = dataclasses.field(metadata=LAYOUT_FIELD)
    cls: type | None = str
    """`None` in a gradient."""

    __eq__ = __ne__ = __hash__ = __iter__ = __len__ = Opaque._refuse  # type: ignore
    __getitem__ = __contains__ = __format__ = __str__ = Opaque._refuse

    @staticmethod
    def encode(strings: Sequence[str]) -> "Text":
        encoded = [s.encode(errors="surrogatepass") for s in strings]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return Text.from_bytes(np.frombuffer(b"".join(encoded), np.uint8), lengths)

    @staticmethod
    def from_bytes(utf8: np.ndarray, lengths: np.ndarray) -> "Text":
        """The column of strings that lie end to end in `utf8`."""
        # A power of two, so that few widths occur.
        width = 1 << (int(lengths.max(initial=16)) - 1).bit_length()
        rows = np.full((len(lengths), width), _FILL[0], np.uint8)
        rows[np.arange(width) < lengths[:, None]] = utf8
        return Text(rows)

    def widened(self, width: int) -> "Text":
        """The same column of strings, in rows of `width` bytes."""
        xp = np if isinstance(self.utf8, np.ndarray) else jnp
        more = width - np.shape(self.utf8)[1]
        return Text(xp.pad(self.utf8, ((0, 0), (0, more)), constant_values=_FILL[0]))

    def decode(self, count: int) -> list[str]:
        rows = np.asarray(self.utf8)[:count]
        return [row.tobytes().rstrip(_FILL).decode(errors="surrogatepass") for row in rows]

    def _advice(self) -> str:
        return (
            "A string in a packed list only rides along for fd.unpack, and traced code cannot read "
            "it. Hold an enum or an integer in its place."
        )


@functools.cache
def positions_of(cls: type[enum.Enum]) -> dict[str | None, int]:
    return {member.name: i for i, member in enumerate(cls)}


def ordinal(member: enum.Enum | Code) -> Any:
    """Return an enum member's position in the order of definition, whatever its value.

    >>> import enum
    >>> Bond = enum.Enum("Bond", {"SINGLE": 1, "DOUBLE": 2, "AROMATIC": 12})
    >>> fd.ordinal(Bond.AROMATIC)
    2
    """
    if isinstance(member, Code):
        return member.code
    if isinstance(member, Tagged):
        member._refuse()
    if not isinstance(member, enum.Enum):
        raise TypeError(
            f"Expected an enum member, but got {describe(member)}. For an integer, use "
            "jax.nn.one_hot or the integer itself; for a list of members, use seq.map."
        )
    if member.name not in positions_of(type(member)):
        raise ValueError(
            f"{member!r} is not a single member of its enum, so it has no position. "
            "Hold one bool for each flag."
        )
    return positions_of(type(member))[member.name]


def one_hot(member: enum.Enum | Code, dtype: DTypeLike = float) -> jax.Array:
    """Return a vector with one entry for each member of the enum: 1 for this one, else 0.

    >>> import enum
    >>> Bond = enum.Enum("Bond", {"SINGLE": 1, "DOUBLE": 2, "AROMATIC": 12})
    >>> fd.one_hot(Bond.DOUBLE).tolist()
    [0.0, 1.0, 0.0]
    """
    code = ordinal(member)
    cls = member.cls if isinstance(member, Code) else type(member)
    return jax.nn.one_hot(code, len(cls), dtype=dtype)


def lift(tree: PyTree, name: str = "A value") -> PyTree:
    """Make Python numbers arrays, and enum members codes, so that they can differ by element."""
    leaves, treedef = flatten(tree, lambda x: isinstance(x, int | enum.Enum))

    def lifted(x: ArrayLike | enum.Enum) -> jax.Array | Code:
        if isinstance(x, enum.Enum):
            return Code(as_array(np.int32(ordinal(x)), name), type(x))
        return as_array(x, name)

    return treedef.unflatten(map(lifted, leaves))
