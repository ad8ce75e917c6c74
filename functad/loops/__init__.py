"""Long loops that are differentiated in little memory, and hard decisions."""

from functad.loops._activity import moved
from functad.loops._decide import decide
from functad.loops._loop import loop
from functad.loops._store import Keep
from functad.loops._sweeps import find, run

__all__ = ["Keep", "decide", "find", "loop", "moved", "run"]
