"""Train a stencil model with a PyTorch optimiser, as an ordinary `torch.nn.Module`.

It learns to denoise synthetic images of overlapping discs.
"""

import argparse

import jax
import jax.numpy as jnp
import torch

import functad as fd


@fd.stencil(radius=(1, 1), boundary="edge")
def denoise(params, window):
    hidden = jnp.tanh(window.ravel() @ params["w"] + params["b"])
    return window[1, 1] + hidden @ params["v"]


class Denoiser(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(9, width) / 3)
        self.b = torch.nn.Parameter(torch.zeros(width))
        self.v = torch.nn.Parameter(torch.zeros(width))
        self.kernel = fd.jax_to_torch(fd.jit(denoise))

    def forward(self, image):
        return self.kernel(dict(self.named_parameters()), image)


def discs(size, device):
    """A clean image and a noisy one."""
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, size)] * 2)
    inside = torch.cdist(grid, torch.rand(6, 2)) < 0.1 + 0.15 * torch.rand(6)
    clean = inside.any(1).float().reshape(size, size).to(device)
    return clean, clean + 0.3 * torch.randn_like(clean)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    model = Denoiser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for i in range(steps):
        clean, noisy = discs(64, device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimizer.step()
        if i % 100 == 0:
            print(f"step {i}: loss {loss.item():.4f}")

    clean, noisy = discs(64, device)
    with torch.no_grad():
        before, after = ((x - clean).square().mean() for x in (noisy, model(noisy)))
    print(f"squared error on a new image: {before:.4f} noisy, {after:.4f} denoised")


if __name__ == "__main__":
    main()
