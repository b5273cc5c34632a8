"""Which kernel shoots a job in one launch, and how its chunks are laid out on the grid."""

from math import prod
from typing import NamedTuple

from pararnn_xp import Shooting
from pararnn_xp.plugin import ITEMSIZE, DeviceRules, Job, KernelBackend, Program, derived, stage

from ._arrays import WARP
from ._cell import MAX_WIDE_TOTALS, steps_ahead
from ._dense_block import ceil, dense_threads

# With more slots, or shorter chunks, the links cost more than reading the inputs again.
MAX_SINGLE_PASS_SLOTS, MIN_SINGLE_PASS_CHUNK = 2, 4
SINGLE_PASS_LANES = 12  # For each multiprocessor. With fewer, blocks that cover all of time leave too many idle.
MAX_BLOCKS_EACH = 16  # Of a multiprocessor. This bounds the scratch memory before any kernel is compiled.
SHARED_BYTES = 40_000
SUMMARY_BYTES, TEAM_BYTES, UNIT_NUMBERS = 16, 32, 6  # Of the structs `Summary`, `Team` and `Units`.


@derived
def shooting_kernels(program: Program) -> tuple[str, ...]:
    """The kernels that can shoot the program in one launch. The first takes any batch."""
    if not (program.state and KernelBackend.has_kernel(program)):
        return ()
    if staged := stage(program):
        inputs = sum(port.width * 8 for port in program.operands if port.role == "input")
        shared = (2 * staged.scratch + UNIT_NUMBERS * program.slots) * ITEMSIZE[staged.dtype] + inputs
        return ("relaxation",) if program.is_dense and shared <= SHARED_BYTES else ()
    if not program.has_cheap_jacobian or _totals(program) > MAX_WIDE_TOTALS:
        return ()
    if not KernelBackend.can_unroll(DeviceRules(program).with_jacobian()):
        return ()
    if (
        program.slots <= MAX_SINGLE_PASS_SLOTS
        and program.is_affine
        and steps_ahead(program, True) >= MIN_SINGLE_PASS_CHUNK
    ):
        return "shooting", "single_pass"
    return ("shooting",)


def single_pass_chunk(job: Job, multiprocessors: int) -> int:
    """The steps in a chunk of the kernel `single_pass`, or zero if that does not suit the job."""
    fills = prod(job.batch) * job.program.channels >= SINGLE_PASS_LANES * multiprocessors
    return steps_ahead(job.program, True) if fills and "single_pass" in shooting_kernels(job.program) else 0


def block_threads(program: Program, kernel: str) -> int:
    """For a small cell, as many as can share their links, up to four warps."""
    if staged := stage(program):
        return dense_threads(staged)
    link = 0 if kernel == "sweep" else DeviceRules(program).link_width * ITEMSIZE[program.state[0].dtype]
    return next(threads for threads in (128, 64, 32) if threads * link <= SHARED_BYTES)


def _totals(program: Program) -> int:
    return sum(port.width for port in program.totals)


def marks(program: Program) -> int:
    """How often a rerun may look for a merge. A small cell keeps its totals for each mark in local memory, which
    the driver reserves for every thread that the device could hold."""
    return 16 if stage(program) else max(1, min(16, 128 // max(_totals(program), 1)))


class Grid(NamedTuple):
    """Teams of blocks, each team with `width` lanes. The kernels' source explains it."""

    kernel: str
    threads: int
    width: int
    teams: int
    blocks: int
    chunk: int

    @staticmethod
    def of(job: Job, multiprocessors: int, resident: int | None = None) -> "Grid":
        """Without the number of blocks that are `resident` at once, it is the largest that the job could have."""
        program, method = job.program, job.method
        assert isinstance(method, Shooting) and method.chunk
        kernel, lanes = shooting_kernels(program)[0], prod(job.batch) * program.channels
        threads = block_threads(program, kernel)
        if method.chunk <= (held := single_pass_chunk(job, multiprocessors)) and method.max_iters > 1:
            width = WARP if lanes >= 4 * SINGLE_PASS_LANES * multiprocessors else WARP // 2
            return Grid("single_pass", threads, width, ceil(lanes, width), 1, held)
        width = 1 if kernel == "relaxation" else min(WARP, 1 << (lanes - 1).bit_length())
        teams, rows = ceil(lanes, width), 1 if kernel == "relaxation" else threads // width
        most = MAX_BLOCKS_EACH * multiprocessors
        shortest = ceil(job.steps, rows * max(1, min(resident or most, most) // teams))
        chunk = method.chunk if shortest <= method.chunk else ceil(shortest, 16) * 16
        return Grid(kernel, threads, width, teams, ceil(job.steps, rows * chunk), chunk)

    @property
    def counters(self) -> int:
        """The bytes at the start of the scratch memory, which must be zero."""
        return SUMMARY_BYTES + self.teams * TEAM_BYTES

    def scratch_bytes(self, program: Program) -> int:
        size, totals = ITEMSIZE[program.state[0].dtype], _totals(program)
        if self.kernel == "relaxation":
            posted = (marks(program) + 1) * (program.slots + totals) * size
        else:
            posted = DeviceRules(program).link_width * size + 8 * totals if self.blocks > 1 else 0
        return self.counters + self.teams * self.blocks * self.width * posted
