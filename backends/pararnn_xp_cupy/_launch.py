"""Lays a program out on the grid, and packs its kernel's arguments."""

import struct
import sys
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pararnn_xp import InputError, Shooting
from pararnn_xp.plugin import ITEMSIZE, Form, Job, Launcher, Link, Program, Span, address, contiguous, edge_of, stage

from ._arrays import WARP, Signature
from ._cell import with_guess
from ._dense_block import ceil, dense_threads
from ._device import Device, Kernel
from ._source import block_threads, source

MIN_RANK = 2  # Batch and channels, so that a batch of one needs no kernel of its own.
MAX_BLOCKS_EACH = 16  # Of a multiprocessor. This bounds the scratch memory before any kernel is compiled.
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


class Grid(NamedTuple):
    """Of the shooting kernel, whose source explains it."""

    threads: int
    width: int
    teams: int
    blocks: int

    @staticmethod
    def of(job: Job, resident: int) -> "Grid":
        assert isinstance(job.method, Shooting) and job.method.chunk
        lanes, threads = prod(job.batch) * job.program.channels, block_threads(job.program, True)
        width = min(WARP, 1 << (lanes - 1).bit_length())
        teams = ceil(lanes, width)
        wanted = ceil(job.steps, job.method.chunk * (threads // width))
        return Grid(threads, width, teams, max(1, min(wanted, resident // teams)))

    @property
    def counters(self) -> int:
        return SUMMARY_BYTES + self.teams * TEAM_BYTES


def scratch_bytes(device: Device, job: Job) -> int:
    program, grid = job.program, Grid.of(job, MAX_BLOCKS_EACH * device.multiprocessors)
    totals = sum(port.width for port in program.results if port.role == "total")
    posted = Link.width(program.slots) * ITEMSIZE[program.state[0].dtype] + 8 * totals
    return grid.counters + (grid.teams * grid.blocks * grid.width * posted if grid.blocks > 1 else 0)


def shooting_launcher(device: Device, job: Job, forms: tuple[Form, ...]) -> Launcher:
    program, method = job.program, job.method
    assert isinstance(method, Shooting) and method.chunk
    extended = with_guess(program, len(forms) > len(program.operands) + len(program.results))
    layout, rank = _layout(extended, Span.whole(job.batch, job.steps), forms)
    kernel = kernel_for(device, program, Signature.of("shooting", extended, forms, job.steps, rank))
    resident = min(kernel.resident_blocks(block_threads(program, True)), MAX_BLOCKS_EACH * device.multiprocessors)
    grid = Grid.of(job, resident)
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
