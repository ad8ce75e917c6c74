"""PyTorch's side of `torch_to_jax`: run the user's function, and pull gradients back through it.

Nothing here calls JAX, so it may run inside a callback.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from functad.core import function_name, warn
from functad.interop import _tensors
from functad.interop._tensors import Tensor, torch
from functad.tree import PyTree, Treedef, flatten, is_inexact, show


@dataclasses.dataclass
class Tape:
    """One run of the function, with its graph. `roots` stand for the inputs that need gradients."""

    roots: list[Tensor]
    outs: list[Tensor]
    out: Treedef

    def pull(self, cotangents: dict[int, Tensor]) -> list[Tensor]:
        """One gradient a root, in JAX's convention: for complex numbers, PyTorch's conjugate."""
        kept = [i for i in cotangents if self.outs[i].requires_grad]
        outs = [self.outs[i] for i in kept]
        # Copies, since hooks and custom backward functions may write to their gradient.
        seeds = [cotangents[i].conj().to(self.outs[i].device, copy=True) for i in kept]
        grads = [None] * len(self.roots)
        if kept:
            # PyTorch's CUDA thread may be the one that waits for us, inside jax_to_torch.
            with torch.autograd.set_multithreading_enabled(False):
                grads = torch.autograd.grad(
                    outs, self.roots, seeds, retain_graph=True, allow_unused=True
                )
        pairs = zip(grads, self.roots, strict=True)
        return [torch.zeros_like(x) if g is None else g.to_dense().conj() for g, x in pairs]


class Runner:
    """The user's function, on flat lists of tensors."""

    def __init__(self, fn: Callable[..., PyTree]) -> None:
        self.fn = fn
        self.name = function_name(fn)
        self.warned = False

    def run(self, treedef: Treedef, views: Sequence[Tensor], wanted: Sequence[int]) -> Tape:
        """Call the function on copies of `views`, which it is free to overwrite."""
        with torch.inference_mode(False), torch.enable_grad():
            # An input that needs a gradient is copied by adding a root of -0.0, which changes no
            # value. PyTorch lets the sum be changed in place, as it would not a leaf of the graph,
            # and the graph then holds one number and not JAX's buffer.
            roots = {
                i: views[i].new_full((), -0.0).expand(views[i].shape).requires_grad_()
                for i in wanted
            }
            inputs = [x + roots[i] if i in roots else x.clone() for i, x in enumerate(views)]
            args, kwargs = treedef.unflatten(inputs)
            result = self.fn(*args, **kwargs)
        leaves, out = flatten(result, lambda x: _tensors.is_tensor(x) or _is_named(x), "result")
        if any(map(_is_named, leaves)):
            result = out.unflatten([tuple(x) if _is_named(x) else x for x in leaves])
            leaves, out = flatten(result, _tensors.is_tensor, "result")
        out.check_static("result", hashable=False)
        outs = [torch.as_tensor(x) for x in leaves]
        for i, x in enumerate(outs):
            _tensors.check_dense(x, _tensors.leaf_path("result", out, i))
        if not self.warned:
            self._look_for_parameters(outs, [*roots.values(), *inputs])
        if not self.warned and wanted and not any(x.requires_grad for x in outs):
            self._look_for_numbers(leaves, out)
        return Tape([*roots.values()], outs, out)

    def _look_for_parameters(self, outs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
        known = set(ours)  # Tensors hash by identity.
        found = [x for x in _graph_leaves(outs) if x not in known]
        if found:
            self.warned = True
            warn(
                f"{self.name} closes over tensors that require gradients ({len(found)} of them, "
                f"one of shape {tuple(found[0].shape)}), and they will get none. Pass them as "
                "arguments (for a module, with torch.func.functional_call), or freeze them with "
                ".requires_grad_(False)."
            )

    def _look_for_numbers(self, leaves: Sequence[PyTree], out: Treedef) -> None:
        for path, x in zip(out.paths, leaves, strict=True):
            if not _tensors.is_tensor(x) and is_inexact(x):
                self.warned = True
                return warn(
                    f"The {show('result', path)} of {self.name} is no tensor, as after .item() or "
                    ".numpy(), so its gradient is zero. Return the tensor, or its .detach() if "
                    "you mean it to have none."
                )


def _is_named(x: object) -> bool:
    """Whether `x` is what `torch.max` or `torch.sort` returns, which is no namedtuple."""
    return isinstance(x, tuple) and type(x) in torch.return_types.all_return_types


def _graph_leaves(outs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors in which a backward pass from `outs` would end."""
    yield from (x for x in outs if x.requires_grad and x.grad_fn is None)
    pending: list = [x.grad_fn for x in outs]
    seen: set = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def checksum(outs: Sequence[Tensor]) -> Tensor:
    """The norm and the sum of each output, to tell whether a second run gave the same."""
    rows = [torch.zeros(0)]
    for x in filter(_tensors.is_inexact_tensor, outs):
        x = x.detach().resolve_conj()
        x = (torch.view_as_real(x) if x.is_complex() else x).float()
        row = torch.stack([torch.linalg.vector_norm(x), x.sum()])
        if not row.isfinite().all():  # A mask of -inf must not hide the other values.
            x = x.nan_to_num(0.0, 0.0, 0.0)
            row = torch.stack([torch.linalg.vector_norm(x), x.sum()])
        rows.append(row.cpu())
    return torch.cat(rows).float()


def check_same(name: str, outs: Sequence[Tensor], expected: Tensor) -> None:
    """Raise unless the outputs are those of the first run, but for the order of additions."""
    floats = filter(_tensors.is_inexact_tensor, outs)
    rows = (x.view(-1, 2).tolist() for x in (checksum(outs), expected))
    for x, now, before in zip(floats, *rows, strict=True):
        slack = math.sqrt(max(torch.finfo(x.dtype).eps, 2**-23)) * sum(map(abs, before))
        if any(abs(a - b) > slack for a, b in zip(now, before, strict=True)):
            raise RuntimeError(
                f"{name} gave another result when it was run again for its gradient: a tensor that "
                "it closes over has been modified by an inplace operation, or it keeps state or "
                "draws from a generator of its own. Pass what changes as an argument."
            )
