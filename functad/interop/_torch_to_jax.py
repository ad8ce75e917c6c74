"""`torch_to_jax`: a PyTorch function as a JAX one.

A call takes one of three routes:

- On plain arrays, the function just runs.
- Under `grad` or `vmap` alone, it is a `custom_vjp` (`_passes.py`). Under `grad` it still runs at
  once, so the shapes of its results may depend on values.
- Where a program is being traced, it is one equation (`_primitive.py`), whose result types are
  predicted (`_results.py`). Differentiating that equation leads to the same `custom_vjp`.
"""

import functools
from collections.abc import Callable

import jax

from functad.core import call_naming
from functad.interop import _tensors
from functad.interop._autograd import Runner
from functad.interop._callback import is_immediate, is_staging, vary_with
from functad.interop._passes import Forward, Invocation, Signature
from functad.interop._primitive import call_later
from functad.interop._results import Promise, from_dummies, from_out_shape
from functad.tree import PyTree, flatten


def torch_to_jax(fn: Callable[..., PyTree], *, out_shape: PyTree = None) -> Callable[..., PyTree]:
    """Make a differentiable JAX function of a PyTorch one. Both take and return structs.

    It works under `jit` and `vmap`. `fn` gets tensors of its own, which it may overwrite, and may
    use shapes that depend on values as long as those of its results do not. Pass the parameters
    that need gradients as arguments: closing over one warns.

    Args:
        fn: A function of structs of tensors.
        out_shape: Its result as a struct of `jax.ShapeDtypeStruct`s, or a function that makes that
            from arguments of those. Without it, tracing calls `fn` once on dummy values.

    >>> positive_part = fd.torch_to_jax(lambda x: x[x > 0].sum())
    >>> fd.jit(fd.grad(positive_part))(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 1.0]
    """
    _tensors.require_torch()
    runner = Runner(fn)
    name = call_naming(getattr(fn, "forward", fn))

    @functools.lru_cache(maxsize=256)
    def predict(signature: Signature, x64: bool) -> Promise:
        """`x64` is only part of the cache's key, since it changes the result's dtypes."""
        if out_shape is None:
            return from_dummies(runner, signature.treedef, signature.types)
        args, kwargs = signature.treedef.unflatten(signature.types)
        return from_out_shape(out_shape(*args, **kwargs) if callable(out_shape) else out_shape)

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, treedef = flatten((args, kwargs), name=name)
        treedef.check_static(name)
        arrays = _tensors.as_arrays(leaves, treedef, name)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        signature = Signature(runner, treedef, types)
        expected = functools.partial(predict, signature, jax.enable_x64.value)
        call = Invocation(signature, expected, binding=out_shape is not None)
        if is_immediate(arrays):
            outs = call.primal(*arrays)
        elif is_staging():
            call.promise = expected()
            # A value that devices share must vary too, so that JAX sums their gradients for it.
            outs = call_later(Forward(signature, call.promise, ()), vary_with(arrays, arrays))
        else:
            outs = call.differentiable(*vary_with(arrays, arrays))
        return call.promise.treedef.unflatten(outs)

    return wrapped
