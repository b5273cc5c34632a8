"""Rough costs, in cycles, from which the backend chooses a vector's width, the threads and what `auto` means."""

from math import ceil
from typing import NamedTuple

from pararnn_xp.plugin import ITEMSIZE, Program, Staged, Units, derived, expand, unroll

from ._jit import host
from ._target import LANES, TARGET
from ._threads import thread_count

MAX_NARROW_OPERATIONS = 3000  # Beyond a few for each column. A heavier program gains little from a second kernel.
FRAME_LATENCY = 8  # Of the state's trip through memory.
RUN, ITEMS = 4, 18  # To stage a step of one column: for each run of lanes, or for a whole vector lane by lane.
SCATTERED = 1.8  # How much longer chunks take than the sum of their parts, since they run in many short launches.
BYTE = 0.15  # To or from memory.
_LATENCIES = {"bitcast": 0, "divide": 11, "fma": 4, "rarely": 0, "sqrt": 15}  # And 2.5 for the rest.


class StepCost(NamedTuple):
    """One step of a program, for one vector."""

    operations: int
    latency: float  # Of the longest chain from the state to the next.
    columns: int  # That it reads and writes.
    item: int  # The size of the state's numbers.

    def cycles(self, lanes: int) -> float:
        registers = ceil(lanes * self.item / (64 if "+avx512f" in host()[1] else 32))
        return registers * (self.operations / 2 + self.columns) + self.columns * lanes * self.item * BYTE


@derived
def step_cost(program: Program) -> StepCost:
    code = unroll(program)
    graph = expand(code.graph, TARGET)
    ready: dict[int, float] = {}
    for index in sorted(graph.dependents(graph.with_role("state"))):
        node = graph.nodes[index]
        ready[index] = max((ready.get(arg, 0) + _LATENCIES.get(node.op, 2.5) for arg in node.args), default=0)
    roles = [program.results[result].role for result, _ in code.stores]
    return StepCost(
        graph.phases().operations + 3 * roles.count("total"),
        max((ready.get(index, 0) for index in graph.outputs[: program.slots]), default=0) + FRAME_LATENCY,
        len(graph.with_role("input")) + roles.count("output"),
        max(4, ITEMSIZE[program.results[0].dtype]),
    )


def wide_cycles(program: Program, lanes: int) -> float:
    """A step of so many lanes, in full vectors. Where the channels do not fill one, they are staged."""
    step, channels = step_cost(program), program.channels
    if channels >= LANES:
        return lanes / channels * ceil(channels / LANES) * step.cycles(LANES)
    return ceil(lanes / LANES) * (step.cycles(LANES) + step.columns * min(ITEMS, RUN * ceil(LANES / channels)))


def narrow_width(program: Program) -> int:
    """In a narrow kernel a vector is one sequence's channels, or one of them, so that nothing need be staged."""
    step = step_cost(program)
    if program.channels >= LANES or step.operations - 4 * step.columns > MAX_NARROW_OPERATIONS:
        return LANES
    ports = [port for port in (*program.operands, *program.results) if port.role in ("input", "output")]
    return 1 if any(port.layout == "interleaved" and port.width > 1 for port in ports) else program.channels


def loop_cycles(program: Program, sequences: int) -> tuple[float, int]:
    """A step of all the sequences on one thread, and the width of the vectors that are fastest for it."""
    lanes, width = sequences * program.channels, narrow_width(program)
    wide = wide_cycles(program, lanes), LANES
    return wide if width == LANES else min(wide, (lanes // width * step_cost(program).cycles(width), width))


def _on_all_threads(program: Program, cycles: float, vectors: int) -> float:
    return max(step_cost(program).latency, cycles / min(vectors, thread_count()))


def loop_time(program: Program, sequences: int) -> float:
    """Of one step of the loop."""
    cycles, width = loop_cycles(program, sequences)
    return _on_all_threads(program, cycles, ceil(sequences * program.channels / width))


def chunks_time(program: Program, chunks: int) -> float:
    """Of one step of so many chunks, counting those of every sequence."""
    lanes = chunks * program.channels
    return SCATTERED * _on_all_threads(program, wide_cycles(program, lanes), ceil(lanes / LANES))


def dense_cycles(staged: Staged) -> float:
    """One step of one sequence of a dense cell."""
    units = sum(ceil(each.size / LANES) * len(each.graph.nodes) for each in staged.step if isinstance(each, Units))
    return 100 + 4 * units + sum(matrix.rows * ceil(matrix.columns / LANES) for matrix in staged.matrices)
