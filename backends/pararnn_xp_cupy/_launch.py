"""Lays a program out on the grid, and packs its kernel's arguments."""

import struct
import sys
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pararnn_xp import InputError, Shooting
from pararnn_xp.plugin import (
    ITEMSIZE,
    Form,
    Job,
    Launcher,
    Link,
    Program,
    Span,
    address,
    contiguous,
    edge_of,
    is_affine,
    stage,
)

from ._arrays import WARP, Signature
from ._cell import steps_ahead, with_guess
from ._dense_block import ceil, dense_threads
from ._device import Device, Kernel
from ._source import block_threads, source

MIN_RANK = 2  # Batch and channels, so that a batch of one needs no kernel of its own.
MAX_BLOCKS_EACH = 16  # Of a multiprocessor. This bounds the scratch memory before any kernel is compiled.
WINDOW_LANES = 12  # For each multiprocessor. With fewer, blocks that each cover all of time leave too many idle.
MAX_WINDOW_SLOTS, MIN_WINDOW_CHUNK = 2, 4  # Beyond these the links cost more than reading the inputs again.
SUMMARY_BYTES, TEAM_BYTES = 16, 32
NULL = bytes(8)


def _layout(program: Program, span: Span, forms: tuple[Form, ...]) -> tuple[bytes, int]:
    """The struct `Layout`, and its rank."""
    (chunks, *shape), arrays = address(program, span, forms)
    padding = max(0, MIN_RANK - len(shape))
    words = [prod(shape), *[1] * padding, *shape, chunks, span.steps]
    for port, form, (offset, column, time, (chunk, *lanes)) in zip(
        (*program.operands, *program.results), forms, arrays, strict=True
    ):
        if any(stride % ITEMSIZE[form.dtype] for stride in (column, time, chunk, *lanes)):
            raise InputError(
                f"A CUDA array of {form.dtype} has the strides {form.strides}, which the device cannot read."
            )
        if form.shape is not None:
            words += [offset, column, time, chunk, *[0] * padding, *lanes, *edge_of(program, span, port)]
    return struct.pack(f"{len(words)}q", *words), len(shape) + padding


def kernel_for(device: Device, program: Program, signature: Signature) -> Kernel:
    return device.kernel(source(program, signature), signature.kernel)


def compile_ahead(device: Device, program: Program, operands: Sequence[Form], kernels: Sequence[str]) -> None:
    """For operands that lie in memory as these do, at any batch size and length."""
    timed = [
        form.shape[-2]
        for form, port in zip(operands, program.operands, strict=True)
        if form.shape and port.role == "input"
    ]
    steps = max(timed, default=1)
    forms = [*operands, *(contiguous((steps, program.extent(port)), port.dtype) for port in program.results)]
    for kernel in kernels:
        kernel_for(device, program, Signature.of(kernel, program, forms, steps, MIN_RANK))


def sweep_launcher(device: Device, program: Program, span: Span, forms: tuple[Form, ...]) -> Launcher:
    """The launcher writes the loop's status too, if it is given an address for it."""
    layout, rank = _layout(program, span, forms)
    kernel = kernel_for(device, program, Signature.of("sweep", program, forms, span.length, rank))
    lanes, size = prod(span.batch) * program.channels * (span.chunks or 1), 8 * len(forms)
    # Small blocks spread few lanes over more multiprocessors.
    threads = block_threads(program, False) if lanes >= 8 * WARP * device.multiprocessors else WARP
    blocks = ceil(lanes, threads)
    if staged := stage(program, tuple(form.dtype for form in forms[: len(program.operands)])):
        blocks, threads = lanes, dense_threads(staged)
    return lambda words: kernel.launch(blocks, threads, (words[:size], layout, words[size : size + 8] or NULL))


def can_use_windows(program: Program) -> bool:
    return program.slots <= MAX_WINDOW_SLOTS and is_affine(program) and steps_ahead(program, True) >= MIN_WINDOW_CHUNK


def window_chunk(device: Device, job: Job) -> int:
    """The steps in a chunk of the kernel `windows`, or zero if that does not suit the job."""
    fills = prod(job.batch) * job.program.channels >= WINDOW_LANES * device.multiprocessors
    return steps_ahead(job.program, True) if fills and can_use_windows(job.program) else 0


class Grid(NamedTuple):
    """Of a kernel that runs chunks at once. Its source explains it."""

    kernel: str
    threads: int
    width: int
    teams: int
    blocks: int

    @staticmethod
    def of(device: Device, job: Job, resident: int) -> "Grid":
        assert isinstance(job.method, Shooting) and job.method.chunk
        lanes, threads = prod(job.batch) * job.program.channels, block_threads(job.program, True)
        if job.method.chunk <= window_chunk(device, job) and job.method.max_iters > 1:
            width = WARP if lanes >= 4 * WINDOW_LANES * device.multiprocessors else WARP // 2
            return Grid("windows", threads, width, ceil(lanes, width), 1)
        width = min(WARP, 1 << (lanes - 1).bit_length())
        teams = ceil(lanes, width)
        wanted = ceil(job.steps, job.method.chunk * (threads // width))
        return Grid("shooting", threads, width, teams, max(1, min(wanted, resident // teams)))

    @staticmethod
    def largest(device: Device, job: Job) -> "Grid":
        return Grid.of(device, job, MAX_BLOCKS_EACH * device.multiprocessors)

    @property
    def counters(self) -> int:
        return SUMMARY_BYTES + self.teams * TEAM_BYTES


def scratch_bytes(device: Device, job: Job) -> int:
    program, grid = job.program, Grid.largest(device, job)
    totals = sum(port.width for port in program.results if port.role == "total")
    posted = Link.width(program.slots) * ITEMSIZE[program.state[0].dtype] + 8 * totals
    return grid.counters + (grid.teams * grid.blocks * grid.width * posted if grid.blocks > 1 else 0)


def shooting_launcher(device: Device, job: Job, forms: tuple[Form, ...]) -> Launcher:
    program, method, largest = job.program, job.method, Grid.largest(device, job)
    assert isinstance(method, Shooting) and method.chunk
    extended = with_guess(program, len(forms) > len(program.operands) + len(program.results))
    layout, rank = _layout(extended, Span.whole(job.batch, job.steps), forms)
    kernel = kernel_for(device, program, Signature.of(largest.kernel, extended, forms, job.steps, rank))
    grid = Grid.of(device, job, min(kernel.resident_blocks(largest.threads), largest.teams * largest.blocks))
    shortest = ceil(job.steps, grid.blocks * grid.threads // grid.width)
    chunk = method.chunk if shortest <= method.chunk else ceil(shortest, 16) * 16
    schedule = struct.pack("5q", chunk, grid.width, grid.blocks, method.max_iters, method.patience)
    size = 8 * len(forms)

    def launch(words: bytes) -> None:
        status, scratch = words[size : size + 8], words[size + 8 :]
        device.clear(int.from_bytes(scratch, sys.byteorder), grid.counters)
        kernel.launch(
            grid.teams * grid.blocks, grid.threads, (words[:size], layout, status, scratch, schedule), grid.blocks > 1
        )

    return launch
