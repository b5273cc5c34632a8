"""Newton's method on the starts of links. What a link is, one step or a chunk of them, is left to a subclass."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arrays import Array, cast
from .._program.layout import lagged, pack, unpack
from .acceptance import Link
from .driver import PROGRESS, Progress, Solver, drive
from .link_programs import LinkKind, acceptance_scan, blank_link


class Linked(NamedTuple):
    """An iterate."""

    starts: Array  # For the next iteration.
    whole: Array  # The link of all time.
    memory: Any  # What the subclass keeps.
    distance: Array
    residual: Array
    accepted: Array
    chaotic: Array


class LinkSolver(Solver):
    """States are packed: the slots of all the state's parts are in one array."""

    keeps_standing = False  # Whether a link that may stand keeps its start.
    finishes, tol, damping = True, 0.0, 0.0
    origin: Array  # The state before the first link.
    starts: Array  # The first guess at the state before each link.

    @abstractmethod
    def slack(self, first: bool) -> float:
        """How much of the noise an error may be."""

    @abstractmethod
    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """The links from these starts, and what to remember. `memory` is None at first."""

    @abstractmethod
    def results(self, last: Linked) -> list[Array]:
        """The program's results."""

    def solve(self, before: Progress | None = None) -> list[Array]:
        """Iterates until the acceptance rule holds, and otherwise runs the loop. The last result is the status."""
        self.origin_link = self.blank_links(self.xp.expand_dims(self.origin, axis=-2))[..., 0, :]
        end = drive(self, before)
        converged = end.iterate.accepted & ~end.iterate.chaotic

        def accept() -> list[Array]:
            return [*self.results(end.iterate), self.status(end, end.iterate.residual, converged)]

        return self.executor.cond(converged, accept, lambda: self.fall_back(end)) if self.finishes else accept()

    def advance(self, last: Linked | None) -> Linked:
        xp = self.xp
        links, memory = self.links(self.starts, None) if last is None else self.links(last.starts, last.memory)
        numbers = [self.slack(last is None), self.tol, self.damping]
        whole, starts, rejected, distances, residuals, chaotic = self.judge(self.origin_link, links, numbers)
        accepted = ~xp.any(rejected)
        # A wild guess can look chaotic. Only the first link is known to be right before all are.
        chaotic = xp.any(chaotic[..., -1 if self.program.reverse else 0, :]) | (accepted & xp.any(chaotic))
        distance, residual = (cast(xp, each, "float32") for each in (xp.sum(distances), xp.max(residuals)))
        return Linked(starts, whole, memory, distance, residual, accepted, chaotic)

    def unfinished(self, at: Progress) -> Array:
        return ~(at.iterate.accepted | at.iterate.chaotic) if self.finishes else ~at.iterate.accepted

    def mismatch(self, iterate: Linked) -> Array:
        return iterate.residual

    def to_beat(self, lowest: Array, iterate: Any) -> Array:
        return PROGRESS ** (1 - self.damping) * lowest

    def judge_links(self, origin: Array, links: Array, numbers: Sequence[float]) -> list[Array]:
        """The link of all time, the next starts, and the links' verdicts. `origin` is a link of no steps."""
        scan = acceptance_scan(LinkKind.of(self.program), self.keeps_standing)
        return self.executor.scan(scan, self.job.batch, links.shape[-2], [origin, links, *numbers])

    judge = judge_links

    def blank_links(self, starts: Array) -> Array:
        return self.executor.map(blank_link(LinkKind.of(self.program)), self.job.batch, starts.shape[-2], [starts])[0]

    def packed(self, parts: Sequence[Array], *lead: int) -> Array:
        shapes = [(*self.job.batch, *lead, part.shape[-1]) for part in parts]
        return pack(self.xp, self.program, list(map(self.xp.broadcast_to, parts, shapes)))

    def unpacked(self, state: Array) -> list[Array]:
        return unpack(self.xp, self.program, state)

    def first_guess(self, count: int, guessed: Sequence[Array] | None) -> Array:
        """The starts of `count` links: the origin throughout, or the guesses at the links' ends."""
        origin = self.xp.expand_dims(self.origin, axis=-2)
        if not guessed:
            return self.xp.broadcast_to(origin, (*self.job.batch, count, origin.shape[-1]))
        starts = lagged(self.xp, self.packed(guessed, count), self.origin, self.program.direction)
        return self.xp.where(self.xp.isfinite(starts), starts, origin)

    def part_of(self, link: Array, field: str) -> Array:
        """The start, the end or the offset of a packed link."""
        at, extent = Link._fields.index(field), self.program.slots * self.program.channels
        return link[..., at * extent : (at + 1) * extent]
