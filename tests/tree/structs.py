"""One of each kind of struct, each holding the float `w` = 1.5 somewhere."""

import collections
import dataclasses
import enum
import functools
import types
import typing

import chex
import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp

import functad as fd


class Colour(enum.Enum):
    RED = "r"
    BLUE = "b"


@dataclasses.dataclass
class Plain:
    w: typing.Any


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Strict:
    w: float
    colour: Colour = Colour.RED


@dataclasses.dataclass
class Child(Plain):
    n: int = 3
    rate: float = fd.static_field(default=0.5)


@dataclasses.dataclass
class Late:
    unset: float = dataclasses.field(init=False, compare=False, repr=False)
    w: float = dataclasses.field(init=False, default=1.5)


@dataclasses.dataclass
class Undeclared:
    def __post_init__(self):
        self.w = 1.5


@dataclasses.dataclass
class Cached:
    root: float

    @functools.cached_property
    def w(self):
        return self.root * 1.0


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["rate"])
@dataclasses.dataclass
class Registered:
    w: float
    rate: float = 0.5


@flax.struct.dataclass
class Flax:
    w: float
    rate: float = fd.static_field(default=0.5)


@chex.dataclass
class Chex:
    w: float
    rate: float = fd.static_field(default=0.5)


class Module(eqx.Module):
    w: jax.Array
    rate: float = eqx.field(static=True, default=0.5)


class Named(typing.NamedTuple):
    w: float
    label: str = "a"


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, w):
        self.w = w

    def tree_flatten(self):
        return [self.w], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def _cached():
    struct = Cached(1.5)
    assert struct.w == 1.5
    return struct


_w = lambda s: s.w
STRUCTS = {
    "dataclass": (Plain(1.5), _w),
    "frozen slots kw_only": (Strict(w=1.5), _w),
    "inherited": (Child(1.5), _w),
    "init=False": (Late(), _w),
    "set in post_init": (Undeclared(), _w),
    "cached_property": (_cached(), _w),
    "registered": (Registered(1.5), _w),
    "flax": (Flax(1.5), _w),
    "chex": (Chex(w=1.5), _w),
    "equinox": (Module(jnp.float32(1.5)), _w),
    "namedtuple": (Named(1.5), _w),
    "custom node": (Custom(Plain(1.5)), lambda s: s.w.w),
    "namespace": (types.SimpleNamespace(w=1.5, f=jnp.sin), _w),
    "enum keys": ({Colour.BLUE: None, Colour.RED: [1.5]}, lambda s: s[Colour.RED][0]),
    "ordered": (collections.OrderedDict(z=(), w=1.5), lambda s: s["w"]),
    "defaultdict": (collections.defaultdict(list, z=1, w=1.5), lambda s: s["w"]),
    "wrapped": (fd.tree.wrap(Plain(1.5)), lambda s: fd.tree.unwrap(s).w),
}
