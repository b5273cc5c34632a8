"""What `auto` means on a CPU, and how long a chunk is, for a job that has a kernel."""

from math import prod

from pararnn_xp import Sequential, Shooting
from pararnn_xp.plugin import Job, KernelBackend, Method, Program, Staged, stage

from ._costs import chunks_time, dense_cycles, loop_time
from ._dense_kernel import tile
from ._target import LANES
from ._threads import thread_count

PYTHON_CYCLES = 1e6  # What a shooting solve spends between its sweeps, about 0.3 ms, unless it is replayed.
MIN_DENSE_CHUNK, MIN_DENSE_CYCLES = 512, 1e7


def lanes_wanted() -> int:
    """Two vectors for each thread, so that each hides the other's latency."""
    return 2 * LANES * thread_count()


def swept_by_shooting(program: Program) -> Program | None:
    """What shooting would sweep, if that could ever beat the loop."""
    if not program.has_cheap_jacobian or 2 * program.channels > lanes_wanted():
        return None
    swept = KernelBackend.iteration_programs(program, Shooting())[0]
    return swept if KernelBackend.can_unroll(swept) and not stage(swept) else None


def _dense_chunks(job: Job) -> int:
    return tile()[0] * thread_count() // prod(job.batch)


def chunk(job: Job) -> int:
    if stage(job.program):
        return max(1, job.steps // max(2, _dense_chunks(job)))
    # An affine cell's step is too short to need a second vector to hide it, and fewer streams of memory are faster.
    lanes = lanes_wanted() // (2 if job.program.is_affine else 1)
    size = max(1, job.steps // max(2, lanes // (prod(job.batch) * job.program.channels)))
    # An odd number of cache lines, so that the chunks' streams do not compete for one set of the cache.
    return size if size < 32 * LANES else size - (size + LANES) % (2 * LANES)


def dense_method(job: Job, staged: Staged) -> Method:
    chunks = _dense_chunks(job)
    long = job.steps >= MIN_DENSE_CHUNK * chunks and job.steps * dense_cycles(staged) > MIN_DENSE_CYCLES
    return Shooting(patience=1, max_iters=3, trial=True) if chunks >= 4 and long else Sequential()


def scalar_method(job: Job) -> Method:
    loop = job.steps * loop_time(job.program, prod(job.batch))
    if loop < PYTHON_CYCLES or not (swept := swept_by_shooting(job.program)):
        return Sequential()
    one_pass = chunk(job) * chunks_time(swept, prod(job.batch) * (job.steps // chunk(job)))
    if job.program.is_affine:  # The second pass is the last, and is short if the cell forgets.
        return Shooting(patience=1, max_iters=4) if loop > 1.5 * (PYTHON_CYCLES + one_pass) else Sequential()
    if loop > 2.2 * PYTHON_CYCLES + 5 * one_pass:  # The loop is so slow that wasted passes would add little.
        return Shooting(patience=1, max_iters=8)
    pays = loop > 2 * PYTHON_CYCLES + 1.3 * one_pass
    return Shooting(patience=1, max_iters=3, trial=True) if pays else Sequential()
