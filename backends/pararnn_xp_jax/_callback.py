"""Runs a kernel on XLA's own buffers and stream. The interface is experimental, so it is used only here."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from pararnn_xp import Auto
from pararnn_xp.plugin import Array, Buffer, Form, Job, KernelBackend, Program, Shape, Span, kernels_for

from ._private import add_buffer_callback

KernelCall = Callable[..., list[Array]]
CALLBACK_WORK = 150_000  # XLA does about this many operations on single numbers while a callback starts.
FEW_STEPS = 8


@lru_cache(maxsize=4096)
def _form(shape: Shape, dtype: Any) -> Form:
    return Form.contiguous(shape, np.dtype(dtype).name)


def _buffers(kernels: KernelBackend, arrays: Sequence[Any], platform: str) -> list[Buffer]:
    if platform == "cpu":
        return [Buffer(kernels.pointer(x), _form(x.shape, x.dtype)) for x in map(np.asarray, arrays)]
    return [Buffer(x.__cuda_array_interface__["data"][0], _form(tuple(x.shape), x.dtype)) for x in arrays]


def _borrowed(platform: str, context: Any, result: Any) -> Any:
    backend = kernels_for(platform)
    assert backend is not None
    return backend.borrow(*((0, 0) if platform == "cpu" else (result.__dlpack_device__()[1], context.stream)))


def planner(platform: str | None) -> KernelBackend | None:
    """The platform's kernels, to ask about a job, not to run one."""
    backend = kernels_for(platform) if platform else None
    if backend is None:
        return None
    with backend.borrow(0, 0) as kernels:
        return kernels


def _fill(job: Job, platform: str, context: Any, results: Sequence[Any], *arrays: Any) -> None:
    with _borrowed(platform, context, results[0]) as kernels:
        buffers, operands = _buffers(kernels, arrays, platform), len(job.program.operands)
        filled = [result.pointer for result in _buffers(kernels, results, platform)]
        kernels.fill(job, buffers[:operands], buffers[operands:], filled)


def is_left_to_xla(job: Job, platform: str) -> bool:
    """Whether `auto` has so little to do that XLA's own code finishes before a callback could start.

    XLA rounds differently, which a longer nonlinear run could amplify until it parted from the other methods' result.
    """
    work = prod(job.batch) * job.steps * job.program.channels * sum(node.size for node in job.program.graph.nodes)
    small = platform == "cpu" and work < CALLBACK_WORK and (job.steps <= FEW_STEPS or job.program.is_affine)
    return isinstance(job.method, Auto) and (job.steps == 1 or small)


@lru_cache(maxsize=1024)
def _planned(job: Job, platform: str) -> tuple[Job, list[jax.ShapeDtypeStruct]] | None:
    """The resolved job and what it fills. Scratch memory is a result, so that XLA owns it."""
    kernels = planner(platform)
    if kernels is None or is_left_to_xla(job, platform) or not kernels.has_kernels(job):
        return None
    return kernels.resolve(job), [jax.ShapeDtypeStruct(*each) for each in kernels.filled_types(job)]


@lru_cache(maxsize=1024)
def kernel_call(job: Job, platform: str) -> KernelCall | None:
    """The job as a function of its operands and any guess, or None if it has no kernels on the platform."""
    if (planned := _planned(job, platform)) is None:
        return None
    call = buffer_callback(partial(_fill, planned[0], platform), planned[1])
    return lambda *arrays: call(*arrays)[: len(job.program.results) + 1]


def later_calls(module: Any, job: Job, platform: str, count: int) -> Callable[[Job], KernelCall | None]:
    """`kernel_call`, on `count` arrays, for a part of the batch whose size is settled when `module` is compiled.

    No callback can be added by then, so this adds one now, which reads the batch off its first result.
    """

    def fill(context: Any, *buffers: Any) -> tuple[()]:
        planned = _planned(job._replace(batch=tuple(buffers[count].shape[: len(job.batch)])), platform)
        assert planned is not None
        _fill(planned[0], platform, context, buffers[count:], *buffers[:count])
        return ()

    def call_for(part: Job) -> KernelCall | None:
        if (planned := _planned(part, platform)) is None:
            return None
        return lambda *arrays: list(call(planned[1], *arrays))[: len(job.program.results) + 1]

    call = add_buffer_callback(module, fill, platform)
    return call_for


def sweep_call(program: Program, span: Span, operands: list[Array], results: list[Any], platform: str) -> list[Array]:
    """One sweep. Each of `results` is an array to update, or just the shape and type of a new one."""

    def launch(context: Any, filled: list[Any], *arrays: Any) -> None:
        with _borrowed(platform, context, filled[0]) as kernels:
            kernels.launch(program, span, *(_buffers(kernels, each, platform) for each in (arrays[:count], filled)))

    count = len(operands)
    updated = [at for at, each in enumerate(results) if not isinstance(each, jax.ShapeDtypeStruct)]
    call = buffer_callback(launch, results, input_output_aliases=dict(enumerate(updated, count)))
    return call(*operands, *(results[at] for at in updated))
