"""A network's layers on many rows: a dense layer, the gradient of its weights, and segment sums.

A product's factors already lie as a block of registers wants them. XLA packs them first, which for
a layer of ordinary width can take as long as the product. One kernel serves any number of rows, and
its tasks follow from the shapes, so the bits do not depend on the number of threads.
"""

import functools

import numpy as np
from jax import Array, ShapeDtypeStruct

from functad.codegen._graph import INT
from functad.codegen.native._code import Code, Int, round_up
from functad.codegen.native._matrices import Strided, block_product
from functad.codegen.native._memory import add_entries
from functad.codegen.native._runtime import Kernel, compile_kernel
from functad.codegen.native._target import Target, host

_TASK_PRODUCTS = 2**19
_TASK_ROWS = 256  # In a sum over rows. With fewer, adding up the tasks would be much of the work.
_MOST_SUMS = 32
_TASK_ENTRIES = 2**15
_MOST_SCANS = 8
_CACHED_BYTES = 2**15  # A sum takes rows of this size together, since each block reads them again.


def rows_times_matrix(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix`, for two matrices of one float dtype. Neither may be empty."""
    count, (inner, across) = len(rows), matrix.shape
    height, _ = _block(host(), rows.dtype, across)
    each = round_up(max(_TASK_PRODUCTS // matrix.size, 4 * height), height)
    return _times_matrix(host(), rows.dtype, inner, across)(
        [np.array([count, each], INT), rows, matrix],
        [ShapeDtypeStruct((count, across), rows.dtype)],
        tasks=[-(-count // each)],
    )[0]


@functools.cache
def _times_matrix(target: Target, dtype: np.dtype, inner: int, across: int) -> Kernel:
    code = Code(target)
    sizes = code.buffer(0, INT)
    rows, matrix, out = (code.buffer(i, dtype) for i in (1, 2, 3))
    start = code.index * sizes[1]
    stop = (start + sizes[1]).min(sizes[0])
    height, most = _block(target, dtype, across)
    whole = stop - (stop - start) % height

    def write_columns(j: Int, width: int) -> None:
        for first, last, size in ((start, whole, height), (whole, stop, 1)):
            with code.loop(first, last, size) as i:
                factors = Strided(rows + i * inner, inner), Strided(matrix + j, across)
                corner = Strided(out + (i * across + j), across)
                block_product(corner, (size, width), *factors, inner, add=False)

    code.in_blocks(across, most, write_columns)
    return compile_kernel(code.finish(), target)


def sum_outer_products(left: Array, right: Array) -> Array:
    """`left.T @ right`, for two matrices of one float dtype. Neither may be empty."""
    count, shape = len(left), (left.shape[1], right.shape[1])
    tasks = min(round_up(-(-count // _TASK_ROWS), 2), _MOST_SUMS)
    return _outer_products(host(), left.dtype, *shape)(
        [np.array([count, -(-count // tasks), tasks], INT), left, right],
        [ShapeDtypeStruct(shape, left.dtype), ShapeDtypeStruct((tasks, *shape), left.dtype)],
        tasks=[tasks, 1],
    )[0]


@functools.cache
def _outer_products(target: Target, dtype: np.dtype, down: int, across: int) -> Kernel:
    """Each task of the first phase sums its own rows. The second phase adds up those sums."""
    code = Code(target)
    sizes = code.buffer(0, INT)
    left, right, out, sums = (code.buffer(i, dtype) for i in (1, 2, 3, 4))
    own = sums + code.index * (down * across)
    stop = ((code.index + 1) * sizes[1]).min(sizes[0])
    together = max(_CACHED_BYTES // ((down + across) * dtype.itemsize), 32)
    most_down, most_across = _block(target, dtype, across)

    def add_block(first: Int, j: Int, width: int, i: Int, height: int) -> None:
        block_product(
            Strided(own + (i * across + j), across),
            (height, width),
            Strided(left + (first * down + i), 1, down),
            Strided(right + (first * across + j), across),
            (stop - first).min(together),
        )

    def add_columns(first: Int, j: Int, width: int) -> None:
        code.in_blocks(down, most_down, functools.partial(add_block, first, j, width))

    with code.if_else(code.phase.eq(0)) as (summing, finishing):
        with summing:
            code.clear(own, down * across)
            with code.loop(code.index * sizes[1], stop, together) as first:
                code.in_blocks(across, most_across, functools.partial(add_columns, first))
        with finishing:
            code.clear(out, down * across)
            with code.loop(0, sizes[2]) as task:
                add_entries(out, sums + task * (down * across), down * across)
    return compile_kernel(code.finish(), target)


def sum_rows(rows: Array, ids: Array, size: int) -> Array:
    """For each number below `size`, the sum of the rows that have it as their int32 id."""
    tasks = min(-(-rows.size // _TASK_ENTRIES), _MOST_SCANS)
    return _sum_rows(host(), rows.dtype, rows.shape[1])(
        [np.array([len(rows), size, -(-size // tasks)], INT), ids, rows],
        [ShapeDtypeStruct((size, rows.shape[1]), rows.dtype)],
        tasks=[tasks],
    )[0]


@functools.cache
def _sum_rows(target: Target, dtype: np.dtype, across: int) -> Kernel:
    """Each task owns some of the sums, and reads all ids in order to find their rows."""
    code = Code(target)
    sizes, ids = (code.buffer(i, INT) for i in (0, 1))
    rows, out = (code.buffer(i, dtype) for i in (2, 3))
    first = (code.index * sizes[2]).min(sizes[1])
    owned = (sizes[1] - first).min(sizes[2])
    code.clear(out + first * across, owned * across)
    with code.loop(0, sizes[0]) as i, code.if_then((ids[i] - first).within(owned)):
        add_entries(out + ids[i] * across, rows + i * across, across)
    return compile_kernel(code.finish(), target)


def _block(target: Target, dtype: np.dtype, across: int) -> tuple[int, int]:
    """The shape of the largest block of a result that stays in registers."""
    lanes = target.vector_bytes // dtype.itemsize
    vectors = min(-(-across // lanes), target.registers // 8)
    return min((target.registers - vectors - 2) // vectors, 12), vectors * lanes
