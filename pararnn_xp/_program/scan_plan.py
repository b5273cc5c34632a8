"""A scan's step as programs: whole, or in parts that run one after another.

The parts are what feeds the main recurrence without depending on it, such as a counter; that recurrence; and what
only follows from it, such as a running sum, or an output that is summed over the lanes. Apart from those, the main
recurrence may have independent lanes, and a state of one floating type for the iterative methods.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

from .._arrays import Array, Shape
from .._errors import Untraceable
from .._graph.dtypes import FLOATS, ITEMSIZE
from .._graph.graph import Graph, ancestors
from .._graph.node import Node
from .._graph.tape import Tape
from .lanes import find_lanes, spread
from .plan import Plan
from .sequences import BatchAxes, per_sequence


class Placement(NamedTuple):
    """How a program's result, (*batch, [time], width), becomes one of the step's, ([time], *shape)."""

    key: tuple[Any, ...] | None  # Takes the first lane along each axis of the batch that the result lacks.
    lead: Shape
    rest: Shape
    order: tuple[int, ...] | None
    timed: bool

    @staticmethod
    def of(shape: Shape, axes: BatchAxes, rank: int, timed: bool) -> "Placement":
        batch = [axes.index(which) for which in range(-rank, 0) if which in axes]
        rest = [axis for axis, which in enumerate(axes) if which is None]
        index = (*(slice(None) if which in axes else 0 for which in range(-rank, 0)), ...)
        standing = [*batch, *[-1] * timed, *rest]
        order = tuple(sorted(range(len(standing)), key=standing.__getitem__))
        lead, sizes = (tuple(shape[axis] for axis in each) for each in (batch, rest))
        return Placement(
            index if len(batch) < rank else None, lead, sizes, None if standing == sorted(standing) else order, timed
        )

    def apply(self, xp: Any, array: Array) -> Array:
        array = array if self.key is None else array[self.key]
        if len(self.rest) != 1:
            array = xp.reshape(array, (*self.lead, *array.shape[-2:-1][: self.timed], *self.rest))
        return array if self.order is None else xp.permute_dims(array, self.order)


class Part:
    """The step for some of the carry. It reads the `streams` that earlier parts wrote, and writes its `outputs`.

    Values are named by their places in the whole step's graph.
    """

    def __init__(
        self, whole: Graph, carry: Sequence[int], streams: Collection[int], outputs: Sequence[int], reverse: bool
    ):
        following = [whole.outputs[whole.inputs.index(index)] for index in carry]
        nodes = [
            Node("input", (), "input", *node[3:5]) if at in streams else node for at, node in enumerate(whole.nodes)
        ]
        needed = ancestors(nodes, [*carry, *following, *outputs])
        self.carry, self.outputs = list(carry), list(outputs)
        self.takes = [*carry, *(at for at in sorted(needed) if nodes[at].op == "input" and at not in carry)]
        tape = Tape()
        values = {at: tape.input(*nodes[at][2:5]) for at in self.takes}
        for at in sorted(needed - values.keys()):
            values[at] = tape.copy(nodes[at], [values[arg] for arg in nodes[at].args])
        self.graph = tape.finish([values[at] for at in (*following, *outputs)])
        self.plan: Plan | None = None  # With no carry, the library computes all steps at once.
        self.batch: Shape = ()
        if carry:
            self._plan_lanes(reverse, keeps_states=list(outputs[: len(carry)]) == following)

    def _plan_lanes(self, reverse: bool, keeps_states: bool) -> None:
        """Lanes are best left as channels where they can be, since a program keeps those together at each time."""
        graph, lanes = self.graph, find_lanes(self.graph)
        largest = max(range(len(self.carry)), key=lambda at: graph.results[at].size)
        inner = [lane for lane in lanes if lane.places[largest] == len(graph.results[largest].shape) - 1]
        outer = [lane for lane in lanes if lane not in inner]
        # Each attempt is the lanes to take out as a batch, and those that must then be found as channels.
        attempts = [
            ([], lanes),
            (lanes[:-1], lanes[-1:]),
            (outer, inner),
            (lanes, []),
            (outer, []),
            (outer[:1], []),
            ([], []),
        ]
        for batch, left in attempts:
            axes = []
            for at, node in enumerate(graph.results):
                places = {lane.places[at]: which for which, lane in enumerate(batch, -len(batch))}
                axes.append(tuple(map(places.get, range(len(node.shape)))))
            with suppress(Untraceable):
                self.plan = Plan(
                    *per_sequence(graph if batch or not left else spread(graph), axes), reverse, keeps_states
                )
                program = self.plan.program
                if not left or (program.channels >= prod(lane.size for lane in left) and not program.is_dense):
                    break
        self.batch = tuple(lane.size for lane in batch)
        results = enumerate(zip(graph.results, axes, strict=True))
        self.placements = [
            Placement.of(node.shape, each, len(batch), at >= len(self.carry)) for at, (node, each) in results
        ]

    @property
    def lanes(self) -> int:
        return prod(self.batch) * self.plan.program.channels if self.plan else 0


def _is_added_to(graph: Graph, carried: int, following: int, dependents: set[int]) -> bool:
    """Whether the next value is the carried one, plus or minus terms that do not depend on it."""
    node = graph.nodes[following]
    own = [arg for arg in node.args if arg in dependents]
    if following == carried or node.op not in ("add", "subtract", "where"):
        return following == carried
    keeps_sign = node.op == "where" or (len(own) == 1 and (node.op == "add" or own[0] == node.args[0]))
    return keeps_sign and all(_is_added_to(graph, carried, arg, dependents) for arg in own)


class Partition(NamedTuple):
    """One way to cut a step into parts."""

    parts: list[Part]
    main: Part
    handed_bytes: int = 0  # Of the streams between them, for one step.


class ScanPlan:
    """The graph's inputs begin with the carry, and its outputs are the next carry and then `ys`."""

    def __init__(self, graph: Graph, reverse: bool) -> None:
        self.graph, self.reverse, self.carry = graph, reverse, graph.with_role("state")
        self.inputs, self.ys = graph.with_role("input"), list(graph.outputs[len(self.carry) :])
        self.given_bytes, self.stored_bytes, self.carried_bytes = map(self._bytes, (self.inputs, self.ys, self.carry))
        part = Part(graph, self.carry, (), self.ys, reverse)
        self.whole = Partition([part], part)
        self.apart = self._split(*self._roles())

    @cached_property
    def for_lanes(self) -> Partition:
        """For the loop: a sum that has a term for each lane stays in the main part, which saves handing those on."""
        (before, main, after), nodes = self._roles(), self.graph.nodes
        following = dict(zip(self.carry, self.graph.outputs, strict=False))
        wide = [at for at in after if nodes[at].size >= self.apart.main.lanes]
        others = self.graph.dependents(set(after) - set(wide))
        if not wide or any(following[at] in others for at in wide):
            return self.apart
        joined = self._split(before, sorted([*main, *wide]), [at for at in after if at not in wide])
        return joined if joined.main.lanes >= self.apart.main.lanes else self.apart

    def _bytes(self, places: Iterable[int]) -> int:
        """Of these values, for one step."""
        return sum(self.graph.nodes[at].size * ITEMSIZE[self.graph.nodes[at].dtype] for at in places)

    def fixed_sizes(self, leaves: Sequence[Any]) -> Iterator[int]:
        """The sizes of the arguments that the plan depends on: all but the length."""
        for leaf, node in zip(leaves, self.graph.arguments, strict=True):
            yield from getattr(leaf, "shape", ())[node.attr == "input" :]

    def _roles(self) -> tuple[list[int], list[int], list[int]]:
        """The carry that comes before the main recurrence, that which is in it, and that which comes after."""
        graph, following = self.graph, dict(zip(self.carry, self.graph.outputs, strict=False))
        moved = {at: graph.dependents([at]) for at in self.carry}
        reads = {at: {other for other in self.carry if following[at] in moved[other]} for at in self.carry}
        before = {at for at in self.carry if graph.nodes[at].dtype not in FLOATS}
        after = before | {at for at in self.carry if _is_added_to(graph, at, following[at], moved[at])}
        for _ in self.carry:
            before = {at for at in before if reads[at] <= before}
        for _ in self.carry:
            after -= before.union(*(reads[at] for at in self.carry if at not in after))
        main = [at for at in self.carry if at not in before | after]
        if not main:
            main, after = (sorted(after), set()) if after else (self.carry, set())
        return sorted(before - set(main)), main, sorted(after)

    def _split(self, before: list[int], main: list[int], after: list[int]) -> Partition:
        graph = self.graph
        if not main:
            return self.whole
        following = dict(zip(self.carry, graph.outputs, strict=False))

        def lanes(ys: list[int]) -> int:
            return Part(graph, main, before, ys, self.reverse).lanes

        moving, late = graph.dependents(main), graph.dependents(after)
        own = [y for y in self.ys if y in moving and y not in late]
        if own and (alone := lanes([])) > (self.whole.main.lanes if len(main) == len(self.carry) else 0):
            own = own if lanes(own) >= alone else [y for y in own if lanes([y]) >= alone]
        rest = [y for y in self.ys if y not in own]
        if not (before or after or rest):
            return self.whole
        # The last part reads what the main one has worked out anyway, and does the rest itself.
        known = ancestors(graph.nodes, [*main, *(following[at] for at in main), *own]) & moving
        roots = [*rest, *(following[at] for at in after)]
        pruned = [node._replace(args=()) if at in known else node for at, node in enumerate(graph.nodes)]
        handed = sorted(ancestors(pruned, roots) & known)
        middle = Part(graph, main, before, [*own, *(at for at in handed if at not in own)], self.reverse)
        last = Part(graph, after, {*before, *handed}, rest, self.reverse)
        first = Part(graph, before, (), [at for at in before if at in middle.takes + last.takes], self.reverse)
        parts = [part for part in (first, middle, last) if part.carry or part.outputs]
        return Partition(parts, middle, self._bytes({at for part in parts for at in part.outputs}.difference(self.ys)))


@lru_cache(maxsize=1024)
def plan_trace(nodes: tuple[Any, ...], outputs: tuple[int, ...], reverse: bool, is_scan: bool) -> Plan | ScanPlan:
    """From the plain values that tracing leaves."""
    graph = Graph(nodes, outputs)
    return ScanPlan(graph, reverse) if is_scan else Plan(*per_sequence(graph), reverse)
