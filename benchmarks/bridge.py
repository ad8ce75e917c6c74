"""What the PyTorch bridge costs for each call, and for a 64 MB array.

The function is `sin`, alone or summed to a loss. The peers are the same function in its own
library, and the usual hand-written bridge, which goes through NumPy.

python benchmarks/bridge.py [--seconds 0.5]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import torch
from _harness import machine, race, table

import functad as fd

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def to_tensor(x):
    return torch.from_numpy(np.array(x)).to(DEVICE)


def done(tensor):
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return tensor


def torch_gradient(f):
    def run(x):
        x = x.detach().requires_grad_()
        return done(torch.autograd.grad(f(x).sum(), x)[0])

    return run


def by_pure_callback(f):
    """A PyTorch function for JAX, with `custom_vjp` and `pure_callback`."""

    def pull(x, g):
        x = to_tensor(x).requires_grad_()
        return torch.autograd.grad(f(x), x, to_tensor(g))[0].cpu().numpy()

    @jax.custom_vjp
    def bridged(x):
        shape = jax.ShapeDtypeStruct(f(torch.empty(x.shape, device="meta")).shape, x.dtype)
        return jax.pure_callback(lambda x: f(to_tensor(x)).cpu().numpy(), shape, x)

    bridged.defvjp(lambda x: (bridged(x), x), lambda x, g: (jax.pure_callback(pull, x, x, g),))
    return bridged


def by_autograd_function(f):
    """A JAX function for PyTorch, with `autograd.Function` and a compiled `jax.vjp`."""
    forward, backward = jax.jit(lambda x: jax.vjp(f, x)), jax.jit(lambda pull, g: pull(g)[0])
    value, to_array = jax.jit(f), lambda x: jnp.array(x.detach().cpu().numpy())

    class Bridged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out, ctx.pull = forward(to_array(x)) if x.requires_grad else (value(to_array(x)), None)
            return to_tensor(out)

        @staticmethod
        def backward(ctx, g):
            return to_tensor(backward(ctx.pull, to_array(g)))

    return Bridged.apply


def measure(label, contenders, seconds):
    host = lambda x: x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x)
    first, *others = (host(run()) for run in contenders.values())
    for other in others:
        assert np.allclose(first, other, rtol=1e-4, atol=1e-5), label
    ours, by_hand, native = race(contenders, seconds, rounds=3).values()
    return label, 1e3 * ours, 1e3 * by_hand, 1e3 * native, 1e3 * (ours - native), by_hand / ours


def torch_in_jax(x, seconds):
    tensor, total = to_tensor(x), lambda x: x.sin().sum()
    # The value is asked for too, so that no contender can drop its forward pass.
    both = lambda f: jax.value_and_grad(lambda x: f(x).sum())
    for label, f, gradient, wrap in [
        ("value, jit", torch.sin, False, jax.jit),
        ("value, eager", torch.sin, False, lambda f: f),
        ("gradient of a loss, jit", total, True, jax.jit),
        ("gradient through an array, jit", torch.sin, True, jax.jit),
    ]:
        ours, by_hand = fd.torch_to_jax(f), by_pure_callback(f)
        by_hand = jax.jit(both(by_hand) if gradient else by_hand)
        ours = wrap(both(ours) if gradient else ours)
        native = torch_gradient(f) if gradient else lambda x, f=f: done(f(x))
        pick = (lambda out: out[1]) if gradient else (lambda out: out)
        contenders = {"ours": ours, "by hand": by_hand}
        contenders = {k: lambda g=g, pick=pick: pick(g(x)) for k, g in contenders.items()}
        contenders["native"] = lambda native=native: native(tensor)
        yield measure(f"torch_to_jax: {label}", contenders, seconds)


def jax_in_torch(x, seconds):
    tensor, value = to_tensor(x), jax.jit(jnp.sin)
    ours, by_hand = fd.jax_to_torch(value), by_autograd_function(jnp.sin)
    both = jax.jit(jax.value_and_grad(lambda x: jnp.sin(x).sum()))
    for label, use, native in [
        ("value", lambda f: done(f(tensor)), lambda: value(x)),
        ("gradient", lambda f: torch_gradient(f)(tensor), lambda: both(x)[1]),
    ]:
        contenders = {"ours": lambda use=use: use(ours), "by hand": lambda use=use: use(by_hand)}
        yield measure(f"jax_to_torch: {label}", contenders | {"native": native}, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender")
    seconds = parser.parse_args().seconds
    print(f"{machine()}, PyTorch {torch.__version__}")
    for title, size, share in [("16 numbers", 16, 0.3), ("64 MB", 16 << 20, 1.0)]:
        x = jnp.linspace(0, 1, size)
        table(
            f"One call on {title}, in ms",
            ["", "functad", "by hand", "no bridge", "the bridge's cost", "by hand / functad"],
            [*torch_in_jax(x, share * seconds), *jax_in_torch(x, share * seconds)],
        )
