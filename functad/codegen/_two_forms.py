"""Operations that run as machine code on one CPU, and as plain JAX everywhere else.

Where a program runs, and whether it is exported, only a primitive's lowering rule can see. So each
operation is a primitive with two forms. Under `vmap` and differentiation it gives way to the plain.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.core
from jax.experimental import jet
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from functad.codegen._graph import Unsupported
from functad.core import (
    AxisData,
    Composite,
    batch_through,
    fill,
    jvp_through,
    scatter,
    transpose_through,
)
from functad.tree import is_inexact

Form = Callable[..., Sequence[jax.Array]]


def on_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program is for one device of this process, and may so call code that is here."""
    module = ctx.module_context
    one_device = getattr(module.axis_context, "num_devices", None) == 1
    return one_device and not module.lowering_parameters.for_export


def with_kernel(name: str, plain: Form, native: Form) -> Composite:
    """A primitive that computes `plain`: by `native` on one CPU, unless that is `Unsupported`."""
    primitive = Composite(name)

    def on_lists(params: dict[str, Any]) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
        return lambda operands: list(plain(*operands, **params))

    def types(*avals: jax.core.ShapedArray, **params: Any) -> list[jax.core.AbstractValue]:
        return jax.make_jaxpr(functools.partial(plain, **params))(*avals).out_avals

    def lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: Any) -> Sequence:
        if on_one_device(ctx):
            with contextlib.suppress(Unsupported):
                return mlir.lower_fun(native)(ctx, *operands, **params)
        return mlir.lower_fun(plain)(ctx, *operands, **params)

    def jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple[list, list]:
        return jvp_through(on_lists(params), primals, tangents)

    def transpose(cotangents: Sequence, *operands: Any, **params: Any) -> list:
        return transpose_through(on_lists(params), cotangents, operands)

    def batch(axis: AxisData, operands: Sequence, dims: Sequence, **params: Any) -> tuple:
        return batch_through(on_lists(params), axis, operands, dims)

    def taylor(primals: Sequence, series: Sequence, **params: Any) -> tuple:
        floats = [is_inexact(x) for x in primals]

        def of_floats(*chosen: jax.Array) -> list[jax.Array]:
            return on_lists(params)(fill(scatter(chosen, floats), primals))

        moving = ([*compress(xs, floats)] for xs in (primals, series))
        return jet.jet(of_floats, *moving, factorial_scaled=False)

    jet.jet_rules[primitive] = taylor
    primitive.def_expand(plain)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lower, platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive
