"""Run a kernel's tasks one by one on buffers that lie against unreadable pages.

A read or write outside a buffer then ends the process. Scratch memory and results start as NaN, so
a use of uninitialised memory shows in the results.
"""

import ctypes
import mmap

import jax
import numpy as np

from functad.codegen.native import _llvm

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def guarded(size, at_end):
    """So many bytes, which end where a forbidden page starts, or start where one ends."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = page + (inner - size) * at_end
    return memory[first : first + size]


def run(task, operands, types, tasks, scratch, at_end):
    """The results' bytes. No two tasks of a phase may change the same one."""
    inputs = [guarded(x.nbytes, at_end) for x in operands]
    for buffer, x in zip(inputs, operands, strict=True):
        buffer[:] = np.frombuffer(x.tobytes(), np.uint8)
    results = [guarded(t.size * t.dtype.itemsize, at_end) for t in types]
    addresses = np.array([x.ctypes.data for x in inputs + results], np.uintp)
    for phase, count in enumerate(tasks):
        writers = 0
        for index in range(count)[:: -1 if at_end else 1]:
            before, memory = np.concatenate(results), guarded(scratch, at_end)
            task(addresses.ctypes.data, phase, index, memory.ctypes.data)
            writers += (np.concatenate(results) != before).astype(int)
        assert np.max(writers) <= 1, "two tasks of one phase wrote the same entry"
    assert all(a.tobytes() == b.tobytes() for a, b in zip(inputs, operands, strict=True))
    return [x.tobytes() for x in results]


def compile_guarded(module, target):
    """In place of `compile_kernel`. It also checks that the order of tasks changes no bit."""
    task = TASK(_llvm.load(str(module), target, "task"))

    def kernel(operands, types, *, tasks, scratch=0, parallel=True):
        def call(*xs):
            xs = [np.asarray(x) for x in xs]
            one, other = (run(task, xs, types, tasks, scratch, at_end) for at_end in (False, True))
            assert one == other
            return [
                np.frombuffer(x, t.dtype).reshape(t.shape) for x, t in zip(one, types, strict=True)
            ]

        return jax.pure_callback(call, types, *operands)

    return kernel
