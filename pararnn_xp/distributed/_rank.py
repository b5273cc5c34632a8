"""One rank's part in a job whose time is shared out."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from .._arrays import Array, cast, dtype_name
from .._errors import InputError
from .._runtime.launching import Borrower
from .._solvers.driver import Task
from .._solvers.job import Job
from .._solvers.options import Auto, Method, Sequential, Shooting
from ._solvers import SOLVERS


class Rank(Borrower):
    """A backend whose jobs are this rank's stretch of a longer one. All ranks must make the same calls.

    Only the ranks that hold steps are counted and numbered, in order of time. One that holds none has the
    index -1: it joins every collective, and is not heard.
    """

    index: Any  # An integer, which a framework may trace.
    size: int

    # ---- What a framework supplies

    @abstractmethod
    def gather(self, array: Array) -> Array:
        """The arrays of the ranks that hold steps, along a new first axis."""

    @abstractmethod
    def alone(self, job: Job, operands: Sequence[Array]) -> list[Array]:
        """The results of a job of this rank's own, without the status."""

    # ---- Solving

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        """The state after this stretch, its outputs, its share of the totals, and the status of all ranks.

        The state in `operands` counts on the first rank alone. A lagged input's edge is this stretch's own.
        """
        if not job.steps:
            return self._stand_by(job, operands, guess)
        xp, job, (carry, others) = self.xp, self.resolve(job), job.program.split_carry(operands)
        first = [
            self.gather(xp.broadcast_to(cast(xp, part, dtype), shape))[self.first(job.program.reverse), ...]
            for part, (shape, dtype) in zip(carry, job.result_types(), strict=False)
        ]
        operands = [*first, *others]
        if isinstance(job.method, Sequential):
            return [*self.relay(job, operands), self.loop_status()]
        return SOLVERS[type(job.method)](Task(self, job, operands, guess)).solve()

    def _stand_by(self, job: Job, operands: Sequence[Array], guess: Sequence[Array]) -> list[Array]:
        """With no steps, a rank keeps in time with the others by solving one step of zeros."""

        def padded(array: Array) -> Array:
            return self.zeros((*array.shape[:-2], 1, array.shape[-1]), dtype_name(array.dtype))

        ports = zip(operands, job.program.operands, strict=True)
        operands = [padded(array) if port.role == "input" else array for array, port in ports]
        status = self.run(job._replace(steps=1), operands, [padded(part) for part in guess])[-1]
        return [*(self.zeros(*each) for each in job.result_types()[:-1]), status]

    def relay(self, job: Job, operands: Sequence[Array]) -> list[Array]:
        """The loop: the ranks take turns, and each hands its last state on."""
        job, (first, others) = job._replace(method=Sequential()), job.program.split_carry(operands)

        def take_turn(carry: tuple[Any, list[Array], list[Array]]) -> tuple[Any, list[Array], list[Array]]:
            turn, state, kept = carry
            whose = self.size - 1 - turn if job.program.reverse else turn
            results = self.cond(self.index == whose, lambda: self.alone(job, [*state, *others]), lambda: kept)
            return turn + 1, [self.gather(part)[whose, ...] for part in job.program.group(results).carry], results

        waiting = [self.xp.broadcast_to(self.zeros((), dtype), shape) for shape, dtype in job.result_types()[:-1]]
        return self.while_loop(lambda carry: carry[0] < self.size, take_turn, (0, first, waiting))[2]

    # ---- Choices. The method must be the same on every rank, so it cannot depend on the length. The chunk can.

    def obstacle(self, job: Job) -> Exception | None:
        if not isinstance(job.method, (Auto, *SOLVERS)):
            names = "auto, sequential, newton, shooting"
            return InputError(f"Across devices, method must be one of {names}, not {job.method.name}.")
        return super().obstacle(job)

    def choose(self, job: Job) -> Method:
        return Shooting(patience=2) if job.program.has_cheap_jacobian else Sequential()

    def chunk(self, job: Job) -> int:
        size = min(job.steps, self.kernels.chunk(job) if self.kernels else super().chunk(job))
        return job.steps // (job.steps // size)  # Steps that fill no chunk run by themselves, so there should be few.

    def check_memory(self, job: Job) -> None:
        """A rank holds a Jacobian for each of its own links, and one for each rank."""
        if not isinstance(job.method, Sequential):
            links = job.steps // getattr(job.method, "chunk", 1) + self.size
            job.check_jacobians(links, f"On one rank, {job.method.name}", 'Use method="auto".')

    # ---- Neighbours

    def first(self, reverse: bool) -> int:
        """The rank whose stretch is run first."""
        return self.size - 1 if reverse else 0

    def previous(self, gathered: Array, edge: Array, reverse: bool) -> Array:
        """Of what was gathered, the array of the rank that runs before this one. For the first, `edge`."""
        xp = self.xp
        gathered, edge = xp.broadcast_arrays(cast(xp, gathered, dtype_name(edge.dtype)), edge)
        shifted = [gathered[1:, ...], edge[:1, ...]] if reverse else [edge[:1, ...], gathered[:-1, ...]]
        return xp.concat(shifted, axis=0)[self.index, ...]

    def halo(self, array: Array, edge: Array, reverse: bool) -> Array:
        """The row of `array` (..., T, W) that is run just before this stretch, or `edge` (..., W) if none is."""
        last = self.xp.broadcast_arrays(array[..., 0 if reverse else -1, :], edge)[0]
        return self.previous(self.gather(last), edge, reverse)
