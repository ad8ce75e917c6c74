"""The options of `tiled`, checked."""

import numbers
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

PerAxis = int | tuple[int, ...] | None


class Options(NamedTuple):
    halo: PerAxis
    align: PerAxis
    tile: tuple[int, ...] | None
    memory: int | None
    reduce: bool

    @staticmethod
    def of(halo: object, align: object, tile: object, memory: object, reduce: object) -> "Options":
        if reduce not in (None, "sum", "mean"):
            raise ValueError(f'reduce is {reduce!r}. Use "sum", "mean" or None.')
        options = Options(
            _per_axis(halo, "halo", 0),
            _per_axis(align, "align", 1),
            None if tile is None else _sizes(tile, "tile", 1),
            None if memory is None else _bytes(memory),
            reduce is not None,
        )
        listed = {k: v for k, v in options._asdict().items() if isinstance(v, tuple)}
        if len(set(map(len, listed.values()))) > 1:
            found = " and ".join(f"{name}={value}" for name, value in listed.items())
            raise ValueError(f"{found} must each have one entry a grid axis.")
        return options

    @property
    def rank(self) -> int:
        """The number of grid axes, or 0 if the options do not tell."""
        return next((len(x) for x in self if isinstance(x, tuple)), 0)


def along(option: PerAxis, axis: int) -> int | None:
    return option[axis] if isinstance(option, tuple) else option


def _per_axis(value: object, name: str, least: int) -> PerAxis:
    if isinstance(value, numbers.Integral):
        return _sizes([value], name, least)[0]
    return None if value is None else _sizes(value, name, least)


def _sizes(sizes: object, name: str, least: int) -> tuple[int, ...]:
    listed = list(sizes) if isinstance(sizes, Sequence | np.ndarray) else []
    if not listed or not all(isinstance(n, numbers.Integral) and int(n) >= least for n in listed):
        raise ValueError(
            f"{name} is {sizes!r}. Give one integer of {least} or more for each grid axis, as in "
            f"{name}=(32, 32, 32)."
        )
    return tuple(map(operator.index, listed))


def _bytes(memory: object) -> int:
    size = memory
    pattern = r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.strip().lower())):
        size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not isinstance(size, numbers.Real) or not 1 <= float(size) < np.inf:
        raise ValueError(f'memory is {memory!r}. Give a number of bytes, or "500MB" or "2GiB".')
    return int(float(size))
