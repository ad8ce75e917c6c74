"""Where a program will run, for the choices of speed that are made while it is traced."""

import jax


def default_platform() -> str:
    """As `jax.default_backend`, but it also follows `jax.default_device`."""
    default = jax.default_device.value or jax.default_backend()
    return getattr(default, "platform", default)
