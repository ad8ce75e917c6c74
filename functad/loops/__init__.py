"""Long loops that are differentiated in little memory, and hard decisions."""

from functad.loops._decide import decide
from functad.loops._loop import loop

__all__ = ["decide", "loop"]
