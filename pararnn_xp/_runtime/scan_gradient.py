"""A scan's backward pass with no framework, from the programs' adjoints and the graph's own reverse mode."""

import operator
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from typing import Any

from .._arrays import Array, Shape, dtype_name, is_array, is_number
from .._graph.derivatives import pull_back
from .._graph.dtypes import FLOATS
from .._graph.evaluate import evaluate
from .._graph.graph import Graph
from .._graph.tape import Tape
from .._program.derivatives import with_states
from .._program.scan_plan import Part
from .scanning import Named, Scanning, mapped
from .transforms import vjp

Forms = tuple[tuple[Shape, str] | None, ...]


def _forms(values: Sequence[Any], types: Iterable[str]) -> Forms:
    pairs = zip(values, types, strict=False)
    return tuple(
        None if x is None else (tuple(x.shape), dtype_name(x.dtype)) if is_array(x) else ((), t) for x, t in pairs
    )


def _add(totals: Named, at: int, term: Array | None) -> None:
    if term is not None:
        totals[at] = totals[at] + term if at in totals else term


def _around(side: str, part: Part, steps: int, xp: Any, values: Sequence[Any]) -> list[Any]:
    """The library's share of a part: the work "before" its program, that "after" it, or "all" if it has none."""
    if side == "before" and part.plan:
        return part.plan.operands(xp, None, operator.matmul, values)
    if side == "after":
        return [placement.apply(xp, value) for placement, value in zip(part.placements, values, strict=True)]
    return mapped(xp, None, operator.matmul, part, values, steps)


@lru_cache(maxsize=512)
def _transpose(side: str, part: Part, steps: int, forms: Forms, seeds: Forms) -> tuple[Graph, list[int]]:
    """From the values and the seeds that are given, to the cotangents of the values at these places."""
    tape = Tape()
    graph = tape.finish(_around(side, part, steps, tape.xp, [tape.input("value", *form) for form in forms if form]))
    tape = Tape()
    values = tape.inputs_of(graph)
    given = [
        None if form is None else tape.xp.reshape(tape.input("value", *form), y.shape)
        for form, y in zip(seeds, graph.results, strict=True)
    ]
    found = {at: value for at, value in enumerate(pull_back(graph, values, given)) if value is not None}
    return tape.finish(list(found.values())), list(found)


class _PartRun:
    """One part that has been run over one block of time, and has kept its states."""

    def __init__(self, scanning: Scanning, part: Part, leaves: Sequence[Any], steps: int) -> None:
        self.backend, self.part, self.leaves, self.steps = scanning.backend, part, leaves, steps
        if part.plan is None:
            self.results = scanning.run_part(part, leaves, steps)
            return
        self.job, self.operands = scanning.job(part, steps), self.backend.operands(part.plan, leaves)
        keeping, count = with_states(self.job.program, False), len(part.carry)
        results = self.backend.run(self.job._replace(program=keeping), self.operands)
        self.states, self.unplaced = results[count : 2 * count], [*results[:count], *results[2 * count : -1]]
        self.results = _around("after", part, steps, self.backend.xp, self.unplaced)

    def _through(self, side: str, values: Sequence[Any], types: Iterable[str], seeds: Sequence[Any]) -> list[Any]:
        graph, places = _transpose(side, self.part, self.steps, _forms(values, types), _forms(seeds, repeat("")))
        given = [*values, *(seed for seed in seeds if seed is not None)]
        found = dict(zip(places, evaluate(graph, self.backend.xp, self.backend.device, given), strict=True))
        return [found.get(at) for at in range(len(values))]

    def pull_back(self, seeds: Sequence[Any], wanted: Collection[int]) -> list[Any]:
        """The cotangents of what the part takes, from those of its results. Only the `wanted` places need one."""
        backend, part, types = self.backend, self.part, [node.dtype for node in self.part.graph.arguments]
        if part.plan is None:
            return self._through("all", self.leaves, types, seeds)
        job, xp, operands = self.job, backend.xp, list(self.operands)
        seeds = self._through("after", self.unplaced, repeat(""), seeds)
        moved = part.plan.operands_from({at for at, place in enumerate(part.takes) if place in wanted})
        moved = [at for at in moved if job.program.operands[at].dtype in FLOATS]
        for at in moved:
            if is_number(operands[at]):
                operands[at] = backend.zeros((1,), job.program.operands[at].dtype) + operands[at]
        # Guards only turn some NaN into zero, so they are needed only if a NaN comes out without them.
        found = vjp(backend, job, operands, self.states, seeds, moved, guarded=False)
        if any(xp.count_nonzero(xp.isnan(each)) for each in found if each is not None):
            found = vjp(backend, job, operands, self.states, seeds, moved)
        return self._through("before", self.leaves, types, found)


