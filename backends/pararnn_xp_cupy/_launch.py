"""Compiles a job's kernel, and packs its arguments."""

import struct
import sys
from collections.abc import Callable, Sequence
from math import prod

from pararnn_xp import InputError, Shooting
from pararnn_xp.plugin import ITEMSIZE, Form, Job, Program, Span, address, stage

from ._arrays import WARP, Signature, with_guess
from ._dense_block import ceil
from ._device import Device, Kernel
from ._grid import Grid, block_threads
from ._source import source

MIN_RANK = 2  # Batch and channels, so that a batch of one needs no kernel of its own.
NULL = bytes(8)


def _layout(program: Program, span: Span, forms: tuple[Form, ...]) -> tuple[bytes, int]:
    """The struct `Layout`, and its rank."""
    (chunks, *shape), arrays = address(program, span, forms)
    padding = max(0, MIN_RANK - len(shape))
    words = [prod(shape), *[1] * padding, *shape, chunks, span.steps]
    for form, (offset, column, time, (chunk, *lanes), edge) in zip(forms, arrays, strict=True):
        if any(stride % ITEMSIZE[form.dtype] for stride in (column, time, chunk, *lanes)):
            raise InputError(
                f"A CUDA array of {form.dtype} has the strides {form.strides}, which the device cannot read."
            )
        if form.shape is not None:
            words += [offset, column, time, chunk, *[0] * padding, *lanes, *edge]
    return struct.pack(f"{len(words)}q", *words), len(shape) + padding


def _kernel(device: Device, program: Program, signature: Signature) -> Kernel:
    return device.kernel(source(program, signature), signature.kernel)


def compile_ahead(device: Device, program: Program, operands: Sequence[Form], kernels: Sequence[str]) -> None:
    """For operands that lie in memory as these do, at any batch size and length."""
    pairs = zip(operands, program.operands, strict=True)
    steps = max((form.shape[-2] for form, port in pairs if form.shape and port.role == "input"), default=1)
    forms = [*operands, *(Form.contiguous((steps, program.extent(port)), port.dtype) for port in program.results)]
    for kernel in kernels:
        _kernel(device, program, Signature.of(kernel, program, forms, steps, MIN_RANK))


def sweep_launcher(device: Device, program: Program, span: Span, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
    """The launcher writes the loop's status too, if it is given an address for it."""
    layout, rank = _layout(program, span, forms)
    kernel = _kernel(device, program, Signature.of("sweep", program, forms, span.length, rank))
    lanes, size = prod(span.batch) * program.channels * (span.chunks or 1), 8 * len(forms)
    threads = block_threads(program, "sweep")
    if stage(program):
        blocks = lanes
    else:
        threads = threads if lanes >= 8 * WARP * device.multiprocessors else WARP  # Small blocks spread few lanes.
        blocks = ceil(lanes, threads)
    return lambda words: kernel.launch(blocks, threads, (words[:size], layout, words[size : size + 8] or NULL))


def shooting_launcher(device: Device, job: Job, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
    program, method, largest = job.program, job.method, Grid.of(job, device.multiprocessors)
    assert isinstance(method, Shooting)
    extended = with_guess(program, len(forms) - len(program.results))
    layout, rank = _layout(extended, job.span, forms)
    kernel = _kernel(device, program, Signature.of(largest.kernel, program, forms, job.steps, rank))
    grid = Grid.of(job, device.multiprocessors, kernel.resident_blocks(largest.threads))
    schedule = struct.pack("5q", grid.chunk, grid.width, grid.blocks, method.max_iters, method.patience)
    size = 8 * len(forms)

    def launch(words: bytes) -> None:
        status, scratch = words[size : size + 8], words[size + 8 :]
        device.clear(int.from_bytes(scratch, sys.byteorder), grid.counters)
        structs = words[:size], layout, status, scratch, schedule
        kernel.launch(grid.teams * grid.blocks, grid.threads, structs, cooperative=grid.blocks > 1)

    return launch
