"""The parts of XLA's foreign function interface (FFI) that native kernels use.

These are the structs of `xla/ffi/api/c_api.h`, which ships under `jax.ffi.include_dir()`, each up
to the last field that we need. XLA changes the major version if it moves a field.
"""

import ctypes
import functools
import re
from pathlib import Path

import jax

from functad.codegen._graph import Unsupported

MAJOR = 0
OLDEST_MINOR = 3
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8

POINTER = ctypes.c_void_p
I32 = ctypes.c_int32
I64 = ctypes.c_int64


def struct(**fields: type) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(**fields: type) -> type[ctypes.Structure]:
    """A struct with the two fields that most of XLA's begin with."""
    return struct(struct_size=I64, extension=POINTER, **fields)


Version = _sized(major=I32, minor=I32)
Metadata = struct(struct_size=I64, version=Version, traits=I32)
Extension = struct(struct_size=I64, type=I32, next=POINTER, metadata=POINTER)
Buffer = _sized(dtype=I32, data=POINTER, rank=I64, dims=POINTER)
Buffers = _sized(count=I64, types=POINTER, items=POINTER)
Attributes = _sized(count=I64, types=POINTER, names=POINTER, items=POINTER)
ArrayAttribute = struct(dtype=I32, count=I64, data=POINTER)
CallFrame = _sized(
    api=POINTER, context=POINTER, stage=I32, args=Buffers, rets=Buffers, attrs=Attributes
)
Api = _sized(
    version=Version,
    internal=POINTER,
    create_error=POINTER,
    describe_error=POINTER,
    destroy_error=POINTER,
    unused=POINTER * 8,
    schedule=POINTER,
    count_threads=POINTER,
)
CreateError = _sized(message=POINTER, code=I32)
DestroyError = _sized(error=POINTER)
Schedule = _sized(context=POINTER, task=POINTER, data=POINTER)
CountThreads = _sized(context=POINTER, count=POINTER)


@functools.cache
def version() -> tuple[int, int]:
    """The version of the installed FFI, if it has the layout above."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    if len(found) != 2:
        raise Unsupported(f"native kernels cannot read the version of XLA's FFI from {header}")
    major = int(found["MAJOR"])
    minor = int(found["MINOR"])
    if major != MAJOR or minor < OLDEST_MINOR:
        raise Unsupported(
            f"native kernels need version {MAJOR}.{OLDEST_MINOR} or a later {MAJOR}.x of XLA's "
            f"FFI, and this jaxlib has {major}.{minor}. Upgrade functad and jaxlib"
        )
    return major, minor
