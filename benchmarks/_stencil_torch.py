"""The cells of the stencil benchmarks in PyTorch, written to suit `torch.compile`.

Where the arithmetic of a plain JAX form uses only operators, it is shared with that form.
"""

import numpy as np
import torch
from _stencil_models import automaton, bilateral, boltzmann, diffusion, gray_scott, loss, waves3d
from _stencil_models._plain import box, cut, faces
from _stencil_models.waves2d import advance
from torch.nn import functional


def pad(x, radius, mode):
    return functional.pad(x[None, None], (radius,) * 2 * x.ndim, mode)[0, 0]


def slices(x, offsets, mode="constant"):
    radius = max(abs(step) for offset in offsets for step in offset)
    return cut(pad(x, radius, mode), radius, offsets)


def rolls(x, offsets):
    return [torch.roll(x, (-i, -j), (0, 1)) for i, j in offsets]


def network(p, x):
    padded = pad(x, 1, "replicate")[None, None]
    hidden = functional.conv3d(padded, p["w"].T.reshape(-1, 1, 3, 3, 3), p["b"])[0]
    return (torch.tanh(hidden) * p["v"][:, None, None, None]).sum(0)


def diffuse(p, x):
    return diffusion.diffuse(p, x, slices(x, faces(3), "replicate"), torch.exp)


def waves_2d(p, u, before, speed):
    return advance(p, u, before, speed, sum(slices(u, faces(2))) - 4 * u)


def waves_3d(p, u, before, speed):
    return advance(p, u, before, speed, waves3d.star_laplacian(u, slices(u, waves3d.STAR)))


def react(p, u, v):
    return gray_scott.react(p, u, v, *(gray_scott.laplacian(rolls(x, box(1, 2))) for x in (u, v)))


def stream_and_collide(p, f):
    pairs = zip(f.unbind(-1), boltzmann.SOURCES, strict=True)
    planes = [rolls(x, [source])[0] for x, source in pairs]
    return torch.stack(boltzmann.collide_planes(p, planes), -1)


def smooth(p, x):
    return bilateral.weighted_mean(p, x, slices(x, box(2, 2), "reflect"), torch.exp)


def grow(p, x):
    perceived = torch.cat(automaton.perceive(rolls(x, box(1, 2))), -1)
    return x + torch.relu(perceived @ p["w"] + p["b"]) @ p["v"]


FORMS = {
    "network": network,
    "diffusion": diffuse,
    "waves2d": waves_2d,
    "waves3d": waves_3d,
    "gray_scott": react,
    "boltzmann": stream_and_collide,
    "bilateral": smooth,
    "automaton": grow,
}


def torch_step(name, params, *fields, compiled, device="cpu"):
    """What `jax_step` gives, as a function of no arguments. On a GPU it waits for the result."""
    form = FORMS[name]

    def leaf(x):
        return torch.tensor(np.asarray(x), device=device, requires_grad=True)

    def objective(p, fields):
        return loss(form(p, *fields))

    if compiled:
        torch.compiler.reset()  # Every cell has this one `objective`, and recompiles are limited.
        objective = torch.compile(objective, dynamic=False, fullgraph=True)
    p = {key: leaf(x) for key, x in params.items()}
    fields = [leaf(x) for x in fields]

    def step():
        value = objective(p, fields)
        found = torch.autograd.grad(value, [*p.values(), *fields])
        if device != "cpu":
            torch.cuda.synchronize()
        return value.detach(), (dict(zip(p, found, strict=False)), *found[len(p) :])

    return step
