"""Launching by Mosaic GPU.

Each thread runs the body on scalars of its own, as in CUDA. So a thread can load from any address,
and a kernel reads the caller's arrays as they are, with no padded copy. What Pallas has no name for
(the thread's number, a masked store, a warp's sum, CUDA's maths library) uses `inline_mgpu`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, memref

from functad.codegen import INT, LIBRARY, is_float
from functad.kernels.pallas._target import BLOCK, Body, Target

_WARP = 32


def _inline(fun: Callable[..., Any], dtype: Any, *args: Any, ref: Any = None) -> Any:
    """Call `fun` on MLIR values: those of `ref`, if given, and of the scalars `args`."""
    scalar = plgpu.Layout.WG_SPLAT(())
    refs = () if ref is None else (ref,)

    @plgpu.inline_mgpu(
        arg_types=(*(plgpu.RefType() for _ in refs), *(scalar for _ in args)),
        return_type=None if dtype is None else plgpu.ShapeDtypeStruct((), dtype, scalar),
    )
    def call(_: Any, *values: Any) -> Any:
        out = fun(*values[: len(refs)], *(x.registers.item() for x in values[len(refs) :]))
        if dtype is not None:
            return mgpu.FragmentedArray.splat(out, (), is_signed=mgpu.utils.is_signed(dtype))

    return call(*refs, *args)


def _divide(x: Any, y: Any) -> Any:
    # The division that XLA and Triton use (2 ulp). The exact one is a subroutine.
    return llvm.inline_asm(x.type, [x, y], "div.full.f32 $0, $1, $2;", "=f,f,f")


def _remainder(x: Any, y: Any) -> Any:
    # Mosaic GPU does not lower `arith.remf`, so declare CUDA's function and call it.
    name = "__nv_fmodf" if isinstance(x.type, ir.F32Type) else "__nv_fmod"
    here: Any = ir.InsertionPoint.current
    module = here.block.owner
    while module.operation.name != "builtin.module":
        module = module.operation.parent
    if name not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            signature = ir.Type.parse(f"!llvm.func<{x.type} ({x.type}, {x.type})>")
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    return llvm.call(x.type, [x, y], [], [], callee=name)


_DIRECT: dict[str, Callable[..., Any]] = {
    **{op: getattr(math, "powf" if op == "pow" else op) for op in LIBRARY},
    "shift_left": arith.shli,
    "shift_right_logical": arith.shrui,
    "shift_right_arithmetic": arith.shrsi,
    "rem": _remainder,
}


@dataclasses.dataclass(frozen=True)
class Mosaic(Target):
    sum_span: ClassVar[int] = _WARP

    def launch(self, body: Body, blocks: int, outs: list[Any], *args: Any) -> Any:
        def stencil(*refs: Any) -> None:
            def number() -> Any:
                index = gpu.thread_id(gpu.Dimension.x)
                return arith.index_cast(ir.IntegerType.get_signless(32), index)

            thread = _inline(number, INT)
            body(lax.axis_index("block"), thread, *refs)

        return plgpu.kernel(
            stencil,
            out_type=[jax.core.ShapedArray(out.shape, out.dtype) for out in outs],
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(*args)

    def load(self, ref: Any, index: Any) -> Any:
        return ref[index]

    def store(self, ref: Any, index: Any, value: Any, mask: Any) -> None:
        def store(ref: Any, index: Any, value: Any, mask: Any) -> None:
            with mgpu.when(mask):
                memref.store(value, ref, [arith.index_cast(ir.IndexType.get(), index)])

        _inline(store, None, index, value, mask, ref=ref)

    def store_sums(self, ref: Any, block: Any, thread: Any, sums: list[Any]) -> None:
        def warp_sum(x: Any) -> Any:
            constant = lambda n: arith.constant(ir.IntegerType.get_signless(32), n)
            for distance in (16, 8, 4, 2, 1):
                other = gpu.shuffle(x, constant(distance), constant(_WARP), gpu.ShuffleMode.XOR)
                x = arith.addf(x, other[0])
            return x

        row = block * np.int32(BLOCK // _WARP) + lax.div(thread, np.int32(_WARP))
        first = lax.eq(thread & np.int32(_WARP - 1), np.int32(0))
        for column, x in enumerate(sums):
            index = row * np.int32(len(sums)) + np.int32(column)
            self.store(ref, index, _inline(warp_sum, x.dtype, x), first)

    def apply(self, op: str, *args: Any) -> Any:
        dtype = args[0].dtype
        if op == "div" and dtype == jnp.float32:
            return _inline(_divide, dtype, *args)
        if op in _DIRECT:
            return _inline(_DIRECT[op], dtype, *args)
        return super().apply(op, *args)

    def bitcast(self, x: Any, dtype: np.dtype) -> Any:
        return _inline(lambda x: arith.bitcast(mgpu.utils.dtype_to_ir_type(dtype), x), dtype, x)

    def convert(self, x: Any, dtype: np.dtype) -> Any:
        # Pallas's own conversions assume vectors for some types, and Hopper for others.
        old, new = np.dtype(x.dtype), np.dtype(dtype)
        if old == new:
            return x
        if is_float(old) and is_float(new):
            cast = arith.extf if new.itemsize > old.itemsize else arith.truncf
        elif is_float(old):
            cast = arith.fptosi if new.kind == "i" else arith.fptoui
        elif is_float(new):
            cast = arith.sitofp if old.kind == "i" else arith.uitofp
        elif new.itemsize > old.itemsize:
            cast = arith.extsi if old.kind == "i" else arith.extui
        else:
            cast = arith.trunci if new.itemsize < old.itemsize else lambda _, x: x
        return _inline(lambda x: cast(mgpu.utils.dtype_to_ir_type(new), x), new, x)
