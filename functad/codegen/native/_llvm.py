"""From LLVM's text to machine code in this process."""

import ctypes
import functools
import re

import llvmlite.binding as llvm

from functad.codegen._graph import Unsupported
from functad.codegen.native._target import Target

_libraries: list[object] = []  # They own the code, which XLA may call at any time.
_loaded: dict[str, int] = {}  # The address of the latest function of each name.


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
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


@functools.cache
def _linker() -> llvm.LLJIT:
    """JITLink reports a failure as an exception, where the older MCJIT ends the process."""
    _initialize()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load(text: str, target: Target, name: str) -> int:
    """Compile a module, and return the address of its function `name`.

    It may call the C library, and functions that were loaded before.
    """
    machine = _machine(target)
    module = _optimized(text, target, machine)
    library = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            library.import_symbol(function.name, _address(function.name))
    linked = library.add_current_process().export_symbol(name).link(_linker(), f"{len(_libraries)}")
    _libraries.append(linked)
    _loaded[name] = linked[name]
    return linked[name]


def _address(name: str) -> int:
    if name in _loaded:
        return _loaded[name]
    function = getattr(ctypes.CDLL(None), name, None)
    if function is None:
        raise Unsupported(f"this system's C library lacks `{name}`")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
