"""Lays a sweep out for the walker: its table, its tiles and its threads."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

from pararnn_xp.plugin import ITEMSIZE, Form, Port, Program, Span, address, unroll

from . import _jit
from ._costs import ITEMS, RUN, loop_cycles, step_cost, wide_cycles
from ._kernel import LIGHT_OPERATIONS, InnerLoops, compile_kernel
from ._moves import MAX_SPACING, movers
from ._table import AXIS, ITEM, SHAPE, STAGED_STEPS
from ._target import LANES
from ._threads import FIRST_SLICE_CYCLES, share, slices, threads_for

MIN_TILE, MAX_TILE = 4, 64  # Vectors: enough to hide each other's latency, and few enough to stay in cache.
MIN_SHARED_ROW = 16  # Vectors.
MIN_NARROW_STEPS = 256  # With fewer, setting up a vector for each sequence costs more than staging does.
FRAME_BYTES = 2**15  # Of all the frames of a tile.
CALL = 20  # Cycles, for the walker to call a mover.


@cache
def _walker() -> Any:
    def write() -> str:
        from ._walker import sweep_ir

        return sweep_ir()

    sources = "".join(Path(__file__).with_name(f"_{name}.py").read_text("utf-8") for name in ("walker", "table"))
    # It takes only buffers and `c_int64`s. Declaring their types would double the time of a call.
    return ctypes.CFUNCTYPE(ctypes.c_int32)(_jit.load(f"{LANES}{sources}", write)("sweep"))


def _bounds(*values: int) -> list[ctypes.c_int64]:
    """The walker's last arguments: the first and last vectors, and the first and last steps."""
    return list(map(ctypes.c_int64, values))


def _kernel(program: Program, storage: tuple[str, ...], lanes: int) -> InnerLoops:
    code = unroll(program, storage)
    return compile_kernel(code.graph, tuple(program.results[result].role for result, _ in code.stores), lanes)


def compile_ahead(program: Program, storage: tuple[str, ...], widths: Iterable[int] = (LANES,)) -> None:
    """All that a sweep of contiguous arrays can need, whatever its batch and length."""
    for width in widths:
        _kernel(program, storage, width)
    dtypes = (*storage, *(port.dtype for port in program.results))
    for port, dtype in zip((*program.operands, *program.results), dtypes, strict=True):
        timed = port.role in ("input", "output")
        for spacing in (0, 1, *[program.extent(port), port.width * (port.layout == "interleaved")] * timed):
            movers(ITEMSIZE[dtype], spacing * (spacing <= MAX_SPACING))


def _spacing(stride: int, item: int, most: int) -> int | None:
    return stride // item if stride % item == 0 and 0 <= stride // item <= most else None


