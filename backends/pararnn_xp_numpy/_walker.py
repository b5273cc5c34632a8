"""The sweep, in Numba: it walks tiles of lanes through time, and calls a program's generated inner loops.

The lanes of a vector fall into runs, each along the last axis of lanes. Where one run of neighbouring
items fills a vector, the inner loop reads and writes the caller's array. Any other layout is staged
through a small buffer by a mover, so one kernel serves all strides. The walker is compiled once, for all programs.
Only this file uses Numba, and it relies on options and attributes that Numba does not document.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from . import _table as t
from ._table import AXIS
from ._target import LANES

Words = Any  # A pointer to 64-bit integers.
READ, PREPARE, WRITE = range(3)  # An output is prepared before the steps are run, and written after.
_WORD, _WORDS = ir.IntType(64), numba.types.CPointer(numba.int64)
_VECTOR = ir.VectorType(_WORD, LANES)


@intrinsic
def words(context: Any, address: Any) -> Any:
    return _WORDS(numba.int64), lambda _, builder, __, args: builder.inttoptr(args[0], _WORD.as_pointer())


@intrinsic
def call(context: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Calls the generated function at an address. They all take five words."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_WORD] * 5).as_pointer()), args[1:])

    return numba.void(*[numba.int64] * 6), generate


def _vector_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _VECTOR.as_pointer())


def _splat(builder: Any, word: Any) -> Any:
    vector = builder.insert_element(_VECTOR(None), word, _WORD(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def spread(context: Any, to: Any, first: Any, apart: Any) -> Any:
    """Stores a whole vector of evenly spaced words."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        offsets = builder.mul(_splat(builder, args[2]), _VECTOR(list(range(LANES))))
        builder.store(builder.add(_splat(builder, args[1]), offsets), _vector_at(builder, args[0]), align=8)

    return numba.void(*[numba.int64] * 3), generate


@intrinsic
def add_times(context: Any, to: Any, source: Any, factor: Any) -> Any:
    """`to += source * factor`, on whole vectors of words."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        old, terms = (builder.load(_vector_at(builder, address), align=8) for address in args[:2])
        total = builder.add(old, builder.mul(terms, _splat(builder, args[2])))
        builder.store(total, _vector_at(builder, args[0]), align=8)

    return numba.void(*[numba.int64] * 3), generate


def _compiled(function: Any) -> Any:
    """For its annotated types alone. Numba would otherwise compile it again for each literal argument."""
    kinds = {int: numba.int64, Words: _WORDS}
    signature = numba.void(*(kinds[kind] for name, kind in function.__annotations__.items() if name != "return"))
    # With no wrappers, allocations or exceptions, the code needs nothing of Python or Numba to run.
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "no_rewrites": True, "_nrt": False}
    return numba.njit(signature, error_model="numpy", **options)(function)


@_compiled
def _find_lanes(table: Words, indices: int, vector: int) -> None:
    """Stores each lane's index on every axis. Spare lanes repeat the first.

    A row's last vector overlaps the one before it, so that it is full. Both write the same values.
    """
    last, row, live = table[t.RANK] - 1, table[t.ROW], min(table[t.WIDTH], table[t.ROW])
    each = (row + live - 1) // live
    first = vector // each * row + min(vector % each * live, row - live)
    here, filled = words(indices + AXIS * (last + 1)), 0
    for axis in range(last, -1, -1):
        here[axis], first = first % table[t.SHAPE + axis], first // table[t.SHAPE + axis]
    while filled < live:
        count = carry = min(live - filled, table[t.SHAPE + last] - here[last])
        for axis in range(last, -1, -1):
            spread(indices + AXIS * axis + 8 * filled, here[axis], 1 if axis == last else 0)
            carry, here[axis] = (1, 0) if here[axis] + carry == table[t.SHAPE + axis] else (0, here[axis] + carry)
        filled += count
    for axis in range(last + 1 if live < LANES else 0):
        spread(indices + AXIS * axis + 8 * live, words(indices + AXIS * axis)[0], 0)


@_compiled
def _locate(to: int, row: Words, arrays: int, indices: int, rank: int, step: int) -> None:
    """Stores every lane's address in one column."""
    start = arrays + 8 * row[t.WORD] if row[t.IS_NUMBER] else words(arrays)[row[t.WORD]]
    spread(to, start + row[t.OFFSET] + step * row[t.TIME], 0)
    for axis in range(rank):
        add_times(to, indices + AXIS * axis, row[t.STRIDES + axis])


