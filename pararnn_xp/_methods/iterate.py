"""The one iteration driver. A method says how to link the stretches of time, given their starts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._arrays import Array
from .._plan.program import pack, unpack
from . import programs
from .links import PROGRESS
from .spans import Span
from .status import counting, loop_status, status

if TYPE_CHECKING:
    from .._backend.base import Backend, Job


class Iteration(ABC):
    """A method's hooks. States are packed: the slots of all the state's parts in one array."""

    keeps_standing = False  # Whether a link that may stand keeps its start.
    finishes, tol, damping = True, 0.0, 0.0
    max_iters: int
    patience: int
    origin: Array  # The state before the first link.
    starts: Array  # The first guess at the state before each link.

    def __init__(self, backend: Backend, job: Job, operands: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        self.backend, self.xp, self.job, self.program = backend, backend.xp, job, job.program
        self.operands, self.outputs = operands, outputs
        self.others = operands[len(self.program.state) :]

    @abstractmethod
    def slack(self, first: bool) -> float:
        """How much of the noise an error may be."""

    @abstractmethod
    def links(self, starts: Array, memory: Any) -> tuple[Array, Any]:
        """The links from these starts, and what to remember. `memory` is None at first."""

    @abstractmethod
    def results(self, starts: Array, whole: Array, memory: Any) -> list[Array]:
        """The program's results, given the next starts and the link of all time."""

    def judge(self, origin: Array, links: Array, numbers: Sequence[float]) -> list[Array]:
        """The link of all time, the next starts, and the links' verdicts. `origin` is a link of no steps."""
        judging = programs.judging(programs.kind(self.program), self.keeps_standing)
        return self.backend.scan(judging, self.job.batch, links.shape[-2], [origin, links, *numbers])

    def loop(self) -> list[Array]:
        """The program's results, from the loop."""
        return self.backend.sweep(self.program, Span.whole(self.job.batch, self.job.steps), self.operands, self.outputs)

    def fall_back(self, iterations: Array | float) -> list[Array]:
        """The job's results, where so many iterations have come to nothing."""
        return counting(self.xp, iterations, [*self.loop(), loop_status(self.xp, self.backend.device, fell_back=True)])

    def packed(self, parts: Sequence[Array], *lead: int) -> Array:
        shapes = [(*self.job.batch, *lead, part.shape[-1]) for part in parts]
        return pack(self.xp, self.program, list(map(self.xp.broadcast_to, parts, shapes)))

    def first_guess(self, count: int, guessed: Sequence[Array] | None) -> Array:
        """The starts of `count` links: the origin throughout, or the guesses at the links' ends."""
        origin = self.xp.expand_dims(self.origin, axis=-2)
        if not guessed:
            return self.xp.broadcast_to(origin, (*self.job.batch, count, origin.shape[-1]))
        starts = lagged(self.xp, self.packed(guessed, count), self.origin, -1 if self.program.reverse else 1)
        return self.xp.where(self.xp.isfinite(starts), starts, origin)

    def part_of(self, link: Array, part: int) -> Array:
        """The first, second or third vector of a packed link: its start, end or offset."""
        extent = self.program.slots * self.program.channels
        return link[..., part * extent : (part + 1) * extent]

    def unpacked(self, state: Array) -> list[Array]:
        return unpack(self.xp, self.program, state)


def lagged(xp: Any, array: Array, edge: Array, lag: int) -> Array:
    """`array` (..., T, W) as read at time t - lag, with `edge` (..., W) where that time does not exist."""
    if not array.shape[-2]:
        return array
    array, edge = xp.broadcast_arrays(array, xp.expand_dims(edge, axis=-2))
    edge = edge[..., :1, :]
    return xp.concat([edge, array[..., :-1, :]] if lag > 0 else [array[..., 1:, :], edge], axis=-2)


class _Progress(NamedTuple):
    starts: Array
    whole: Array
    memory: Any
    iterations: Array
    strikes: Array
    lowest: Array
    residual: Array
    accepted: Array
    chaotic: Array


def iterate(method: Iteration) -> list[Array]:
    """Iterates until the acceptance rule holds, and otherwise runs the loop. The last result is the status."""
    backend, xp, job, program = method.backend, method.xp, method.job, method.program
    kind = programs.kind(program)
    (origin,) = backend.map(programs.beginning(kind), job.batch, 1, [xp.expand_dims(method.origin, axis=-2)])

    def real(value: Array) -> Array:
        return xp.astype(value, xp.float32)

    def advance(last: _Progress) -> _Progress:
        links, memory = method.links(last.starts, last.memory)
        numbers = [method.slack(last.memory is None), method.tol, method.damping]
        whole, starts, rejected, distances, residuals, chaotic = method.judge(origin[..., 0, :], links, numbers)
        accepted, distance = ~xp.any(rejected), real(xp.sum(distances))
        # A wild guess can look chaotic. Only the first link is known to be right before all are.
        chaotic = xp.any(chaotic[..., -1 if program.reverse else 0, :]) | (accepted & xp.any(chaotic))
        strikes = last.strikes + real(distance > PROGRESS ** (1 - method.damping) * last.lowest)
        lowest, residual = xp.minimum(distance, last.lowest), real(xp.max(residuals))
        return _Progress(starts, whole, memory, last.iterations + 1, strikes, lowest, residual, accepted, chaotic)

    def unfinished(at: _Progress) -> Array:
        going = ~at.accepted & (at.iterations < method.max_iters)
        return going & ~at.chaotic & (at.strikes < method.patience) if method.finishes else going

    zero = xp.zeros((), dtype=xp.float32, device=backend.device)
    start = _Progress(method.starts, None, None, zero, zero, zero + float("inf"), None, None, None)
    end = backend.while_loop(unfinished, advance, advance(start))
    converged = end.accepted & ~end.chaotic

    def accept() -> list[Array]:
        results = method.results(end.starts, end.whole, end.memory)
        return [*results, status(xp, end.iterations, end.residual, converged)]

    return backend.cond(converged, accept, lambda: method.fall_back(end.iterations)) if method.finishes else accept()
