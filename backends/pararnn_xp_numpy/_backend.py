import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from pararnn_xp import Sequential, Shooting
from pararnn_xp.plugin import (
    ITEMSIZE,
    Array,
    Backend,
    Buffer,
    Capabilities,
    Form,
    Job,
    KernelBackend,
    Method,
    Program,
    Shape,
    Span,
    stage,
)

from . import _choice
from ._costs import narrow_width
from ._dense_kernel import dense_kernel
from ._dense_launch import dense_launcher
from ._jit import host
from ._launch import compile_ahead, make_launcher
from ._memory import HUGE_BYTES, address_of, aligned, prefer_huge_pages, viewed
from ._replay import Recording
from ._target import LANES
from ._threads import thread_count

MIN_ALIGNED = 2**14  # Elements. A smaller array is not worth the microsecond that aligning it takes.
_LOOP_STATUS = Backend(np, "cpu").loop_status().tobytes()


class NumpyBackend(KernelBackend):
    capabilities = Capabilities("numpy", ("float16", "bfloat16", "float32", "float64"), kernels=True)
    array_types, signature = (np.ndarray,), attrgetter("dtype", "shape", "strides")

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

    pointer, view = staticmethod(address_of), staticmethod(viewed)
    lanes_wanted = staticmethod(_choice.lanes_wanted)

    def empty(self, shape: Shape, dtype: str) -> Array:
        return np.empty(shape, dtype) if prod(shape) < MIN_ALIGNED else aligned(shape, dtype)

    def fill(self, job: Job, operands: Sequence[Any], guess: Sequence[Buffer], results: Sequence[int]) -> None:
        states = prod(job.batch) * job.steps * job.program.channels * job.program.slots
        if 32 * states >= HUGE_BYTES:  # A result seldom has over 32 bytes for each number of a state.
            for address, (shape, dtype) in zip(results, self.filled_types(job), strict=True):
                prefer_huge_pages(address, prod(shape) * ITEMSIZE[dtype])
        super().fill(job, operands, guess, results)

    def launcher(self, program: Program, span: Span, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
        return (dense_launcher if stage(program) else make_launcher)(program, span, forms)

    def solver(self, job: Job, forms: tuple[Form, ...]) -> Callable[[bytes], None] | None:
        has_guess = len(forms) > len(job.program.operands) + len(job.program.results)
        if isinstance(job.method, Shooting) and self.has_kernels(job) and not has_guess:
            return Recording(self, job, forms)
        if not isinstance(job.method, Sequential):
            return None
        sweep = self.launcher(job.program, job.span, forms)

        def solve(words: bytes) -> None:
            sweep(words)
            ctypes.memmove(int.from_bytes(words[-8:], sys.byteorder), _LOOP_STATUS, len(_LOOP_STATUS))

        return solve

    def choose(self, job: Job) -> Method:
        if not self.has_kernel(job.program):
            return super().choose(job)
        staged = stage(job.program)
        method = _choice.dense_method(job, staged) if staged else _choice.scalar_method(job)
        return method if self.has_kernels(job._replace(method=method)) else Sequential()

    def chunk(self, job: Job) -> int:
        return _choice.chunk(job) if self.has_kernel(job.program) else super().chunk(job)

    def compile_ahead(self, program: Program, forms: Sequence[Form]) -> None:
        storage = tuple(form.dtype for form in forms)
        others = storage[len(program.state) :]
        if stage(program):
            twin = self.iteration_programs(program, Shooting())[0]
            if stage(twin):
                dense_kernel(twin, (*(port.dtype for port in twin.state), *others))
            return
        compile_ahead(program, storage, {LANES, narrow_width(program)})
        if swept := _choice.swept_by_shooting(program):
            compile_ahead(swept, (swept.state[0].dtype, *others))
            for each in self.iteration_programs(program, Shooting())[1:]:  # Their params are Python floats.
                compile_ahead(each, tuple("float64" if port.role == "param" else port.dtype for port in each.operands))

    def describe(self, job: Job) -> tuple[str | None, str]:
        if not self.has_kernels(job):
            return super().describe(job)
        if stage(job.program):
            return "generated CPU kernel for a dense cell", "the cell's matrices fit in the cache"
        return "generated CPU kernel", "the cell unrolls into scalar code"
