"""Fit a damped wave to noisy synthetic samples by Gauss-Newton, over a dataclass of parameters."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import functad as fd


@dataclasses.dataclass
class Wave:
    amplitude: float
    decay: float
    frequency: float
    phase: float


def curve(wave: Wave, t: jax.Array) -> jax.Array:
    return wave.amplitude * jnp.exp(-wave.decay * t) * jnp.cos(wave.frequency * t + wave.phase)


def residuals(wave: Wave, t: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    errors = curve(wave, t) - y
    return errors, errors


@fd.jit
def step(wave: Wave, t: jax.Array, y: jax.Array) -> tuple[Wave, Wave, jax.Array]:
    """The next parameters, their standard errors, and the present root-mean-square residual."""
    columns, errors = fd.jacfwd(residuals, has_aux=True)(wave, t, y)  # A Wave of columns.
    jacobian = jnp.stack(fd.tree.leaves(columns), axis=1)
    vector, unravel = ravel_pytree(fd.tree.wrap(wave))
    to_wave = lambda vector: fd.tree.unwrap(unravel(vector))
    change = jnp.linalg.lstsq(jacobian, errors)[0]
    variance = errors @ errors / (len(t) - len(vector))
    spread = jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))
    return to_wave(vector - change), to_wave(spread), jnp.sqrt(jnp.mean(errors**2))


def main():
    truth, t = Wave(2.0, 0.4, 3.0, 0.5), jnp.linspace(0, 6, 200)
    y = curve(truth, t) + 0.05 * jax.random.normal(jax.random.key(0), t.shape)
    wave = Wave(1.5, 0.3, 2.8, 0.8)
    for i in range(8):
        wave, spread, rms = step(wave, t, y)
        print(f"step {i}: rms residual {rms:.4f}")
    for name, true in vars(truth).items():
        print(f"{name} = {getattr(wave, name):.3f} +- {getattr(spread, name):.3f} (true {true})")


if __name__ == "__main__":
    main()
