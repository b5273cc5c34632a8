from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from math import prod
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any

import array_api_compat.cupy
import cupy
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
    Semantics,
    Shape,
    Span,
    stage,
)

from . import _device
from ._dense_block import blocks_each, ceil, dense_threads
from ._grid import Grid, shooting_kernels, single_pass_chunk
from ._launch import compile_ahead, shooting_launcher, sweep_launcher

FULL_LANES = 256  # For each multiprocessor. With that many, the loop is bound by memory, not by latency.
CHUNK, DENSE_CHUNK = 128, 64
MIN_DRIVEN_STEPS = 2048  # The loop finishes fewer in the time that the host takes to drive the passes.


@lru_cache(maxsize=256)
def _borrowed(stream: int) -> Any:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


class CupySemantics(Semantics):
    @staticmethod
    def working_on(device: Any) -> AbstractContextManager[Any]:
        """CuPy computes on the current device, wherever its operands are."""
        return _device.device(device).current()

    @staticmethod
    def fingerprint(array: Array) -> Any:
        """This waits for the device, which a stream that is being captured does not allow."""
        with array.device:
            return cupy.cuda.get_current_stream().is_capturing() or Semantics.fingerprint(array.get())

    @staticmethod
    def is_unreadable(value: Any) -> bool:
        """Its generators keep their state on the device, out of reach."""
        return (value.__name__ if isinstance(value, ModuleType) else type(value).__module__).startswith("cupy.random")


class CupyBackend(KernelBackend):
    semantics = CupySemantics
    capabilities = Capabilities("cupy", ("float16", "bfloat16", "float32", "float64"), kernels=True)
    array_types, signature = (cupy.ndarray,), attrgetter("dtype", "shape", "strides", "data.device_id")

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self.gpu = _device.device(self.device)

    @classmethod
    def devices(cls) -> list[str]:
        count = cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.nvrtc.getVersion()
        return [f"cuda:{index} ({_device.device(index).name})" for index in range(count)]

    @classmethod
    @contextmanager
    def borrow(cls, device: int, stream: int) -> Iterator["CupyBackend"]:
        with _device.device(device).current(), _borrowed(stream):
            yield cls(array_api_compat.cupy, device)

    @classmethod
    def adopt(cls, array: Array, source: type[Backend], device: Any = None) -> Array:
        if source.is_on_gpu(array):
            return cupy.from_dlpack(array)
        with cupy.cuda.Device(device):
            return cupy.asarray(source.to_numpy(array))

    @classmethod
    def is_on_gpu(cls, array: Array) -> bool:
        return True

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        return array.get()

    def sampler(self, seed: int) -> Callable[[Shape, str], Array]:
        with self.gpu.current():
            generator = cupy.random.default_rng(seed)

        def draw(shape: Shape, dtype: str) -> Array:
            with self.gpu.current():
                return generator.random(shape, dtype)

        return draw

    def on_host(self, array: Array) -> bool:
        return False

    def pointer(self, array: Array) -> int:
        return array.data.ptr

    def empty(self, shape: Shape, dtype: str) -> Array:
        with self.gpu.current():
            return cupy.empty(shape, dtype)

    def view(self, buffer: Buffer) -> Array:
        dtype, shape, strides = buffer.form
        assert shape is not None
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + ITEMSIZE[dtype]
        memory = cupy.cuda.UnownedMemory(buffer.pointer, max(size, 0), None, self.gpu.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def remembered(self, program: Program, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        return super().remembered(program, (key, self.gpu), make)

    def launcher(self, program: Program, span: Span, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
        return sweep_launcher(self.gpu, program, span, forms)

    def _grid(self, job: Job) -> Grid | None:
        """Of a resolved job that is shot in one launch."""
        on_device = isinstance(job.method, Shooting) and shooting_kernels(job.program)
        return Grid.of(job, self.gpu.multiprocessors) if on_device else None

    def scratch_bytes(self, job: Job) -> int:
        """JAX asks before it knows which card will run the job, so this is enough for any of them."""
        if not self._grid(job):
            return 0
        return max(Grid.of(job, count).scratch_bytes(job.program) for count in self.gpu.multiprocessor_counts())

    def allocates_in_fill(self, job: Job) -> bool:
        def is_driven() -> bool:
            resolved = self.resolve(job)
            return not (job.program.state and (isinstance(resolved.method, Sequential) or self._grid(resolved)))

        return self.remembered(job.program, ("driven", job[1:]), is_driven)

    @classmethod
    def iteration_programs(cls, program: Program, method: Method) -> list[Program]:
        if isinstance(method, Shooting) and shooting_kernels(program):
            return [program]
        return super().iteration_programs(program, method)

    def solver(self, job: Job, forms: tuple[Form, ...]) -> Callable[[bytes], None] | None:
        if isinstance(job.method, Sequential):
            return self.launcher(job.program, job.span, forms)
        return shooting_launcher(self.gpu, job, forms) if self._grid(job) else None

    def lanes_wanted(self) -> int:
        return 4 * FULL_LANES * self.gpu.multiprocessors

    def compile_ahead(self, program: Program, forms: Sequence[Form]) -> None:
        if shooting_kernels(program) and program.channels < FULL_LANES * self.gpu.multiprocessors:
            compile_ahead(self.gpu, program, forms, ["sweep", *shooting_kernels(program)])

    def _can_drive(self, job: Job) -> bool:
        """Whether shooting could pay where the host has to drive its passes."""
        cheap = stage(job.program) or job.program.has_cheap_jacobian
        return bool(cheap) and job.steps >= MIN_DRIVEN_STEPS and self.has_kernels(job._replace(method=Shooting()))

    def choose(self, job: Job) -> Method:
        lanes, on_device = prod(job.batch) * job.program.channels, shooting_kernels(job.program)
        if not self.has_kernel(job.program):
            return super().choose(job)
        if not on_device and not self._can_drive(job):
            return Sequential()
        if stage(job.program):
            chunks = ceil(job.steps, self.chunk(job))
            patience = 1 if chunks < 32 else 2 if chunks < 256 else 4
            return Shooting(patience=patience, trial=patience == 1 and not on_device) if chunks >= 8 else Sequential()
        speedup = min(job.steps / CHUNK, FULL_LANES * self.gpu.multiprocessors / lanes)  # Of one pass, over the loop.
        if speedup < 2:
            return Sequential()
        return Shooting(patience=1 if speedup < 16 else 3 if speedup < 64 else 6)

    def chunk(self, job: Job) -> int:
        on_device = shooting_kernels(job.program)
        if staged := stage(job.program):
            blocks = blocks_each(dense_threads(staged)) * self.gpu.multiprocessors
            return max(DENSE_CHUNK if on_device else CHUNK, ceil(job.steps, max(1, blocks // prod(job.batch))))
        if on_device:
            return single_pass_chunk(job, self.gpu.multiprocessors) or CHUNK
        return max(CHUNK, super().chunk(job))

    def describe(self, job: Job) -> tuple[str | None, str]:
        if not self.has_kernels(job):
            return super().describe(job)
        if (grid := self._grid(job)) or isinstance(job.method, Sequential):
            name = grid.kernel if grid else "sequential"
            return f"generated CUDA kernel `{name}`", "it is one launch, and the host waits for nothing"
        return "generated CUDA sweeps", "the host reads one flag after each iteration"
