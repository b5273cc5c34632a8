"""Windows of time, so that the Jacobians of a long sequence are never all held at once."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from .._arrays import Array, cast, is_array, is_number, moveaxis
from .._graph.dtypes import ITEMSIZE
from .._program.derivatives import without_lags
from .._program.layout import with_lags_applied
from .._program.program import Program, derived
from .executor import Executor
from .job import Job

WINDOW_BYTES = 2**25  # Of the largest value in a window. An iteration holds about a dozen of them.

Fold = Callable[[Any, list[Array]], tuple[Any, list[Array]]]


@derived
def _largest_value(program: Program) -> int:
    """The bytes, for one lane and step, of the largest value that differs from step to step."""
    graph = program.graph
    moving = [graph.nodes[at] for at in graph.dependents(graph.with_role("input"))]
    return max(node.size * ITEMSIZE[node.dtype] for node in moving)


def window_size(job: Job, program: Program) -> int:
    """How many of the job's steps a program that is derived from the job's is mapped over at once."""
    asked = getattr(job.method, "window", None)
    if asked or job.program.has_cheap_jacobian:
        return min(asked or job.steps, job.steps)
    return max(1, min(job.steps, WINDOW_BYTES // (prod(job.batch) * program.channels * _largest_value(program))))


def _as_array(executor: Any, operand: Any) -> Array:
    """A kernel backend may be given another framework's buffer, in a type that its own library lacks."""
    if is_array(operand) or is_number(operand):
        return operand
    if operand.form.dtype != "bfloat16":
        return executor.view(operand)
    bits = executor.view(operand._replace(form=operand.form._replace(dtype="uint16")))
    return (cast(executor.xp, bits, "uint32") << 16).view("float32")


def fold_windows(
    executor: Executor, job: Job, program: Program, operands: Sequence[Array], fold: Fold, carry: Any
) -> tuple[Any, list[Array]]:
    """`carry, rows = fold(carry, map(program))` for each window, in the job's direction.

    Returns the last carry, and the rows (..., steps, W) joined in time. The first fold may reshape the carry.
    """
    xp, size, reverse = executor.xp, window_size(job, program), job.program.reverse
    if size == job.steps:
        return fold(carry, executor.map(program, job.batch, job.steps, operands))
    arrays = with_lags_applied(xp, program, [_as_array(executor, operand) for operand in operands])
    program = without_lags(program)
    timed = [at for at, port in enumerate(program.operands) if port.role == "input"]

    def advance(carry: Any, inputs: Sequence[Array]) -> tuple[Any, list[Array]]:
        given = dict(zip(timed, inputs, strict=True))
        own = [given.get(at, array) for at, array in enumerate(arrays)]
        return fold(carry, executor.map(program, job.batch, inputs[0].shape[-2], own))

    count = (job.steps - 1) // size  # The whole windows after the first, which takes the steps left over.
    cut = count * size if reverse else job.steps - count * size
    first, rest = (slice(cut, job.steps), slice(0, cut))[:: 1 if reverse else -1]

    def windows(array: Array) -> Array:
        return moveaxis(xp, xp.reshape(array[..., rest, :], (*array.shape[:-2], count, size, array.shape[-1])), -3, 0)

    def joined(head: Array, rows: Array) -> Array:
        rows = xp.reshape(moveaxis(xp, rows, 0, -3), (*job.batch, count * size, rows.shape[-1]))
        return xp.concat([rows, head] if reverse else [head, rows], axis=-2)

    carry, heads = advance(carry, [arrays[at][..., first, :] for at in timed])
    carry, rows = executor.loop(advance, carry, [windows(arrays[at]) for at in timed], count, reverse)
    return carry, list(map(joined, heads, rows))
