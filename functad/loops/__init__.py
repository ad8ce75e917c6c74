"""Long loops that are differentiated in little memory, and hard decisions."""

from functad.loops import _derivative  # noqa: F401  Importing it gives `loop_p` its rules.
from functad.loops._decide import decide
from functad.loops._loop import loop, scan

__all__ = ["decide", "loop", "scan"]
