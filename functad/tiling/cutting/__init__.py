"""Turn the program of a whole volume into the program of one patch, one grid axis at a time.

A *patch* is a tile with its halo. The function is traced once, on the whole volume's shapes. That
jaxpr is then run again with every array that lies along the grid axis made shorter by the same
stretch of the volume. All its numbers stay those of the whole volume, and an `iota` counts from the
patch's true position, so sizes and positions need no special care.

Where a patch ends inside the volume, an operation that looks at neighbours takes that end for a
border, and gets some entries wrong. Each array therefore carries its *margins*: how many entries at
each such false border may be wrong. The invariant is that **every other entry equals the whole
volume's**. The margins of the results are the halo that is needed.

Each operation has a rule that keeps this invariant, or it raises `NotLocal`:

    _passing.py     operations that treat all entries along the axis alike
    _sliding.py     convolutions, pooling, pads, slices, concatenation, reshapes and stencils
    _lookups.py     reading and writing by index, checked as the program runs where it must be
    _control.py     loops, branches and checkpoints
    _custom.py      custom derivative rules
    _callbacks.py   code that cannot be seen into, whose reach the user states
"""

from functad.tiling.cutting._callbacks import Twins
from functad.tiling.cutting._custom import nonlinear_rules
from functad.tiling.cutting._dispatch import Findings, cut_axis
from functad.tiling.cutting._values import NotLocal, Setting, WrongBorder

__all__ = ["Findings", "NotLocal", "Setting", "Twins", "WrongBorder", "cut_axis", "nonlinear_rules"]
