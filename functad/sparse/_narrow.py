"""Write rows into a table of floats narrower than float32, without a pass over the whole table.

On a CPU, XLA scatters into some of these dtypes by converting the whole table to float32 and back:
bfloat16 in JAX 0.10, and the 8-bit floats in later releases too. No other way to spell the write
stays in place. A loop of `dynamic_update_slice` converts the table once for each row, and a scatter
of the bits as integers copies it twice. So for those dtypes NumPy writes the rows into XLA's own
buffer, from a callback. A program that is exported or runs on several devices scatters the bits.

The choice depends on where the program runs, which only a primitive's lowering rule can see. Under
`vmap` and differentiation the primitive gives way to the plain scatter.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from functad.codegen import on_one_device

set_rows_p = core.Primitive("functad_set_rows")


def set_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """The table with `rows` written at `ids`. Padding is dropped."""
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)


@jax.jit
def set_narrow_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """As `set_rows`, for a table of narrow floats."""
    return set_rows_p.bind(table, ids, rows)


def _set_bits(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    integers = jnp.dtype(f"uint{8 * table.dtype.itemsize}")
    bits = set_rows(table.view(integers), ids, rows.view(integers))
    return bits.view(table.dtype)


def _set_with_numpy(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    def write(context: object, *buffers: ArrayLike) -> None:
        out, _, ids, rows = map(np.asarray, buffers)  # `out` is the table's own memory.
        real = ids < len(out)
        out[ids[real]] = rows[real]

    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    return buffer_callback(write, result, input_output_aliases={0: 0})(table, ids, rows)


@functools.cache
def _cpu_scatter_copies(dtype: np.dtype) -> bool:
    """Whether this release of XLA needs a copy of a table of this dtype to write one row of it."""
    table = jax.ShapeDtypeStruct((4096, 2), dtype)
    ids = jax.ShapeDtypeStruct((2,), np.int32)
    rows = jax.ShapeDtypeStruct((2, 2), dtype)

    def temporary_bytes() -> int:
        with jax.default_device("cpu"):
            compiled = jax.jit(set_rows, donate_argnums=0).lower(table, ids, rows).compile()
        return compiled.memory_analysis().temp_size_in_bytes  # type: ignore

    # A new thread has none of the caller's settings, such as a mesh.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(temporary_bytes).result() >= table.size


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: ir.Value) -> Sequence[ir.Value]:
    dtype = ctx.avals_in[0].dtype  # type: ignore
    if jnp.finfo(dtype).bits < 8 or not _cpu_scatter_copies(dtype):
        method = set_rows
    elif on_one_device(ctx):
        method = _set_with_numpy
    else:
        method = _set_bits
    return mlir.lower_fun(method, multiple_results=False)(ctx, *operands)


def _result_type(*operands: jax.core.ShapedArray) -> jax.core.AbstractValue:
    return jax.make_jaxpr(set_rows)(*operands).out_avals[0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    table, ids, rows = map(ad.instantiate_zeros, tangents)
    return jax.jvp(set_rows, tuple(primals), (table, ids, rows))


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    return jax.vmap(set_rows, tuple(axes))(*operands), 0


set_rows_p.def_impl(set_rows)
set_rows_p.def_abstract_eval(_result_type)
mlir.register_lowering(set_rows_p, mlir.lower_fun(set_rows, multiple_results=False))
mlir.register_lowering(set_rows_p, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[set_rows_p] = _jvp
batching.primitive_batchers[set_rows_p] = _batch
