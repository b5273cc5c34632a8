"""The parallel scan, in two schedules. Its program has an associative update, and one input of its state's kind."""

from collections.abc import Callable, Sequence
from typing import Any

from .._arrays import Array, Shape
from .._program.program import Draft, Program, derived
from .._program.spans import Chunks, Span
from .executor import Executor


@derived
def _variant(program: Program, carries: bool, emits: str) -> Program:
    """The program with its state carried or read as an input, emitting its outputs, a state or nothing."""
    draft = Draft(program.channels, program.reverse)
    state, *others = program.operands
    operands = draft.take_all([state if carries else state._replace(role="input"), *others])
    following, *outputs = draft.tape.inline(program.graph, operands)
    if carries:
        draft.give("state", following)
    for value in {"outputs": outputs, "before": operands[:1], "after": [following], "nothing": []}[emits]:
        draft.give("output", value)
    return draft.finish()


def _prefixes(xp: Any, combine: Callable[[Array, Array], Array], elements: Array) -> Array:
    """All inclusive prefixes along axis -2: combine neighbours, recurse on the pairs, fill in the rest."""
    *batch, length, width = elements.shape
    if length < 2:
        return elements
    odd = _prefixes(xp, combine, combine(elements[..., 0 : length - 1 : 2, :], elements[..., 1::2, :]))
    even = elements[..., :1, :]
    if length > 2:
        even = xp.concat([even, combine(odd[..., : (length - 1) // 2, :], elements[..., 2::2, :])], axis=-2)
    pairs = xp.reshape(xp.stack([even[..., : length // 2, :], odd], axis=-2), (*batch, length // 2 * 2, width))
    return xp.concat([pairs, even[..., -1:, :]], axis=-2) if length % 2 else pairs


def tree_scan(
    executor: Executor, program: Program, batch: Shape, length: int, operands: Sequence[Array]
) -> list[Array]:
    """Linear work in logarithmic depth, for any length."""
    xp = executor.xp
    first, elements, *params = operands

    def combine(earlier: Array, later: Array) -> Array:
        return executor.map(_variant(program, False, "after"), batch, later.shape[-2], [earlier, later, *params])[0]

    def ordered(array: Array) -> Array:
        return xp.flip(array, axis=-2) if program.reverse else array

    prefixes = _prefixes(xp, combine, xp.concat([xp.expand_dims(first, axis=-2), ordered(elements)], axis=-2))
    before = ordered(prefixes[..., :-1, :])
    outputs = executor.map(_variant(program, False, "outputs"), batch, length, [before, elements, *params])
    return [prefixes[..., -1, :], *outputs]


def chunked_scan(executor: Executor, program: Program, chunks: Chunks, operands: Sequence[Array]) -> list[Array]:
    """Three sweeps: reduce each chunk, scan the chunks' totals, and scan each chunk from its prefix."""
    first, elements, *params = operands
    first, *outputs = executor.sweep(program, chunks.head, [first, elements, *params])
    seeds, rest = elements[..., chunks.times(0), :], chunks.span(1, chunks.size)
    (totals,) = executor.sweep(_variant(program, True, "nothing"), rest, [seeds, elements, *params])
    across = Span.whole(chunks.batch, chunks.number)
    last, starts = executor.sweep(_variant(program, True, "before"), across, [first, totals, *params])
    return [last, *executor.sweep(program, chunks.span(0, chunks.size), [starts, elements, *params], outputs)[1:]]
