"""From LLVM's text to machine code in this process."""

import ctypes
import functools
import re

import llvmlite.binding as llvm

from functad.codegen._graph import Unsupported
from functad.codegen.native._target import Target

_engines: list[llvm.ExecutionEngine] = []  # They own the code, which XLA may call at any time.


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    # The default for a JIT, the large code model, spends a register on each constant's address.
    small = target.is_x86 and "linux" in target.triple
    model = {"reloc": "pic", "codemodel": "small"} if small else {}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True, **model
    )


def _optimized(text: str, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Kernels come vectorised and unrolled, so cheap passes do. The backend hoists from loops."""
    attributes = "nounwind"
    if target.is_x86:  # LLVM would otherwise prefer 256 bits on most CPUs with AVX-512.
        bits = 8 * target.vector_bytes
        attributes += f' "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    module = llvm.parse_assembly(re.sub(r"(?m)^(define .*)\n\{", rf"\1 {attributes} {{", text))
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


def assemble(text: str, target: Target) -> str:
    machine = _machine(target)
    return machine.emit_assembly(_optimized(text, target, machine))


def load(text: str, target: Target, name: str) -> int:
    """Compile a module, and return the address of its function `name`."""
    machine = _machine(target)
    module = _optimized(text, target, machine)
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            _link(function.name)
    # llvmlite's memory manager keeps code and constants together, as the small model needs.
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(name)


def _link(name: str) -> None:
    """Find a C function now: LLVM ends the process, or calls address 0, if it cannot."""
    if llvm.address_of_symbol(name):
        return
    function = getattr(ctypes.CDLL(None), name, None)
    if function is None:
        raise Unsupported(f"this system's C library lacks `{name}`")
    llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
