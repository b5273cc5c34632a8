"""How a dense cell's work is dealt out to a block's threads, and where they must wait for each other."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pararnn_xp.plugin import ITEMSIZE, Matrix, Product, Run, Staged, Units

from ._arrays import WARP

MAX_THREADS, REGISTERS = 512, 65_536  # Of a block.
USUAL_HELD, MAX_HELD = 128, 256  # A thread's registers for weights. Near the most, a few spill to the nearest cache.
OTHER_REGISTERS = 40
SEVERAL = -1


def ceil(size: int, part: int) -> int:
    return -(-size // part)


def dense_threads(staged: Staged) -> int:
    """A block's threads. Only the matrices decide, so a cell adds up its products alike with and without its twin."""
    if not staged.matrices:
        return min(MAX_THREADS, ceil(max(each.size for each in staged.step if isinstance(each, Units)), WARP) * WARP)
    words = sum(matrix.rows * matrix.columns for matrix in staged.matrices) * ITEMSIZE[staged.dtype] // 4
    if 3 * REGISTERS // 4 < words <= REGISTERS:
        return REGISTERS // MAX_HELD  # Fewer threads need fewer registers for everything else.
    longest = max(max(matrix.rows, matrix.columns) for matrix in staged.matrices)
    return min(MAX_THREADS, ceil(max(words // USUAL_HELD, longest // 4, 1), WARP) * WARP)


def blocks_each(threads: int) -> int:
    """How many blocks a multiprocessor has registers for."""
    return max(1, REGISTERS // (USUAL_HELD + OTHER_REGISTERS) // threads)


class Tiling(NamedTuple):
    """Of a matrix, as `Weights` takes it."""

    parts: int
    held: bool


def tilings(staged: Staged, threads: int) -> list[Tiling]:
    """The matrices that are used first are held first."""
    found, room = [], min(MAX_HELD, REGISTERS // threads) * 4 // ITEMSIZE[staged.dtype]
    for matrix in staged.matrices:
        parts = min((1, 2, 4, 8, 16, 32), key=partial(_cost, matrix, threads))
        rows, columns = _share(matrix, threads, parts)
        held = matrix.operand is not None and rows * columns <= room
        if held:
            room -= rows * columns
        elif matrix.operand is not None:  # Neighbouring threads should read neighbouring weights.
            parts = max(parts, 8) if abs(matrix.down) == 1 else min(parts, 4)
        found.append(Tiling(parts, held))
    return found


def _share(matrix: Matrix, threads: int, parts: int) -> tuple[int, int]:
    return 4 * ceil(matrix.rows, 4 * parts), ceil(matrix.columns, threads // parts)


def _cost(matrix: Matrix, threads: int, parts: int) -> int:
    """In multiply-adds. A load of four numbers from shared memory, or a shuffle, takes as long as four or so."""
    rows, columns = _share(matrix, threads, parts)
    return rows * columns + rows + 4 * columns * (parts.bit_length() - 1)


class _Touched:
    """The thread that has read, and the one that has written, each element since a barrier."""

    def __init__(self) -> None:
        self.reads: dict[Run, int] = {}
        self.writes: dict[Run, int] = {}

    def add(self, stage: Units | Product, threads: int) -> "_Touched":
        if isinstance(stage, Product):
            self.reads |= {Run("scratch", 0, stage.source + k): SEVERAL for k in range(stage.matrix.rows)}
            self.writes |= {Run("scratch", 0, stage.target + j): SEVERAL for j in range(stage.matrix.columns)}
            return self
        for touched, runs in ((self.reads, stage.loads), (self.writes, stage.stores)):
            for run in runs:
                for unit in range(stage.size):
                    element, thread = Run(run.space, run.array, run.start + run.step * unit), unit % threads
                    touched[element] = thread if touched.get(element, thread) == thread else SEVERAL
        return self

    def races(self, later: "_Touched") -> bool:
        pairs = ((self.writes, later.reads), (self.writes, later.writes), (self.reads, later.writes))
        return any(one[at] == SEVERAL or one[at] != other[at] for one, other in pairs for at in one.keys() & other)


def barriers(step: Sequence[Units | Product], threads: int) -> set[int]:
    """The stages that must wait for the whole block, in a step that is repeated."""
    found, earlier = set(), _Touched()
    for at, stage in 2 * list(enumerate(step)):
        if at in found or earlier.races(_Touched().add(stage, threads)):
            found.add(at)
            earlier = _Touched()
        earlier.add(stage, threads)
    return found
