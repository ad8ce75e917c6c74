"""The matrix products of a kernel. Each keeps a block of its result in registers."""

from typing import NamedTuple

from functad.codegen._products import Matrix
from functad.codegen.native._arithmetic import multiply_add
from functad.codegen.native._code import Index, Int, Pointer, Variable, constant, round_up
from functad.codegen.native._memory import load, store


def block_size(count: int, most: int) -> int:
    """A block of at most `most` entries that wastes little on `count`. Larger ones load less."""
    sizes = range(1, min(count, max(most, 1)) + 1)
    return min(sizes, key=lambda size: round_up(count, size) * (1 + 0.9 / size))


def vector_times_matrix(
    out: Pointer, vector: Pointer, rows: int, matrix: Pointer, shape: Matrix, lanes: int | None
) -> None:
    """Each cell's vector times one matrix. `vector` and `out` hold `lanes` cells an entry."""
    code, stride = out.code, lanes or 1
    split = -(-stride // code.width(out.dtype))  # The registers that one entry takes.
    size = block_size(shape.size, (code.target.registers - split - 2) // split)
    with code.loop(0, -(-shape.size // size)) as block:
        first = (block * size).min(shape.size - size)  # The last block overlaps the one before.
        columns = matrix + first * shape.column_stride
        sums = [Variable(code, constant(0, out.dtype, lanes)) for _ in range(size)]
        with code.loop(0, rows) as k:
            x = load(vector + k * stride, lanes)
            row = columns + k * shape.row_stride
            for j, total in enumerate(sums):
                weight = code.splat(load(row + j * shape.column_stride), lanes)
                total.set(multiply_add(code, x, weight, total.get()))
        for j, total in enumerate(sums):
            store(out + (first + j) * stride, total.get())


def add_outer_products(
    out: Pointer,
    shape: tuple[int, int],
    block: tuple[int, int],
    left: tuple[Pointer, int],
    right: tuple[Pointer, int],
    count: Int,
) -> None:
    """`out += left[:, :count] @ right[:count]`. Each factor comes with the stride of its rows.

    `block` divides `shape`, and its second entry is a whole number of registers.
    """
    code = out.code
    with code.loop(0, shape[1], block[1]) as j, code.loop(0, shape[0], block[0]) as i:
        corner = out + i * shape[1] + j
        rows = Strided(left[0] + i * left[1], left[1], 1)
        block_product(
            Strided(corner, shape[1]), block, rows, Strided(right[0] + j, right[1]), count
        )


class Strided(NamedTuple):
    """A matrix: its first entry, and the steps to the next row and to the next column."""

    start: Pointer
    down: int
    across: int = 1


def block_product(
    out: Strided,
    block: tuple[int, int],
    left: Strided,
    right: Strided,
    count: Index,
    add: bool = True,
) -> None:
    """`out += left[:, :count] @ right[:count]`, for a `block` of `out` that fits the registers."""
    code, dtype = out.start.code, out.start.dtype
    width = code.width(dtype)
    lanes = {offset: min(width, block[1] - offset) for offset in range(0, block[1], width)}
    sums = [
        [Variable(code, constant(0, dtype, n)) for n in lanes.values()] for _ in range(block[0])
    ]
    with code.loop(0, count) as k:
        ys = [load(right.start + k * right.down + offset, n) for offset, n in lanes.items()]
        for r, row in enumerate(sums):
            x = load(left.start + k * left.across + r * left.down)
            for y, n, total in zip(ys, lanes.values(), row, strict=True):
                total.set(multiply_add(code, code.splat(x, n), y, total.get()))
    for r, row in enumerate(sums):
        for offset, total in zip(lanes, row, strict=True):
            store(out.start + (r * out.down + offset), total.get(), add=add)


def add_products_by_lane(
    out: Pointer,
    shape: tuple[int, int],
    block: tuple[int, int],
    left: tuple[Pointer, int],
    right: tuple[Pointer, int],
    count: Int,
    width: int,
) -> None:
    """`out[i, j] += left[i, :count] * right[j, :count]`, summed into `width` lanes.

    Neither factor needs transposing for this, but each entry of `out` is a whole vector.
    """
    code = out.code
    with code.loop(0, shape[0], block[0]) as i, code.loop(0, shape[1], block[1]) as j:
        places = [
            [out + ((i + r) * shape[1] + j + c) * width for c in range(block[1])]
            for r in range(block[0])
        ]
        sums = [[Variable(code, load(at, width)) for at in row] for row in places]
        rows, columns = left[0] + i * left[1], right[0] + j * right[1]
        with code.loop(0, count, width) as k:
            xs = [load(rows + k + r * left[1], width) for r in range(block[0])]
            for c in range(block[1]):
                y = load(columns + k + c * right[1], width)
                for x, row in zip(xs, sums, strict=True):
                    row[c].set(multiply_add(code, x, y, row[c].get()))
        for addresses, row in zip(places, sums, strict=True):
            for at, total in zip(addresses, row, strict=True):
                store(at, total.get())
