"""Send the calls of a function to a replacement, for the length of a `with` block.

The function object stays the same and only its code is exchanged, so the diversion also holds where
the function was imported by name. A builtin has no code to exchange; it is replaced in its module.
Either change shows in every thread, so a replacement must itself pass on the calls that are not
meant for it. Blocks may nest, and overlap in several threads: the last to end puts all back.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Replacement = Callable[..., Any]
"""`replacement(original, caller, *args, **kwargs)`, where `caller` names the calling module."""

_lock = threading.Lock()


def _forward(*args: object, _diversion: "Diversion", **kwargs: object) -> Any:
    """The code that a diverted function runs. It has that function's globals, so it uses none."""
    return _diversion.call(args, kwargs)


class Diversion:
    """Diverts the function `module.name` to `replacement` while any block is using it."""

    def __init__(self, module: types.ModuleType, name: str, replacement: Replacement) -> None:
        self.module = module
        self.name = name
        self.replacement = replacement
        self.users = 0

    def call(self, args: tuple, kwargs: dict[str, object]) -> Any:
        frame = sys._getframe(1).f_back  # The frame above `_forward`.
        caller = frame.f_globals.get("__name__", "") if frame else ""
        return self.replacement(self.original, caller, *args, **kwargs)

    def start(self) -> None:
        self.function = f = getattr(self.module, self.name)
        self.in_place = isinstance(f, types.FunctionType) and not f.__closure__
        if not self.in_place:
            self.original = f
            setattr(self.module, self.name, functools.partial(_forward, _diversion=self))
            return
        original = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__)
        original.__kwdefaults__ = f.__kwdefaults__
        self.original = original
        # In this order, a call from another thread works between the two lines too.
        f.__kwdefaults__ = {**(f.__kwdefaults__ or {}), "_diversion": self}
        f.__code__ = _forward.__code__

    def stop(self) -> None:
        if self.in_place:
            self.function.__code__ = self.original.__code__
            self.function.__kwdefaults__ = self.original.__kwdefaults__
        else:
            setattr(self.module, self.name, self.function)


@contextlib.contextmanager
def diverted(diversions: Sequence[Diversion]) -> Iterator[None]:
    """Keep these diversions in force inside the block."""
    started: list[Diversion] = []
    try:
        with _lock:
            for diversion in diversions:
                if not diversion.users:
                    diversion.start()
                diversion.users += 1
                started.append(diversion)
        yield
    finally:
        with _lock:
            for diversion in started:
                diversion.users -= 1
                if not diversion.users:
                    diversion.stop()