class _BlockRun:
    """All the parts, run over one block of time."""

    def __init__(self, scanning: Scanning, values: Named, steps: int) -> None:
        self.runs: list[_PartRun] = []
        self.final: Named = {}
        self.streams: Named = {}
        for part in scanning.parts:
            self.runs.append(run := _PartRun(scanning, part, scanning.taken(part, values, self.streams), steps))
            self.final.update(zip(part.carry, run.results, strict=False))
            self.streams.update(zip(part.outputs, run.results[len(part.carry) :], strict=True))

    def pull_back(self, of_carry: Named, of_streams: Named, wanted: Collection[int]) -> Named:
        found: Named = {}
        handed = {at for run in self.runs[:-1] for at in run.part.outputs}
        for run in reversed(self.runs):
            part = run.part
            seeds = [*map(of_carry.get, part.carry), *(of_streams.pop(at, None) for at in part.outputs)]
            if any(seed is not None for seed in seeds):
                for at, cotangent in zip(part.takes, run.pull_back(seeds, {*wanted, *handed}), strict=True):
                    is_stream = at in handed and at not in part.carry and at not in part.outputs
                    _add(of_streams if is_stream else found, at, cotangent)
        return found


class ScanGradient:
    """Runs a scan. Of one block it keeps every state; of more, each one's first carry, to run it again from."""

    def __init__(self, scanning: Scanning, values: Named, steps: int, wanted: Collection[int]) -> None:
        plan, size = scanning.plan, max(1, scanning.block(steps, needs_gradient=True))
        self.scanning, self.values, self.wanted = scanning, values, {*wanted, *plan.carry}
        self.blocks = list(pairwise([*range(0, max(steps, 1), size), steps]))[:: -1 if plan.reverse else 1]
        self.checkpoints, self.carry, pieces = [], [values[at] for at in plan.carry], []
        self.only_block = _BlockRun(scanning, values, steps) if len(self.blocks) == 1 else None
        if self.only_block:
            self.carry = [self.only_block.final[at] for at in plan.carry]
            # The caller may write to `ys`, so it gets copies of any that the backward pass reads, or that repeat.
            read = {at for part in scanning.parts[1:] for at in part.takes}
            streams, xp = self.only_block.streams, scanning.backend.xp
            self.ys = [xp.asarray(streams[at], copy=(at in read or plan.ys.count(at) > 1) or None) for at in plan.ys]
            return
        for start, stop in self.blocks:
            self.checkpoints.append(self.carry)
            self.carry, ys = scanning.run_block(self._in_block(self.carry, start, stop), stop - start)
            pieces.append(ys)
        self.ys = [self._joined(column) for column in zip(*pieces, strict=True)]

    def _joined(self, pieces: Sequence[Array]) -> Array:
        """From one piece for each block, in the order that they are run."""
        xp, ordered = self.scanning.backend.xp, pieces[:: -1 if self.scanning.plan.reverse else 1]
        return pieces[0] if len(pieces) == 1 else xp.concat(ordered, axis=0)

    def _in_block(self, carry: Sequence[Array], start: int, stop: int) -> Named:
        plan = self.scanning.plan
        inputs = {at: self.values[at][start:stop, ...] for at in plan.inputs}
        return self.values | inputs | dict(zip(plan.carry, carry, strict=True))

    def pull_back(self, of_carry: Sequence[Any], of_ys: Sequence[Any]) -> Named:
        """The cotangents of the values. None stands for zeros, and a value that is left out has zeros too."""
        plan, totals, pieces = self.scanning.plan, dict[int, Any](), []
        carried = dict(zip(plan.carry, of_carry, strict=True))
        for number, (start, stop) in reversed(list(enumerate(self.blocks))):
            of_streams: Named = {}
            for at, seed in zip(plan.ys, of_ys, strict=True):
                _add(of_streams, at, None if seed is None else seed[start:stop, ...])
            values = self.values if self.only_block else self._in_block(self.checkpoints[number], start, stop)
            block = self.only_block or _BlockRun(self.scanning, values, stop - start)
            found = block.pull_back(carried, of_streams, self.wanted)
            del block  # Before the next one's states are made.
            carried = {at: found.pop(at, None) for at in plan.carry}
            zeros_like = self.scanning.backend.xp.zeros_like
            pieces.append([found.pop(at) if at in found else zeros_like(values[at]) for at in plan.inputs])
            for at, term in found.items():
                _add(totals, at, term)
        return (
            totals | carried | dict(zip(plan.inputs, map(self._joined, zip(*pieces[::-1], strict=True)), strict=True))
        )
