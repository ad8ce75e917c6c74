"""Packing a million rows of nested lists: from an Arrow table, and from dataclasses."""

import dataclasses
import enum
import time

import jax
import numpy as np
import pyarrow as pa
from _harness import machine, race, table

import functad as fd

ROWS = 1_000_000
Kind = enum.Enum("Kind", "VIEW CLICK BUY")


@dataclasses.dataclass
class Event:
    kind: Kind
    price: float


@dataclasses.dataclass
class Visit:
    user: int
    events: list[Event]


def main():
    rng = np.random.default_rng(0)
    offsets = np.pad(np.cumsum(rng.geometric(1 / 4, ROWS) - 1), (1, 0))
    kinds = rng.integers(len(Kind), size=offsets[-1], dtype=np.int8)
    prices = rng.random(offsets[-1])
    names = pa.DictionaryArray.from_arrays(kinds, [kind.name for kind in Kind])
    events = pa.StructArray.from_arrays([names, prices], ["kind", "price"])
    data = pa.table({"user": np.arange(ROWS), "events": pa.ListArray.from_arrays(offsets, events)})
    (arrow,) = race({"arrow": lambda: fd.pack(data, item=Visit)}).values()

    flat = list(map(Event, map(list(Kind).__getitem__, kinds.tolist()), prices.tolist()))
    ends = offsets.tolist()
    visits = [Visit(i, flat[ends[i] : ends[i + 1]]) for i in range(ROWS)]
    start = time.perf_counter()
    expected = jax.block_until_ready(fd.pack(visits))
    objects = time.perf_counter() - start
    assert jax.tree.all(jax.tree.map(np.array_equal, fd.pack(data, item=Visit), expected))
    table(
        f"fd.pack of {ROWS:,} rows, whose lists hold {offsets[-1]:,} structs",
        ["from", "ms", "time / Arrow's"],
        [("an Arrow table", arrow * 1e3, 1.0), ("dataclasses", objects * 1e3, objects / arrow)],
    )


if __name__ == "__main__":
    print(machine())
    main()
