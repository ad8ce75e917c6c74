"""The code that XLA calls for every kernel: it shares the kernel's tasks among XLA's threads.

Tasks are numbered through all phases and batch entries. The caller and its helpers from the pool
take these numbers ("tickets") from one counter, and a task starts once as many tasks are done as
the earlier phases have. Nobody waits for a thread that has not started, so a busy pool cannot
deadlock a call: the caller does all the work itself. A helper may thus start after the call has
returned. It then finds no ticket and touches only the job, which the last thread to leave frees.

A call's one attribute is an array of int64: a `Plan`, then the first ticket of each phase and the
number of tickets (for one batch entry), then each buffer's size in bytes without its batch axes.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from functad.codegen.native import _abi
from functad.codegen.native._code import I8, I32, I64, LINE, PTR, Value
from functad.codegen.native._target import detect

Field = Any  # A field of a ctypes struct, whose class has no public name before Python 3.14.

VOID = ir.VoidType()
NULL = ir.Constant(PTR, None)
TASK = ir.FunctionType(VOID, [PTR, I64, I64, PTR])

DISPATCH = "functad_dispatch"

# A waiting thread looks at the counter for about 0.2 ms, the length of a task, before it yields:
# on a busy machine, to yield is to lose the core for milliseconds. On x86 it pauses between looks.
SPINS = 2**19
PAUSED_SPINS = 2**13

# `rank` is the first result's without batch axes, and `widest` the most tasks worth sharing.
Plan = _abi.struct(scratch=_abi.I64, widest=_abi.I64, rank=_abi.I64, phases=_abi.I64)
Job = _abi.struct(
    next=_abi.I64,
    done=_abi.I64,
    references=_abi.I64,
    workers=_abi.I64,
    tickets=_abi.I64,
    entries=_abi.I64,
    batch_axes=_abi.I64,
    frame=_abi.POINTER,
    plan=_abi.POINTER,
    task=_abi.POINTER,
    memory=_abi.POINTER,  # For each worker, `stride` bytes: its scratch, then its `buffers`.
    stride=_abi.I64,
    environment=ctypes.c_char * 64,  # A `fenv_t`, which is 32 bytes at most.
)


def _i64(value: int) -> ir.Constant:
    return ir.Constant(I64, value)


class _Function(ir.IRBuilder):
    """Writes one function, with loops, C calls and struct fields."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *args: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, args), name)
        super().__init__(function.append_basic_block())
        self.args = function.args

    def at(self, pointer: Value, offset: Value | int) -> Value:
        offset = _i64(offset) if isinstance(offset, int) else offset
        return self.gep(pointer, [offset], source_etype=I8)

    def field(self, pointer: Value, *path: Field) -> Value:
        return self.at(pointer, sum(field.offset for field in path))

    def get(self, kind: ir.Type, pointer: Value, *path: Field) -> Value:
        return self.load(self.field(pointer, *path), typ=kind)

    def fill(self, pointer: Value, struct: type, **values: Value) -> None:
        for name, value in values.items():
            self.store(value, self.field(pointer, getattr(struct, name)))

    def item(self, kind: ir.Type, array: Value, index: Value) -> Value:
        return self.load(self.gep(array, [index], source_etype=kind), typ=kind)

    def local(self, size: int) -> Value:
        with self.goto_entry_block():
            memory = self.alloca(I64, -(-size // 8))
        memory.type = PTR
        return memory

    def variable(self, value: Value) -> Value:
        slot = self.local(8)
        self.store(value, slot)
        return slot

    def c(self, name: str, result: ir.Type, *args: Value) -> Value:
        """Call a function of this module or of the C library."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [a.type for a in args]), name)
        return self.call(self.module.globals[name], args)

    def indirect(self, address: Value, kind: ir.FunctionType, *args: Value) -> Value:
        callee = self.gep(address, [_i64(0)], source_etype=I8)
        callee.type = kind.as_pointer()  # llvmlite reads the signature from the pointer's type.
        return self.call(callee, args)

    def xla(self, frame: Value, function: Field, struct: type, **values: Value) -> Value:
        """Call a function of XLA's table, which takes one struct and may return an error."""
        request = self.local(ctypes.sizeof(struct))
        size = _i64(ctypes.sizeof(struct))
        self.fill(request, struct, struct_size=size, extension=NULL, **values)
        address = self.get(PTR, self.get(PTR, frame, _abi.CallFrame.api), function)
        result = VOID if struct is _abi.DestroyError else PTR
        return self.indirect(address, ir.FunctionType(result, [PTR]), request)

    def less(self, a: Value, b: Value) -> Value:
        return self.icmp_signed("<", a, b)

    def count(self, job: Value, counter: Field, step: int) -> Value:
        """Add to a shared counter, and return what it was."""
        return self.atomic_rmw("add", self.field(job, counter), _i64(step), "acq_rel")

    @contextlib.contextmanager
    def forever(self) -> Iterator[ir.Block]:
        """A loop, which `leave_unless` ends."""
        top = self.append_basic_block()
        after = self.append_basic_block()
        self.branch(top)
        self.position_at_end(top)
        yield after
        self.branch(top)
        self.position_at_end(after)

    def leave_unless(self, condition: Value, after: ir.Block) -> None:
        rest = self.append_basic_block()
        self.cbranch(condition, rest, after)
        self.position_at_end(rest)

    @contextlib.contextmanager
    def range(self, stop: Value) -> Iterator[Value]:
        slot = self.variable(_i64(0))
        with self.forever() as after:
            index = self.load(slot, typ=I64)
            self.leave_unless(self.less(index, stop), after)
            yield index
            self.store(self.add(index, _i64(1)), slot)

    def first_result(self, frame: Value) -> Value:
        return self.load(self.get(PTR, frame, _abi.CallFrame.rets, _abi.Buffers.items), typ=PTR)


def module() -> ir.Module:
    """Defines `error *functad_dispatch(frame, task)`."""
    code = ir.Module()
    for define in (_wait, _locate, _work, _release, _help, _recruit, _dispatch):
        define(code)
    return code


def _wait(code: ir.Module) -> None:
    """`wait(job, n)` returns once n tasks are done."""
    f = _Function(code, "wait_for_tasks", VOID, PTR, I64)
    job, wanted = f.args
    with f.forever():
        with f.range(_i64(PAUSED_SPINS if detect().is_x86 else SPINS)):
            done = f.load_atomic(f.field(job, Job.done), "acquire", 8, typ=I64)
            with f.if_then(f.not_(f.less(done, wanted))):
                f.ret_void()
            if detect().is_x86:
                f.c("llvm.x86.sse2.pause", VOID)
        f.c("sched_yield", I32)
    f.unreachable()


def _locate(code: ir.Module) -> None:
    """`locate(job, entry, buffers)` points `buffers` at one entry of the batch."""
    f = _Function(code, "locate", VOID, PTR, I64, PTR)
    job, entry, buffers = f.args
    frame = f.get(PTR, job, Job.frame)
    plan = f.get(PTR, job, Job.plan)
    starts = f.at(plan, ctypes.sizeof(Plan))
    sizes = f.gep(starts, [f.add(f.get(I64, plan, Plan.phases), _i64(1))], source_etype=I64)
    axes = f.get(I64, job, Job.batch_axes)
    batch = f.get(PTR, f.first_result(frame), _abi.Buffer.dims)
    first = _i64(0)
    for side in (_abi.CallFrame.args, _abi.CallFrame.rets):
        count = f.get(I64, frame, side, _abi.Buffers.count)
        with f.range(count) as i:
            buffer = f.item(PTR, f.get(PTR, frame, side, _abi.Buffers.items), i)
            place = f.add(first, i)
            data = f.variable(f.get(PTR, buffer, _abi.Buffer.data))
            stride = f.variable(f.item(I64, sizes, place))
            rest = f.variable(entry)
            with f.range(axes) as from_last:
                axis = f.sub(f.sub(axes, from_last), _i64(1))
                full = f.item(I64, batch, axis)
                own = f.item(I64, f.get(PTR, buffer, _abi.Buffer.dims), axis)  # `full`, or 1.
                index = f.urem(f.urem(f.load(rest, typ=I64), full), own)
                step = f.load(stride, typ=I64)
                f.store(f.at(f.load(data, typ=PTR), f.mul(index, step)), data)
                f.store(f.mul(step, own), stride)
                f.store(f.udiv(f.load(rest, typ=I64), full), rest)
            f.store(f.load(data, typ=PTR), f.gep(buffers, [place], source_etype=PTR))
        first = count
    f.ret_void()


def _work(code: ir.Module) -> None:
    """`work(job)` runs tasks until no ticket is left."""
    f = _Function(code, "work", VOID, PTR)
    [job] = f.args
    worker = f.count(job, Job.workers, 1)
    scratch = f.at(f.get(PTR, job, Job.memory), f.mul(worker, f.get(I64, job, Job.stride)))
    entries = f.get(I64, job, Job.entries)
    phase_slot = f.variable(_i64(0))
    located = f.variable(_i64(-1))
    with f.forever() as finished:
        ticket = f.count(job, Job.next, 1)
        f.leave_unless(f.less(ticket, f.get(I64, job, Job.tickets)), finished)
        # The caller waits for this ticket, so the frame, the plan and the scratch are still there.
        plan = f.get(PTR, job, Job.plan)
        starts = f.at(plan, ctypes.sizeof(Plan))
        with f.forever() as found:
            phase = f.load(phase_slot, typ=I64)
            following = f.add(phase, _i64(1))
            stop = f.item(I64, starts, following)
            f.leave_unless(f.not_(f.less(ticket, f.mul(stop, entries))), found)
            f.store(following, phase_slot)
        start = f.item(I64, starts, phase)
        earlier = f.mul(start, entries)
        tasks = f.sub(stop, start)
        entry = f.udiv(f.sub(ticket, earlier), tasks)
        index = f.urem(f.sub(ticket, earlier), tasks)
        buffers = f.at(scratch, f.get(I64, plan, Plan.scratch))
        with f.if_then(f.icmp_signed("!=", entry, f.load(located, typ=I64))):
            f.c("locate", VOID, job, entry, buffers)
            f.store(entry, located)
        f.c("wait_for_tasks", VOID, job, earlier)
        f.indirect(f.get(PTR, job, Job.task), TASK, buffers, phase, index, scratch)
        f.count(job, Job.done, 1)
    f.ret_void()


def _release(code: ir.Module) -> None:
    f = _Function(code, "release", VOID, PTR)
    [job] = f.args
    with f.if_then(f.icmp_signed("==", f.count(job, Job.references, -1), _i64(1))):
        f.c("free", VOID, job)
    f.ret_void()


def _help(code: ir.Module) -> None:
    """A pool thread's part. It rounds and flushes denormals as the caller does."""
    f = _Function(code, "help", VOID, PTR)
    [job] = f.args
    own = f.local(Job.environment.size)
    f.c("fegetenv", I32, own)
    f.c("fesetenv", I32, f.field(job, Job.environment))
    f.c("work", VOID, job)
    f.c("fesetenv", I32, own)
    f.c("release", VOID, job)
    f.ret_void()


def _recruit(code: ir.Module) -> None:
    """`recruit(job, n)` asks the pool for n helpers."""
    f = _Function(code, "recruit", VOID, PTR, I64)
    job, helpers = f.args
    frame = f.get(PTR, job, Job.frame)
    context = f.get(PTR, frame, _abi.CallFrame.context)
    f.c("fegetenv", I32, f.field(job, Job.environment))
    with f.range(helpers):
        f.count(job, Job.references, 1)
        task = code.globals["help"]
        error = f.xla(frame, _abi.Api.schedule, _abi.Schedule, context=context, task=task, data=job)
        with f.if_then(f.icmp_unsigned("!=", error, NULL)):
            f.xla(frame, _abi.Api.destroy_error, _abi.DestroyError, error=error)
            f.count(job, Job.references, -1)
    f.ret_void()


def _dispatch(code: ir.Module) -> None:
    f = _Function(code, DISPATCH, PTR, PTR, PTR)
    frame, task = f.args
    _answer_metadata(f, frame)

    attributes = f.get(PTR, frame, _abi.CallFrame.attrs, _abi.Attributes.items)
    plan = f.get(PTR, f.load(attributes, typ=PTR), _abi.ArrayAttribute.data)
    result = f.first_result(frame)
    axes = f.sub(f.get(I64, result, _abi.Buffer.rank), f.get(I64, plan, Plan.rank))
    product = f.variable(_i64(1))
    with f.range(axes) as axis:
        size = f.item(I64, f.get(PTR, result, _abi.Buffer.dims), axis)
        f.store(f.mul(f.load(product, typ=I64), size), product)
    entries = f.load(product, typ=I64)
    each = f.item(I64, f.at(plan, ctypes.sizeof(Plan)), f.get(I64, plan, Plan.phases))
    tickets = f.mul(each, entries)

    workers = _count_workers(f, frame, f.mul(f.get(I64, plan, Plan.widest), entries))
    operands = f.get(I64, frame, _abi.CallFrame.args, _abi.Buffers.count)
    results = f.get(I64, frame, _abi.CallFrame.rets, _abi.Buffers.count)
    pointers = f.mul(f.add(operands, results), _i64(8))
    used = f.add(f.get(I64, plan, Plan.scratch), pointers)
    stride = f.and_(f.add(used, _i64(LINE - 1)), _i64(-LINE))
    block = f.c("malloc", PTR, f.add(f.mul(stride, workers), _i64(LINE)))
    job = f.c("calloc", PTR, _i64(1), _i64(ctypes.sizeof(Job)))
    with f.if_then(f.or_(f.icmp_unsigned("==", block, NULL), f.icmp_unsigned("==", job, NULL))):
        f.c("free", VOID, block)
        f.c("free", VOID, job)
        f.ret(_out_of_memory(f, frame))
    memory = f.at(block, f.and_(f.neg(f.ptrtoint(block, I64)), _i64(LINE - 1)))

    f.fill(job, Job, references=_i64(1), tickets=tickets, entries=entries, batch_axes=axes)
    f.fill(job, Job, frame=frame, plan=plan, task=task, memory=memory, stride=stride)
    with f.if_then(f.less(_i64(1), workers)):
        f.c("recruit", VOID, job, f.sub(workers, _i64(1)))
    f.c("work", VOID, job)
    f.c("wait_for_tasks", VOID, job, tickets)
    f.c("free", VOID, block)
    f.c("release", VOID, job)
    f.ret(NULL)


def _answer_metadata(f: _Function, frame: Value) -> None:
    """XLA calls a handler once, when it is registered, to ask which FFI it was written for."""
    extension = f.get(PTR, frame, _abi.CallFrame.extension)
    with f.if_then(f.icmp_unsigned("!=", extension, NULL)):
        kind = f.get(I32, extension, _abi.Extension.type)
        with f.if_then(f.icmp_signed("==", kind, I32(_abi.METADATA_EXTENSION))):
            metadata = f.get(PTR, extension, _abi.Extension.metadata)
            major, minor = _abi.version()
            version = f.field(metadata, _abi.Metadata.version)
            f.fill(version, _abi.Version, major=I32(major), minor=I32(minor))
            f.fill(metadata, _abi.Metadata, traits=I32(0))
            f.ret(NULL)


def _count_workers(f: _Function, frame: Value, most: Value) -> Value:
    """As many as the pool has threads, from 1 to `most`. The caller is one of them."""
    threads = f.variable(_i64(1))
    with f.if_then(f.less(_i64(1), most)):
        context = f.get(PTR, frame, _abi.CallFrame.context)
        error = f.xla(
            frame, _abi.Api.count_threads, _abi.CountThreads, context=context, count=threads
        )
        with f.if_then(f.icmp_unsigned("!=", error, NULL)):  # There is no pool.
            f.xla(frame, _abi.Api.destroy_error, _abi.DestroyError, error=error)
    count = f.load(threads, typ=I64)
    count = f.select(f.less(most, count), most, count)
    return f.select(f.less(count, _i64(1)), _i64(1), count)


def _out_of_memory(f: _Function, frame: Value) -> Value:
    text = bytearray(b"Out of memory for a native kernel's scratch space.\0")
    message = ir.GlobalVariable(f.module, ir.ArrayType(I8, len(text)), "out_of_memory")
    message.initializer = ir.Constant(message.value_type, text)  # type: ignore
    message.global_constant = True
    code = I32(_abi.RESOURCE_EXHAUSTED)
    return f.xla(frame, _abi.Api.create_error, _abi.CreateError, message=message, code=code)