def _mover(access: Any, port: Port, item: int, row: int, steps: int, storing: bool) -> tuple[int, bool]:
    """The quickest mover for so many steps of lanes in rows of this length, and whether it is a mover of lanes."""
    steps = min(steps, STAGED_STEPS) if port.role in ("input", "output") else 1
    across = _spacing(access.lanes[-1], item, MAX_SPACING if steps > MAX_SPACING else 1)
    along = _spacing(abs(access.time), item, MAX_SPACING) if steps >= LANES else None
    each_run, whole = CALL + RUN * steps, (ITEMS / 3 if along else ITEMS) * steps + 2 * CALL
    if across is None or -(-LANES // row) * each_run > whole:
        return movers(item, along or 0).lanes[storing], True
    return movers(item, across).runs[storing], False


def _columns(program: Program, span: Span, forms: tuple[Form, ...], kernel: InnerLoops, addressing: Any) -> Any:
    """The table's rows, in its five groups."""
    operands, ports = len(program.operands), (*program.operands, *program.results)
    code, (lanes, arrays) = unroll(program, tuple(form.dtype for form in forms[:operands])), addressing

    def row(array: int, column: int, place: int, edge: tuple[int, ...] | None) -> list[int]:
        access, item = arrays[array], ITEMSIZE[forms[array].dtype]
        if edge:
            mover = _mover(access, ports[array], item, lanes[-1], span.steps, array >= operands)
        else:  # This row is the edge of a lagged input. Only some lanes read it, so they are moved one by one.
            mover, edge = (movers(item, 0).lanes[False], True), (0, 0, -1)
        offset = access.offset + column * access.column
        return [array, forms[array].shape is None, offset, access.time, item, place, *mover, *edge, *access.lanes]

    columns = [*code.loads, *((operands + result, column) for result, column in code.stores)]
    groups: list[list[list[int]]] = [[], [], [], [], []]
    for (array, column), place in zip(columns, kernel.places, strict=True):
        port, edge = ports[array], (len(columns) + len(groups[4]), *arrays[array].edge)
        group = {"input": 1, "output": 2}.get(port.role, 0 if array < operands else 3)
        groups[group].append(row(array, column, place, edge))
        if port.lag:
            groups[4].append(row(port.edge, column, 0, None))
    return groups


def make_launcher(program: Program, span: Span, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
    lanes, step = (addressing := address(program, span, forms)).lanes, step_cost(program)
    cycles, width = wide_cycles(program, prod(lanes)), LANES
    if span.chunks is None and span.steps >= MIN_NARROW_STEPS:
        cycles, width = loop_cycles(program, prod(span.batch))
    kernel, walker = _kernel(program, tuple(form.dtype for form in forms[: len(program.operands)]), width), _walker()
    groups = _columns(program, span, forms, kernel, addressing)

    # Rows that fill no vector are joined, and staged.
    row = lanes[-1] if lanes[-1] >= width else prod(lanes)
    vectors, timed = prod(lanes) // row * -(-row // width), groups[1] + groups[2]
    streamed = [width == 1 or each[-1] == each[ITEM] for each in timed]
    block = span.steps if all(streamed) and lanes[-1] >= width else STAGED_STEPS
    # Where most arrays are read in place, a tile is a whole row of them, which streams best.
    row_vectors = -(-lanes[-1] // width) if 2 * sum(streamed) > len(streamed) else 0
    tile = min(vectors, MAX_TILE, max(MIN_TILE, min(row_vectors, FRAME_BYTES // max(kernel.frame, 1))))

    buffer_size = min(STAGED_STEPS, span.steps) * LANES * max((each[ITEM] for each in timed), default=0)
    indices_size = AXIS * len(lanes) + 64 * (1 + len(lanes) // 8)
    buffers, cursors, indices, addresses = accumulate(
        tile * size for size in (kernel.frame, len(timed) * buffer_size, len(timed) * 16, indices_size)
    )
    # A light cell waits on memory, and two threads that share short rows would each fetch all of them.
    grain = max(1, min(row_vectors, MIN_SHARED_ROW)) if step.operations < LIGHT_OPERATIONS else 1
    # A second thread does not help while the first spends its time waiting for each step's result.
    threads = threads_for(min(vectors // grain, round(cycles / step.latency)), cycles * (span.steps + 4))
    header = [
        *(kernel.begin, kernel.lone if vectors == threads else kernel.steps, kernel.end),
        *(row, len(lanes), span.steps, bool(groups[4])),
        *(block, tile, width),
        *(kernel.frame, buffers, buffer_size, cursors, indices, indices_size, addresses),
        *accumulate(len(group) for group in groups[:4]),
    ]
    assert len(header) == SHAPE
    rows = [word for group in groups for each in group for word in each]
    table = struct.pack(f"{SHAPE + len(lanes) + len(rows)}q", *header, *lanes, *rows)
    # Zeroed, so that the unused lanes of the last vector hold no subnormal numbers, which are slow.
    scratch_type = ctypes.c_char * (1 << (addresses + 2 * AXIS + 128).bit_length())
    everything = _bounds(0, vectors, 0, span.steps)

    def launch_at_once(words: bytes) -> None:
        scratch = scratch_type()
        walker(scratch, scratch, table, words, scratch, *everything)

    def launch(words: bytes) -> None:
        def work(first: int, last: int) -> Iterator[None]:
            scratch = scratch_type()
            for bounds in slices(first, last, tile, span.steps, max(cycles / vectors, 1)):
                walker(scratch, scratch, table, words, scratch, *_bounds(*bounds))
                yield

        share(work, vectors, threads)

    return launch_at_once if threads == 1 and cycles * span.steps < FIRST_SLICE_CYCLES else launch
