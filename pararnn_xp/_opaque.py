"""A step that cannot be traced: a dense cell whose graph is one call of the Python function."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from ._arguments import Arguments
from ._arrays import Array, Shape, cast, dtype_name, moveaxis
from ._errors import InputError, TraceError
from ._graph.dtypes import widened
from ._graph.tape import Tape
from ._graph.tracer import Tracer
from ._methods.status import loop_status
from ._plan.plan import Plan
from ._plan.sequences import MIXED, Source
from ._trace import RANDOM, Step, Traced, call_step, masked, settle, storage_types, stored


class Call:
    """The step as the evaluator calls it, on values (*batch, time or chunks, 1, width)."""

    def __init__(self, step: Step, arguments: Arguments, batch: Shape, widths: Sequence[int], mixes: bool) -> None:
        self.mixes = mixes  # Whether one sequence affects another.
        self.step, self.arguments, self.batch = step, arguments, batch
        self.backend, self.xp = arguments.backend, arguments.backend.xp
        self.bounds = list(pairwise([0, *accumulate(widths)]))

    def packed(self, state: Array, *inputs: Array) -> Array:
        """One step on the concatenated parts of the state. The step gets copies, which it may write to."""
        parts = [self.xp.concat([state[..., start:stop]], axis=-1) for start, stop in self.bounds]
        inputs = tuple(self.xp.concat([x], axis=-1) for x in inputs)
        following = call_step(self.step, self.arguments, parts, inputs, self.arguments.params)
        name = dtype_name(state.dtype)
        return self.xp.concat(
            [
                self.xp.broadcast_to(cast(self.xp, new, name), old.shape)
                for new, old in zip(following, parts, strict=True)
            ],
            axis=-1,
        )

    def _mapped(self, function: Any, values: Sequence[Array]) -> Array:
        """Time goes first, where it cannot broadcast against a parameter's batch axis."""
        xp, count = self.xp, max(value.shape[-3] for value in values)
        values = [xp.broadcast_to(value[..., 0, :], (*self.batch, count, value.shape[-1])) for value in values]
        if count == 1:
            result = function(*[value[..., 0, :] for value in values])[None, ...]
        else:
            result = self.backend.vectorized(function)(*[moveaxis(xp, value, -2, 0) for value in values])
        return xp.expand_dims(moveaxis(xp, result, 0, len(self.batch)), axis=len(self.batch) + 1)

    def __call__(self, *values: Array) -> Array:
        return self._mapped(self.packed, values)

    def jacobian(self, *values: Array) -> Array:
        xp, slots = self.xp, values[0].shape[-1]

        def at(state: Array, *inputs: Array) -> Array:
            basis = xp.reshape(
                xp.eye(slots, dtype=state.dtype, device=self.backend.device), (slots, *[1] * len(self.batch), slots)
            )
            seeds = xp.broadcast_to(basis, (slots, *state.shape))
            return moveaxis(xp, self.backend.pull_back(lambda s: self.packed(s, *inputs), state, seeds), 0, -2)

        return self._mapped(at, values)


def wrap_step(
    step: Step, arguments: Arguments, batch: Shape, masks: Sequence[Array | None], reverse: bool, reason: str
) -> Traced:
    backend, xp = arguments.backend, arguments.backend.xp
    types = [widened(dtype_name(leaf.dtype)) for leaf in arguments.state]

    def probe(batch: Shape, widths: Sequence[int], nudged: Array | None = None) -> list[Array]:
        state = [
            xp.concat([xp.broadcast_to(cast(xp, h, t), (*batch, w))], axis=-1)
            for h, t, w in zip(arguments.state, types, widths, strict=True)
        ]
        inputs = [
            xp.concat([x[..., 0, :]], axis=-1)
            if x.shape[-2]
            else xp.zeros((*x.shape[:-2], x.shape[-1]), dtype=x.dtype, device=backend.device)
            for x in arguments.inputs
        ]
        if nudged is not None:
            state = [xp.where(nudged, part + 1, part) for part in state]
        with np.errstate(all="ignore"):
            return call_step(step, arguments, state, inputs, arguments.params)

    batch, widths = settle(arguments, batch, probe)
    first_step = probe(batch, widths)
    if not all(map(backend.same, first_step, probe(batch, widths))):
        raise TraceError(RANDOM)
    mixes = reason == MIXED
    if prod(batch) > 1 and not mixes and types[0] != "bool":  # Move one sequence's state, and watch the others.
        one = xp.reshape(xp.arange(prod(batch), device=backend.device) == 0, (*batch, 1))
        pairs = zip(first_step, probe(batch, widths, one), strict=True)
        mixes = not all(backend.same(xp.where(one, new, old), new) for old, new in pairs)
    if len(set(types)) > 1:
        raise InputError(
            f"A step that cannot be traced ({reason}) needs a state of one type, not {' and '.join(types)}."
        )

    tape, call = Tape(), Call(step, arguments, batch, widths, mixes)
    state = [tape.input("state", (width,), types[0]) for width in widths]
    inputs = [tape.input("input", (x.shape[-1],), dtype_name(x.dtype)) for x in arguments.inputs]
    flags = [None if mask is None else tape.input("input", (1,), "bool") for mask in masks]
    first = [] if masks[1] is None else [tape.input("param", (width,), types[0]) for width in widths]

    def called(state: list[Tracer], inputs: list[Tracer]) -> list[Tracer]:
        following = tape.add("call", [tape.xp.concat(state), *inputs], call, (sum(widths),), types[0])
        return [following[start:stop] for start, stop in call.bounds]

    graph = tape.finish(stored(storage_types(arguments), state, masked(called, state, inputs, flags, first), flags[0]))
    sources = [Source(at, None, (), node.shape, node.attr == "input") for at, node in enumerate(graph.arguments)]
    return Traced(Plan(graph, sources, reverse), [], batch, widths, reason)


def run_loop(
    step: Step,
    arguments: Arguments,
    batch: Shape,
    steps: int,
    reverse: bool,
    leaves: Sequence[Any],
    masks: Sequence[Array | None],
) -> list[Array]:
    """What `Backend.execute` gives for the loop. Through the evaluator, each step would take several times as long."""
    backend, xp, types = arguments.backend, arguments.backend.xp, storage_types(arguments)
    parts, count = len(arguments.state), len(arguments.inputs)
    first = [xp.broadcast_to(part, (*batch, part.shape[-1])) for part in leaves[:parts]]

    def copies(arrays: Sequence[Array]) -> list[Array]:
        return [xp.concat([array], axis=-1) for array in arrays]

    def called(state: list[Array], inputs: list[Array]) -> list[Array]:
        """The step may write to its arguments, and to its result later."""
        return copies(call_step(step, arguments, copies(state), copies(inputs), arguments.params))

    def advance(state: list[Array], row: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        given = iter(row[count:])
        flags = [None if mask is None else next(given) for mask in masks]
        results = stored(types, state, masked(called, state, list(row[:count]), flags, first), flags[0])
        return results[:parts], results[parts:]

    timed = [moveaxis(xp, array, -2, 0) for array in (*arguments.inputs, *masks) if array is not None]
    with np.errstate(all="ignore"):  # The step also runs on padding.
        final, rows = backend.loop(advance, first, timed, steps, reverse)
    return [*copies(final), *copies([moveaxis(xp, row, 0, -2) for row in rows]), loop_status(xp, backend.device)]
