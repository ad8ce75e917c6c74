"""What differs between JAX releases for Pallas."""

import jax

# The oldest GPU that Mosaic GPU compiles for. On an older one it aborts the process, so there is
# nothing to ask but the version.
MOSAIC_FROM = (8, 0) if jax.__version_info__ >= (0, 11, 2) else (9, 0)
