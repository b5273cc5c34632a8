import ctypes
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from pararnn_xp import Sequential, Shooting
from pararnn_xp.plugin import (
    ITEMSIZE,
    LOOP_STATUS,
    Array,
    Buffer,
    Capabilities,
    Form,
    Job,
    KernelBackend,
    Launcher,
    Method,
    Program,
    Shape,
    Span,
    can_unroll,
    has_kernel,
    is_affine,
    iteration_programs,
    stage,
)

from ._costs import chunks_time, dense_cycles, loop_time, narrow_width
from ._dense_kernel import dense_kernel, tile
from ._dense_launch import dense_launcher
from ._jit import host
from ._launch import compile_ahead, make_launcher
from ._pages import MIN_BYTES, prefer_huge_pages
from ._target import LANES
from ._threads import thread_count

MAX_SHOOTING_SLOTS = 4  # A chunk's Jacobian costs the cube of this.
SHOOTING_CYCLES = 1e6  # That it spends in Python.
MIN_DENSE_CHUNK, MIN_DENSE_CYCLES = 512, 1e7
# `array.ctypes.data` takes a microsecond. In NumPy's ABI the address comes right after the object's header.
_DATA, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address
_LOOP_STATUS = np.array(LOOP_STATUS, np.float32).tobytes()


class NumpyBackend(KernelBackend):
    capabilities = Capabilities("numpy", ("float16", "bfloat16", "float32", "float64"), kernels=True)

    @classmethod
    def devices(cls) -> list[str]:
        if find_spec("numba") is None:
            raise ModuleNotFoundError("No module named 'numba'. The extra `cpu` installs it.")
        return [f"cpu ({host()[0]}, {thread_count()} threads)"]

    @classmethod
    def borrow(cls, device: int, stream: int) -> AbstractContextManager["NumpyBackend"]:
        return nullcontext(cls(np, "cpu"))

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        return array

    def pointer(self, array: Array) -> int:
        return _word_at(id(array) + _DATA).value

    def view(self, buffer: Buffer) -> Array:
        dtype, shape, strides = buffer.form
        interface = {
            "version": 3,
            "data": (buffer.pointer, False),
            "typestr": np.dtype(dtype).str,
            "shape": shape,
            "strides": strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def empty(self, shape: Shape, dtype: str) -> Array:
        size = prod(shape) * ITEMSIZE[dtype]
        if size < 2**16:
            return np.empty(shape, dtype)
        memory = np.empty(size + 64, np.uint8)  # Aligned, so that no vector's store straddles two cache lines.
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)

    def fill(self, job: Job, operands: Sequence[Any], guess: Sequence[Buffer], results: Sequence[int]) -> None:
        if 32 * prod(job.batch) * job.steps * job.program.channels * job.program.slots >= MIN_BYTES:  # A quick bound.
            for address, (shape, dtype) in zip(results, self.filled_types(job), strict=True):
                prefer_huge_pages(address, prod(shape) * ITEMSIZE[dtype])
        super().fill(job, operands, guess, results)

    def launcher(self, program: Program, span: Span, forms: tuple[Form, ...]) -> Launcher:
        return (dense_launcher if stage(program) else make_launcher)(program, span, forms)

    def solver(self, job: Job, forms: tuple[Form, ...]) -> Launcher | None:
        if not isinstance(job.method, Sequential):
            return None
        sweep = self.launcher(job.program, Span.whole(job.batch, job.steps), forms)

        def solve(words: bytes) -> None:
            sweep(words)
            ctypes.memmove(int.from_bytes(words[-8:], sys.byteorder), _LOOP_STATUS, len(_LOOP_STATUS))

        return solve

    def lanes_wanted(self) -> int:
        return 2 * LANES * thread_count()

    def _tracking(self, program: Program) -> Program | None:
        """What shooting would sweep, if that could ever beat the loop."""
        if program.slots > MAX_SHOOTING_SLOTS or 2 * program.channels > self.lanes_wanted():
            return None
        tracking = iteration_programs(program, Shooting())[0]
        return tracking if can_unroll(tracking) else None

    def _dense_lanes(self) -> int:
        return tile()[0] * thread_count()

    def choose(self, job: Job) -> Method:
        if not has_kernel(job.program):
            return super().choose(job)
        if staged := stage(job.program):
            chunks = self._dense_lanes() // prod(job.batch)
            long = job.steps >= MIN_DENSE_CHUNK * chunks and job.steps * dense_cycles(staged) > MIN_DENSE_CYCLES
            pays = chunks >= 4 and long and self.has_kernels(job._replace(method=Shooting()))
            return Shooting(patience=1, max_iters=3, trial=True) if pays else Sequential()
        loop = job.steps * loop_time(job.program, prod(job.batch))
        if loop < SHOOTING_CYCLES or not (tracking := self._tracking(job.program)):
            return Sequential()
        chunk = self.chunk(job)
        one_pass = chunk * chunks_time(tracking, prod(job.batch) * (job.steps // chunk))
        if is_affine(job.program):  # The second pass is the last, and is short if the cell forgets.
            return Shooting(patience=1, max_iters=4) if loop > 1.5 * (SHOOTING_CYCLES + one_pass) else Sequential()
        if loop > 2.2 * SHOOTING_CYCLES + 5 * one_pass:  # A stall would cost little.
            return Shooting(patience=1, max_iters=8)
        pays = loop > 2 * SHOOTING_CYCLES + 1.3 * one_pass
        return Shooting(patience=1, max_iters=3, trial=True) if pays else Sequential()

    def chunk(self, job: Job) -> int:
        if not has_kernel(job.program):
            return super().chunk(job)
        if stage(job.program):
            return max(1, job.steps // max(2, self._dense_lanes() // prod(job.batch)))
        # An affine cell has no latency to hide with a second vector, and fewer streams suit the memory.
        lanes = self.lanes_wanted() // (2 if is_affine(job.program) else 1)
        count = max(2, lanes // (prod(job.batch) * job.program.channels))
        size = max(1, job.steps // count)
        # An odd number of cache lines, so that the chunks' streams do not compete for one set of the cache.
        return size if size < 32 * LANES else size - (size + LANES) % (2 * LANES)

    def compile_ahead(self, program: Program, forms: Sequence[Form]) -> None:
        storage = tuple(form.dtype for form in forms)
        others = storage[len(program.state) :]
        if stage(program):
            twin = self.iteration_programs(program, Shooting())[0]
            if stage(twin):
                dense_kernel(twin, (*(port.dtype for port in twin.state), *others))
            return
        compile_ahead(program, storage, {LANES, narrow_width(program)})
        if tracking := self._tracking(program):
            compile_ahead(tracking, (tracking.state[0].dtype, *others))
            for each in iteration_programs(program, Shooting())[1:]:  # Their params are Python floats.
                compile_ahead(each, tuple("float64" if port.role == "param" else port.dtype for port in each.operands))

    def describe(self, job: Job) -> tuple[str | None, str]:
        if not self.has_kernels(job):
            return super().describe(job)
        if stage(job.program):
            return "generated CPU kernel for a dense cell", "the cell's matrices fit in the cache"
        return f"generated CPU kernel, {LANES} lanes wide", "the cell unrolls into scalar code"
