"""The cells of the stencil benchmarks, one a file, each with the same model in plain JAX.

Every form maps `(params, *fields)` to a field or a tuple of fields. The benchmarks time the value
of `loss` and its gradients for the parameters and for every field.
"""

from . import automaton, bilateral, boltzmann, diffusion, gray_scott, network, waves2d, waves3d
from ._model import Model, jax_step, loss, volume

__all__ = ["MODELS", "Model", "jax_step", "loss", "volume"]

MODELS: dict[str, Model] = {
    "network": network.MODEL,
    "diffusion": diffusion.MODEL,
    "waves2d": waves2d.MODEL,
    "waves3d": waves3d.MODEL,
    "gray_scott": gray_scott.MODEL,
    "boltzmann": boltzmann.MODEL,
    "bilateral": bilateral.MODEL,
    "automaton": automaton.MODEL,
}
