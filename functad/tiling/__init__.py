"""Values and gradients on volumes that do not fit the device, tile by tile."""

from functad.tiling._tiled import tiled

__all__ = ["tiled"]
