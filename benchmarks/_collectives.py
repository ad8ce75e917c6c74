"""Read what a compiled program exchanges between devices, from its HLO text."""

import math
import re
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
# An asynchronous pair is counted at its "-done", whose result holds no copy of the operand.
_LINE = re.compile(rf"= (\(.*?\)|\S+) ({_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[int, ...]]
    nbytes: int  # Of the result, on each device.


def collectives(compiled) -> list[Collective]:
    """The collectives of `f.lower(...).compile()`. One inside a loop is listed once."""
    found = []
    for result, kind in _LINE.findall(compiled.as_text()):
        arrays = [
            (tuple(int(n) for n in dims.split(",") if n), int(bits or 8))
            for _, bits, dims in _ARRAY.findall(result)
        ]
        nbytes = sum(math.prod(shape) * bits // 8 for shape, bits in arrays)
        found.append(Collective(kind, [shape for shape, _ in arrays], nbytes))
    return found


def exchanged_bytes(compiled) -> int:
    """The bytes that the collectives deliver to each device."""
    return sum(c.nbytes for c in collectives(compiled))


def device_bytes(compiled) -> int:
    """Each device's memory: arguments, temporaries, and the results that reuse no argument."""
    m = compiled.memory_analysis()
    results = m.output_size_in_bytes - m.alias_size_in_bytes
    return m.argument_size_in_bytes + m.temp_size_in_bytes + results
