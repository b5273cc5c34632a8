"""A program as straight-line scalar code: what a kernel's target prints."""

from typing import NamedTuple

from .._errors import LimitError
from .._graph.graph import Graph
from .._graph.tape import Tape
from .._program.elements import NotScalar, Scalars
from .._program.program import Program, derived

MAX_SCALAR_OPERATIONS = 6000  # Compiling more would take longer than most jobs.
MAX_STORES = 512  # Likewise.


class Unrolled(NamedTuple):
    """Each of the graph's inputs loads, and each output stores, one column of an array: (array, column).

    Every column of the state is loaded and stored, first and in the same order. An input's `attr` is its role.
    """

    graph: Graph
    loads: tuple[tuple[int, int], ...]
    stores: tuple[tuple[int, int], ...]


def _stores(program: Program) -> tuple[tuple[int, int], ...]:
    return tuple((result, column) for result, port in enumerate(program.results) for column in range(port.width))


@derived
def _scalars(program: Program) -> Scalars | None:
    if sum(port.width for port in program.results) > MAX_STORES:
        return None
    wanted = [(program.graph.outputs[result], (column, 0)) for result, column in _stores(program)]
    try:
        return Scalars(program.graph, wanted, 1, (), MAX_SCALAR_OPERATIONS)
    except NotScalar:
        return None


def can_unroll(program: Program) -> bool:
    return _scalars(program) is not None


@derived
def unroll(program: Program, storage: tuple[str, ...] | None = None) -> Unrolled:
    """`storage` gives the type that each operand has in memory, where that is not the program's."""
    scalars, storage = _scalars(program), storage or tuple(port.dtype for port in program.operands)
    if scalars is None:
        raise LimitError("The program is too large to unroll into scalar code.")
    tape, loads, leaves = Tape(), [], {}
    for operand, (index, port) in enumerate(zip(program.graph.inputs, program.operands, strict=True)):
        used = sorted(column for column, _ in scalars.leaves.get(index, []))
        for column in range(port.width) if port.role == "state" else used:
            loads.append((operand, column))
            leaves[index, (column, 0)] = tape.cast(tape.input(port.role, (), storage[operand]), port.dtype)
    values = scalars.build(tape, leaves)
    stores = _stores(program)
    graph = tape.finish([values[program.graph.outputs[result], (column, 0)] for result, column in stores])
    return Unrolled(graph, tuple(loads), stores)
