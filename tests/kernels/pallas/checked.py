"""The interpreter, with every address checked."""

import collections
import dataclasses

import jax
import jax.experimental.pallas.tpu  # Else JAX 0.11 imports it in a first run, and traces again.
import numpy as np

from functad.kernels.pallas._interpret import Interpreter


@dataclasses.dataclass(frozen=True)
class Checked(Interpreter):
    """Records reads and writes. `verify` finds any out of bounds, racing, repeated or missing."""

    log: list = dataclasses.field(default_factory=list, compare=False)
    outputs: dict = dataclasses.field(default_factory=dict, compare=False)
    identity: object = dataclasses.field(default_factory=object)  # Kernels are cached by target.

    def launch(self, body, blocks, outs, *args):
        def watched(block, thread, *refs):
            for ref in refs[len(args) :]:
                self.outputs[id(ref)] = ref
            body(block, thread, *refs)

        return super().launch(watched, blocks, outs, *args)

    def load(self, ref, index):
        assert id(ref) not in self.outputs, "a kernel reads its output"
        self.note("read", ref, index, True)
        return super().load(ref, index)

    def store(self, ref, index, value, mask):
        assert id(ref) in self.outputs, "a kernel writes its input"
        self.note("write", ref, index, mask)
        super().store(ref, index, value, mask)

    def load_scratch(self, ref, index):
        self.note("scratch", ref, index, True)
        return Interpreter.load(self, ref, index)

    def store_scratch(self, ref, index, value):
        self.outputs.pop(id(ref), None)
        self.note("scratch", ref, index, True)
        Interpreter.store(self, ref, index, value, True)

    def note(self, kind, ref, index, mask):
        name = (kind, id(ref), ref.shape[0])

        def record(index, mask):
            index, mask = np.broadcast_arrays(index, mask)
            self.log.append((name, index[mask]))

        if isinstance(index, jax.core.Tracer):
            jax.debug.callback(record, index, mask)
        else:
            record(index, mask)

    def verify(self, runs):
        jax.effects_barrier()
        writes = collections.defaultdict(list)
        for (kind, ref, size), index in self.log:
            assert ((index >= 0) & (index < size)).all(), f"a {kind} is out of bounds"
            if kind == "scratch":
                assert (index % index.size == np.arange(index.size)).all(), "threads share scratch"
            if kind == "write":
                writes[ref, size].append(index)
        assert writes and len(writes) == len(self.outputs), "an output is never written"
        for (_, size), indices in writes.items():
            counts = np.bincount(np.concatenate(indices), minlength=size)
            assert counts.max() <= runs, "two writes race"
            assert counts.min() >= runs, "a place is never written"
