"""Lets the iterative methods run a step that cannot be traced: it becomes a dense cell whose graph is one call."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from .._arrays import Array, cast, dtype_name, moveaxis
from .._graph.tape import Tape
from .._graph.tracer import Tracer
from .._program.plan import Plan
from .._program.sequences import Source
from .calling import masked, stored
from .loop import Loop


class PackedStep:
    """The step as the evaluator calls it, on values (*batch, time or chunks, 1, width)."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.backend, self.xp, self.batch = loop, loop.backend, loop.xp, loop.form.batch
        self.bounds = list(pairwise([0, *accumulate(loop.form.widths)]))

    def packed(self, state: Array, *inputs: Array) -> Array:
        """One step on the concatenated parts of the state."""
        xp, name, parts = self.xp, dtype_name(state.dtype), [state[..., start:stop] for start, stop in self.bounds]
        pairs = zip(self.loop.step(self.loop.copies(parts), inputs), parts, strict=True)
        return xp.concat([xp.broadcast_to(cast(xp, new, name), old.shape) for new, old in pairs], axis=-1)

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
            basis = xp.eye(slots, dtype=state.dtype, device=self.backend.device)
            seeds = xp.broadcast_to(xp.reshape(basis, (slots, *[1] * len(self.batch), slots)), (slots, *state.shape))
            return moveaxis(xp, self.backend.pull_back(lambda s: self.packed(s, *inputs), state, seeds), 0, -2)

        return self._mapped(at, values)


def opaque_plan(loop: Loop) -> Plan:
    """The state's parts must have one type."""
    tape, packed, (_, widths, types), masks = Tape(), PackedStep(loop), loop.form, loop.call.masks
    state = [tape.input("state", (width,), types[0]) for width in widths]
    inputs = [tape.input("input", (x.shape[-1],), dtype_name(x.dtype)) for x in loop.arguments.inputs]
    flags = [None if mask is None else tape.input("input", (1,), "bool") for mask in masks]
    first = [] if masks[1] is None else [tape.input("param", (width,), types[0]) for width in widths]

    def called(state: list[Tracer], inputs: list[Tracer]) -> list[Tracer]:
        following = tape.add("call", [tape.xp.concat(state), *inputs], packed, (sum(widths),), types[0])
        return [following[start:stop] for start, stop in packed.bounds]

    graph = tape.finish(stored(loop.storage, state, masked(called, state, inputs, flags, first), flags[0]).flat())
    sources = [Source(at, None, (), node.shape, node.attr == "input") for at, node in enumerate(graph.arguments)]
    return Plan(graph, sources, loop.call.reverse)
