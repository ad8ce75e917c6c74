"""A transfer in plain JAX, with all particles at once, for passes that only read a program."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from functad.core import fill, only
from functad.kernels.particles import _xla
from functad.kernels.particles._transfer import Transfer


def plain_transfer(*operands: Array, spec: Transfer) -> list[Array]:
    """What `transfer_p` computes from these operands."""
    if 0 in spec.sizes(operands).values():
        return [jnp.zeros(shape, dtype) for shape, dtype in spec.result_types(operands)]
    if not spec.mapped:
        return _xla.run(spec, operands[0], operands[1:], in_order=True, entries=2**62)
    inner = dataclasses.replace(spec, mapped=spec.mapped[1:])

    def one(row: list[Array | None]) -> list[Array]:
        return plain_transfer(*fill(row, operands), spec=inner)

    return jax.vmap(one)(only(operands, spec.mapped[0]))
