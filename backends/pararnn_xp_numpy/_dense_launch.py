"""Lays a dense cell's sweep out for its kernel: the table of lanes, the packed weights and the threads."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from pararnn_xp.plugin import Buffer, Form, Matrix, Program, Span, address, stage

from ._costs import dense_cycles
from ._dense_kernel import FIELDS, dense_kernel, padded, tile
from ._memory import address_of, aligned, viewed
from ._threads import share, slices, threads_for


def _weights(row: np.ndarray, matrix: Matrix, dtype: str) -> np.ndarray:
    """A matrix where it lies in its operand. NumPy may have no bfloat16."""
    pointer, column = row[:2].tolist()
    layout = (matrix.rows, matrix.columns), (matrix.down * column, matrix.across * column)
    array = viewed(Buffer(pointer + matrix.start * column, Form("uint16" if dtype == "bfloat16" else dtype, *layout)))
    return (array.astype("uint32") << 16).view("float32") if dtype == "bfloat16" else array


def dense_launcher(program: Program, span: Span, forms: tuple[Form, ...]) -> Callable[[bytes], None]:
    storage = tuple(form.dtype for form in forms[: len(program.operands)])
    staged, (sweep, packed, packed_size) = stage(program, storage), dense_kernel(program, storage)
    assert staged
    shape, arrays = address(program, span, forms)
    lanes, index = prod(shape), np.indices(shape).reshape(len(shape), -1).T
    table = np.zeros((lanes, len(arrays), FIELDS), np.int64)
    for at, (offset, column, time, strides, (chunk, step)) in enumerate(arrays):
        table[:, at, 0], table[:, at, 1:3] = offset + index @ np.array(strides), (column, time)
        table[:, at, 3] = np.where(index[:, 0] == chunk, step, -1)
    numbers = [at for at, form in enumerate(forms) if form.shape is None]
    shared = not any(any(arrays[matrix.operand].lanes) for matrix in packed if matrix.operand is not None)
    cycles = dense_cycles(staged)
    threads = threads_for(lanes, lanes * span.steps * cycles)

    def launch(words: bytes) -> None:
        given = np.frombuffer(words, np.int64, len(arrays))
        bases, rows = given.copy(), table.copy()
        bases[numbers] = address_of(given) + 8 * np.array(numbers, np.int64)
        rows[:, :, 0] += bases

        def work(first: int, last: int) -> Iterator[None]:
            scratch = aligned((tile()[0] * staged.scratch,), staged.dtype, zeroed=True)
            weights = aligned((packed_size,), staged.dtype, zeroed=True)
            for lane, count in [(first, last - first)] if shared else [(lane, 1) for lane in range(first, last)]:
                for matrix, start in packed.items():
                    place = weights[start : start + matrix.rows * padded(matrix.columns)].reshape(matrix.rows, -1)
                    at = matrix.operand
                    place[:, : matrix.columns] = 1 if at is None else _weights(rows[lane, at], matrix, storage[at])
                for low, high, start, stop in slices(lane, lane + count, tile()[0], span.steps, cycles):
                    sweep(*map(address_of, (rows[low:], scratch, weights)), high - low, start, stop, span.steps)
                    yield

        share(work, lanes, threads)

    return launch