@_compiled
def _move(
    address: int, arrays: int, frames: int, start: int, stop: int, vectors: int, step: int, steps: int, action: int
) -> None:
    """The columns from `start` to `stop`, of each vector of a tile."""
    table = words(address)
    rank, moving, places = table[t.RANK], table[t.STORED] - table[t.INPUTS], frames + table[t.ADDRESSES]
    rows, row_size, row_length = address + 8 * (t.SHAPE + rank), 8 * (t.STRIDES + rank), table[t.SHAPE + rank - 1]
    for vector in range(vectors):
        indices = frames + table[t.INDICES] + vector * table[t.INDICES_SIZE]
        live, along = min(table[t.WIDTH], table[t.ROW]), words(indices + AXIS * (rank - 1))
        one_run = live == table[t.WIDTH] and along[0] + live <= row_length
        for at in range(start, stop):
            column, timed = words(rows + at * row_size), table[t.INPUTS] <= at < table[t.STORED]
            item, time, mover = column[t.ITEM], column[t.TIME], column[t.MOVER]
            direct = timed and one_run and (live == 1 or column[t.STRIDES + rank - 1] == item)
            if direct and action == WRITE:
                continue
            _locate(places, column, arrays, indices, rank, step)
            at_edge = column[t.EDGE_STEP] == step
            if at_edge:
                _locate(places + AXIS, words(rows + column[t.EDGE] * row_size), arrays, indices, rank, step)
                for lane in range(LANES):
                    if words(indices)[lane] == column[t.EDGE_CHUNK]:
                        words(places)[lane] = words(places + AXIS)[lane]
                direct, mover = False, words(rows + column[t.EDGE] * row_size)[t.MOVER]
            buffer, own = frames + vector * table[t.FRAME] + column[t.PLACE], vector * moving + column[t.PLACE]
            if timed:
                buffer = frames + table[t.BUFFERS] + own * table[t.BUFFER_SIZE]
                cursor = words(frames + table[t.CURSORS] + 16 * own)
                cursor[0], cursor[1] = (words(places)[0], time) if direct else (buffer, LANES * item)
            if direct or action == PREPARE:
                continue
            if column[t.BY_LANES] or at_edge:
                call(mover, buffer, places, time, steps, live)
                continue
            lane = 0
            while lane < live:
                count = min(live - lane, row_length - along[lane])
                call(mover, buffer + lane * item, words(places)[lane], time, steps, count)
                lane += count


@_compiled
def _sweep(address: int, arrays: int, scratch: int, first: int, last: int, start: int, stop: int) -> None:
    """Runs the vectors from `first` to `last`, for the steps from `start` to `stop`.

    A call that stops early must be for one tile, whose state stays in `scratch` for the next call.
    """
    # The frames are aligned, and leave the start of the scratch memory to Numba, which writes there on returning.
    table, frames = words(address), (scratch + 127) // 64 * 64
    tile, length, live = table[t.TILE], table[t.STEP_COUNT], min(table[t.WIDTH], table[t.ROW])
    inputs, outputs, stored = table[t.INPUTS], table[t.OUTPUTS], table[t.STORED]
    cursors = frames + table[t.CURSORS]
    while first < last:
        vectors = min(tile, last - first)
        if start == 0:
            for vector in range(vectors):
                _find_lanes(table, frames + table[t.INDICES] + vector * table[t.INDICES_SIZE], first + vector)
            _move(address, arrays, frames, 0, inputs, vectors, 0, 1, READ)
            call(table[t.BEGIN], frames, cursors, vectors, 1, live)
        step = start
        while step < stop:
            steps = min(table[t.BLOCK], stop - step)
            if table[t.LAGGED]:  # The first and the last step stand alone, since either may read an edge.
                steps = 1 if step == 0 else max(1, min(steps, length - 1 - step))
            _move(address, arrays, frames, inputs, outputs, vectors, step, steps, READ)
            _move(address, arrays, frames, outputs, stored, vectors, step, steps, PREPARE)
            call(table[t.STEPS], frames, cursors, vectors, steps, live)
            _move(address, arrays, frames, outputs, stored, vectors, step, steps, WRITE)
            step += steps
        if stop == length:
            call(table[t.END], frames, cursors, vectors, 1, live)
            _move(address, arrays, frames, stored, table[t.EDGES], vectors, 0, 1, WRITE)
        first += vectors


def sweep_ir() -> str:
    """The walker as LLVM IR. Its entry, `sweep`, takes two pointers for Numba's results before its arguments."""
    (compiled,) = _sweep.overloads.values()
    return compiled.library.get_llvm_str().replace(compiled.fndesc.llvm_func_name, "sweep")
