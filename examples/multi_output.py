"""One forward pass, then the gradient of any output, in any order.

The network maps a list of nested structs to a list of nested structs.
"""

import dataclasses

import jax
import jax.numpy as jnp

import functad as fd


@dataclasses.dataclass
class State:
    position: jax.Array
    velocity: jax.Array


@dataclasses.dataclass
class Body:
    name: str
    mass: float
    state: State


@dataclasses.dataclass
class Forecast:
    name: str
    energy: jax.Array
    speed: jax.Array
    state: State


@dataclasses.dataclass
class Network:
    w: jax.Array
    v: jax.Array
    dt: float = fd.static_field(default=0.1)


def forward(net: Network, bodies: list[Body]) -> list[Forecast]:
    centre = sum(b.mass * b.state.position for b in bodies) / sum(b.mass for b in bodies)
    forecasts = []
    for body in bodies:
        force = jnp.tanh((centre - body.state.position) @ net.w) @ net.v
        velocity = body.state.velocity + net.dt * force / body.mass
        state = State(body.state.position + net.dt * velocity, velocity)
        energy = body.mass * velocity @ velocity / 2
        forecasts.append(Forecast(body.name, energy, jnp.linalg.norm(body.state.velocity), state))
    return forecasts


def main():
    w, v = jax.random.normal(jax.random.key(0), (2, 2, 8))
    bodies = [
        Body("sun", 10.0, State(jnp.zeros(2), jnp.zeros(2))),
        Body("planet", 1.0, State(jnp.array([1.0, 0.0]), jnp.array([0.0, 1.0]))),
    ]
    out, pullback = fd.vjp(forward, Network(w, v.T), bodies)

    # The sun is at rest, where its speed has no derivative. Only the outputs asked for are used.
    for k in reversed(range(len(out))):
        by_net, by_bodies = pullback.of(lambda out, k=k: out[k].energy)
        masses = ", ".join(f"{float(body.mass):+.5f}" for body in by_bodies)
        print(f"energy of the {out[k].name}: by the masses {masses}", end="; ")
        print(f"|by w| = {jnp.linalg.norm(by_net.w):.5f}")

    # The same with explicit cotangents, two at once. None leaves a part out.
    cotangents = [None, Forecast("planet", None, None, State(jnp.eye(2), None))]
    _, by_bodies = pullback.batch(cotangents)
    print(f"the planet's next position by the sun's position:\n{by_bodies[0].state.position}")


if __name__ == "__main__":
    main()
