"""`sparse_jacobian` and `sparse_hessian`: from a function of structs to a function of a vector.

Both are compiled by `jit`, so the pattern is found while tracing: once for each set of shapes. The
arguments are tracers by then, so their values cannot reach the pattern.
"""

import importlib.util
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp

from functad.core import Traced, function_name, trace, wraps
from functad.sparse import Rows
from functad.transforms import Argnums, Partition, check_scalar, jit
from functad.tree import PyTree, Selector, describe, flatten, ravel

P = ParamSpec("P")


def sparse_jacobian(
    f: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
) -> Callable[P, PyTree]:
    """Make a function that returns the Jacobian of `f` as one `jax.experimental.sparse.BCOO`.

    Its rows are the floats of the result and its columns those that are differentiated, each in
    the order of `fd.tree.ravel`. The pattern comes from the program, and holds for all arguments of
    the same shapes. What `f` closes over is part of the program, so close over index arrays. The
    function is compiled as by `fd.jit`, and finds its pattern once for each compile.

    It needs SciPy, which the `jacobians` extra installs.

    Args:
        f: Returns a struct with real leaves, or `(struct, aux)` with `has_aux`.
        argnums: The argument to differentiate, or a tuple of them.
        has_aux: Return `(jacobian, aux)`.
        wrt: Selects the parts to differentiate. The rest has no columns.
        frozen: Selects parts not to differentiate.

    >>> jacobian = fd.sparse_jacobian(lambda x: x[1:] * x[:-1])(jnp.array([1.0, 2.0, 3.0]))
    >>> jacobian.nse, jacobian.todense().tolist()
    (4, [[2.0, 1.0, 0.0], [0.0, 3.0, 2.0]])
    """
    return _derivative(f, argnums, has_aux, wrt, frozen, second=False)


def sparse_hessian(
    f: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    wrt: Selector | None = None,
    frozen: Selector | None = None,
) -> Callable[P, PyTree]:
    """As `sparse_jacobian`, for the Hessian of a function that returns a real scalar.

    >>> hessian = fd.sparse_hessian(lambda p: p["x"] ** 2 * p["y"])({"x": 3.0, "y": 1.0})
    >>> hessian.indices.tolist(), hessian.data.tolist()
    ([[0, 0], [0, 1], [1, 0]], [2.0, 6.0, 6.0])
    """
    return _derivative(f, argnums, has_aux, wrt, frozen, second=True)


def _derivative(
    f: Callable[..., PyTree],
    argnums: Argnums,
    has_aux: bool,
    wrt: Selector | None,
    frozen: Selector | None,
    *,
    second: bool,
) -> Callable[..., PyTree]:
    if importlib.util.find_spec("scipy") is None:
        raise ImportError(
            'Sparse derivatives need the "jacobians" extra of functad. Run: pip install scipy'
        )
    # Not at the top: it imports SciPy, which is optional.
    from functad.jacobians._matrix import hessian_entries, jacobian_entries

    @wraps(f)
    def program(*args: Any, **kwargs: Any) -> PyTree:
        part = Partition(f, args, argnums, kwargs, has_aux=has_aux, wrt=wrt, frozen=frozen)
        primals = [jnp.asarray(x) for x in part.primals]
        _check_inputs(part, primals)
        extras = []

        def flat(primals: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            result, found = part.call(primals)
            leaves, treedef = jax.tree.flatten(found)
            extras.append(treedef)
            return jnp.asarray(check_scalar(f, result)) if second else _vector(f, result), leaves

        traced = trace(flat, primals)
        entries = (hessian_entries if second else jacobian_entries)(_main_result(traced), primals)
        aux = part.finish(extras[0].unflatten(traced(*traced.closure, *primals)[1:]))
        return entries, aux

    compiled = jit(program)

    @wraps(f)
    def wrapped(*args: Any, **kwargs: Any) -> PyTree:
        entries, aux = compiled(*args, **kwargs)
        return (entries.matrix(), aux) if has_aux else entries.matrix()

    return wrapped


def _main_result(traced: Traced) -> Callable[[list[jax.Array]], jax.Array]:
    return lambda primals: traced(*traced.closure, *primals)[0]


def _check_inputs(part: Partition, primals: list[jax.Array]) -> None:
    for name, x in zip(part.names(), primals, strict=True):
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            raise TypeError(
                f"{name} has the symbolic shape {x.shape}, but a sparsity pattern is found for "
                "fixed sizes. Export the function once for each size."
            )
        if jnp.iscomplexobj(x):
            raise TypeError(
                f"{name} is {describe(x)}, but a sparse derivative needs it to be real. Split it "
                "into its real and imaginary parts."
            )
    leaves, treedef = flatten(part.gradient(primals), lambda x: isinstance(x, Rows))
    for path, x in zip(treedef.paths, leaves, strict=True):
        if isinstance(x, Rows) and x.values is not None:
            raise TypeError(
                f"{part.show(path)} is a Rows, whose place among the columns would depend on its "
                "indices. Pass its .todense() or its .values."
            )


def _vector(f: Callable[..., PyTree], result: PyTree) -> jax.Array:
    vector = ravel(result)[0]
    if jnp.iscomplexobj(vector):
        raise TypeError(
            f"{function_name(f)} returns complex numbers, but a sparse Jacobian needs real ones. "
            "Return the real and imaginary parts."
        )
    return vector
