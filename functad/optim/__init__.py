"""Optax over structs, `None` and `Rows`, and a training step built on it."""

from functad.optim._apply import apply_updates
from functad.optim._optimizer import optimizer
from functad.optim._step import train_step

__all__ = ["apply_updates", "optimizer", "train_step"]
