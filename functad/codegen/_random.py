"""JAX's default random numbers, Threefry-2x32 (Salmon et al., SC 2011), with the same bits.

In an array of nodes, a key is one entry: a `Key` with its two words.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry_prng_impl

from functad.codegen._graph import Graph, Node, array
from functad.codegen._values import Value, check_size, dense

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)

Run = Callable[..., list[Value]]


@dataclasses.dataclass(frozen=True)
class Key:
    words: np.ndarray


def is_key(dtype: Any) -> bool:
    return str(dtype) == "key<fry>"


def threefry(k0: Node, k1: Node, x: Node, y: Node) -> tuple[Node, Node]:
    keys = k0, k1, k0.apply("xor", k1).apply("xor", _PARITY)
    x, y = x + k0, y + k1
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            x += y
            y = (y.apply("shift_left", bits) | y.apply("shift_right_logical", 32 - bits)).apply(
                "xor", x
            )
        x, y = x + keys[step % 3], y + keys[(step + 1) % 3] + step
    return x, y


def _threefry(graph: Graph, eqn: Any, run: Run, args: list[Value]) -> list[Any]:
    return list(np.frompyfunc(threefry, 4, 2)(*map(dense, args)))


def _counters(graph: Graph, eqn: Any, run: Run, args: list[Value]) -> list[np.ndarray]:
    """The high and the low word of each entry's position."""
    aval = eqn.outvars[0].aval
    check_size(aval.shape)
    low = array((graph.const(i, aval.dtype) for i in range(aval.size)), aval.shape)
    return [np.full(aval.shape, graph.const(0, aval.dtype), object), low]


def _keys(words: np.ndarray) -> np.ndarray:
    return np.fromiter(map(Key, words.reshape(-1, 2)), object).reshape(words.shape[:-1])


def _unwrap(graph: Graph, eqn: Any, run: Run, args: list[Value]) -> np.ndarray:
    return np.stack([key.words for key in dense(args[0]).flat])


def _for_each(name: str, *options: str) -> Callable[..., np.ndarray]:
    """A rule that applies JAX's own function of this name to each key, or each seed."""

    def rule(graph: Graph, eqn: Any, run: Run, args: list[Value]) -> np.ndarray:
        function = getattr(threefry_prng_impl, name)
        static = [eqn.params[option] for option in options]
        types = [
            _WORDS if is_key(v.aval.dtype) else jax.ShapeDtypeStruct((), v.aval.dtype)
            for v in eqn.invars
        ]
        jaxpr = jax.make_jaxpr(lambda *xs: function(*xs, *static))(*types)
        results = [
            dense(run(jaxpr, [x.words if isinstance(x, Key) else array([x], ()) for x in entry])[0])
            for entry in np.broadcast(*map(dense, args))
        ]
        return _keys(np.stack(results)) if is_key(eqn.outvars[0].aval.dtype) else np.stack(results)

    return rule


RULES: dict[str, Callable[..., Any]] = {
    "threefry2x32": _threefry,
    "iota_2x32_shape": _counters,
    "random_wrap": lambda graph, eqn, run, args: _keys(dense(args[0])),
    "random_unwrap": _unwrap,
    "random_seed": _for_each("seed"),
    "random_fold_in": _for_each("fold_in"),
    "random_split": _for_each("split", "shape"),
    "random_bits": _for_each("random_bits", "bit_width", "shape"),
}
