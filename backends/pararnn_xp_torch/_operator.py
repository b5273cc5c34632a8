"""`pararnn_xp::solve`: one job as a torch operator. It has no autograd of its own; `_autograd` adds that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch

from pararnn_xp import namespace
from pararnn_xp.plugin import Backend, Borrower, Buffer, Form, Job, KernelBackend, Shape, kernels_for

xp = namespace(torch.empty(0))

_library = torch.library.Library("pararnn_xp", "DEF")
_library.define(
    "solve(str program, SymInt[] batch, SymInt steps, Tensor[] arrays, int[] places, Scalar[] numbers) -> Tensor[]"
)


def call(job: Job, values: Sequence[Any]) -> list[torch.Tensor]:
    """`values` are the operands, tensors or numbers, and then any guess."""
    places = [at for at, value in enumerate(values) if not isinstance(value, torch.Tensor)]
    arrays = [value for value in values if isinstance(value, torch.Tensor)]
    numbers = [values[at] for at in places]
    return torch.ops.pararnn_xp.solve.default(job.encode(), job.batch, job.steps, arrays, places, numbers)


def kernels_on(device: torch.device) -> AbstractContextManager[KernelBackend] | None:
    """The backend whose kernels run on this device, on torch's current stream."""
    backend = kernels_for("rocm" if device.type == "cuda" and torch.version.hip else device.type)
    if backend is None:
        return None
    return backend.borrow(device.index, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)


class TensorBackend(Backend):
    """The core's solvers, on tensors."""

    def __init__(self, xp: Any, device: torch.device) -> None:
        super().__init__(xp, device)
        self.call_width = 256 if device.type == "cpu" else 2**16

    @staticmethod
    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """torch's settings for TF32 and bfloat16 are shared by all threads, so float64 gets around them."""
        if left.dtype == torch.float32 and (left.is_cpu or left.is_cuda):
            setting = (torch.backends.cuda if left.is_cuda else torch.backends.mkldnn).matmul.fp32_precision
            if setting not in ("none", "ieee") or torch.is_autocast_enabled(left.device.type):
                return (left.double() @ right.double()).float()
        return left @ right


@lru_cache(maxsize=4096)
def _form(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Form:
    return Form(str(dtype).removeprefix("torch."), tuple(shape), tuple(dtype.itemsize * stride for stride in strides))


def _buffer(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return Buffer(value.data_ptr(), _form(value.dtype, value.shape, value.stride()))


class TensorBorrower(Borrower, TensorBackend):
    def __init__(self, device: torch.device, kernels: KernelBackend | None = None) -> None:
        super().__init__(xp, device)
        self.kernels = kernels

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def launch(self, program: Any, span: Any, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        self.kernels.launch(program, span, [*map(_buffer, operands)], [*map(_buffer, results)])
        return results


def direct_call(job: Job, operands: Sequence[Any]) -> Callable[[Sequence[Any]], list[torch.Tensor]] | None:
    """What the operator does for CPU operands that lie in memory as these do, if that is a single call."""
    with kernels_on(device := torch.device("cpu")) or nullcontext() as kernels:
        if kernels is None or not kernels.has_kernels(job):
            return None
        return kernels.direct(job, [*map(_buffer, operands)], TensorBorrower(device).empty, torch.Tensor.data_ptr)


def _empty(types: Sequence[tuple[Any, str]], like: torch.Tensor) -> list[torch.Tensor]:
    return [like.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in types]


@torch.library.impl(_library, "solve", "CompositeExplicitAutograd")
def _solve(
    program: str, batch: list[int], steps: int, arrays: list[torch.Tensor], places: list[int], numbers: list[Any]
) -> list[torch.Tensor]:
    job, device = Job.decode(program, tuple(batch), steps), arrays[0].device
    values: list[Any] = list(arrays)
    for at, number in zip(places, numbers, strict=True):
        values.insert(at, number)
    operands = len(job.program.operands)
    with kernels_on(device) or nullcontext() as kernels:
        if kernels is None or not kernels.has_kernels(job):
            solver = TensorBackend(xp, device)
        elif kernels.allocates_in_fill(job):
            solver, job = TensorBorrower(device, kernels), kernels.resolve(job)
        else:
            results, buffers = _empty(kernels.filled_types(job), arrays[0]), [_buffer(value) for value in values]
            kernels.fill(job, buffers[:operands], buffers[operands:], [result.data_ptr() for result in results])
            return results[: len(job.program.results) + 1]
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            results = solver.run(job, values[:operands], values[operands:])
    # `_fake` promises contiguous results with memory of their own. A kernel's outputs are so already.
    fresh = [port.role == "output" and isinstance(solver, Borrower) for port in job.program.results] + [False]
    return [x if own else x.clone(memory_format=torch.contiguous_format) for x, own in zip(results, fresh, strict=True)]


@torch.library.register_fake("pararnn_xp::solve", lib=_library)
def _fake(program: str, batch: list[int], steps: int, arrays: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    return _empty(Job.decode(program, tuple(batch), steps).result_types(), arrays[0])
