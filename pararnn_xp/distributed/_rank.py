"""One rank's part in a job whose time is shared out."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from .._arrays import Array, cast, dtype_name
from .._backend.base import Job
from .._backend.driver import Driver
from .._backend.kernels import result_types
from .._errors import InputError, LimitError
from .._graph.dtypes import ITEMSIZE
from .._methods.dispatch import MAX_JACOBIAN_BYTES
from .._methods.iterate import iterate
from .._methods.options import Auto, Sequential, Shooting
from .._methods.status import loop_status
from .._plan.channels import MAX_SLOTS
from ._iterations import ITERATIONS

MAX_AUTO_SLOTS = 4  # A link costs the cube of a channel's size. Past this, taking turns is faster.


class Rank(Driver):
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

    def run(
        self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        """The state after this stretch, its outputs, its share of the totals, and the status of all ranks.

        The state in `operands` counts on the first rank alone. A lagged input's edge is this stretch's own.
        """
        if not job.steps:
            return self._stand_by(job, operands, guess)
        xp, job, parts = self.xp, self.resolve(job), len(job.program.state)
        first = [
            self.gather(xp.broadcast_to(cast(xp, part, dtype), shape))[self.first(job.program.reverse), ...]
            for part, (shape, dtype) in zip(operands[:parts], result_types(job), strict=False)
        ]
        operands = [*first, *operands[parts:]]
        if isinstance(job.method, Sequential):
            return [*self.relay(job, operands), loop_status(xp, self.device)]
        return iterate(ITERATIONS[type(job.method)](self, job, operands, guess))

    def _stand_by(self, job: Job, operands: Sequence[Array], guess: Sequence[Array]) -> list[Array]:
        """With no steps, a rank keeps in time with the others by solving one step of zeros."""

        def padded(array: Array) -> Array:
            return self.zeros((*array.shape[:-2], 1, array.shape[-1]), dtype_name(array.dtype))

        ports = zip(operands, job.program.operands, strict=True)
        operands = [padded(array) if port.role == "input" else array for array, port in ports]
        status = self.run(job._replace(steps=1), operands, [padded(part) for part in guess])[-1]
        return [*(self.zeros(*each) for each in result_types(job)[:-1]), status]

    def relay(self, job: Job, operands: Sequence[Array]) -> list[Array]:
        """The loop: the ranks take turns, and each hands its last state on."""
        job, parts = job._replace(method=Sequential()), len(job.program.state)

        def take_turn(carry: tuple[Any, list[Array], list[Array]]) -> tuple[Any, list[Array], list[Array]]:
            turn, state, kept = carry
            whose = self.size - 1 - turn if job.program.reverse else turn
            results = self.cond(self.index == whose, lambda: self.alone(job, [*state, *operands[parts:]]), lambda: kept)
            return turn + 1, [self.gather(part)[whose, ...] for part in results[:parts]], results

        waiting = [self.xp.broadcast_to(self.zeros((), dtype), shape) for shape, dtype in result_types(job)[:-1]]
        return self.while_loop(lambda carry: carry[0] < self.size, take_turn, (0, list(operands[:parts]), waiting))[2]

    def resolve(self, job: Job) -> Job:
        """The method is the same on every rank, so it cannot depend on the length. The chunk can."""
        method = job.method
        if isinstance(method, Sequential):
            return job
        if not isinstance(method, (Auto, *ITERATIONS)):
            names = ", ".join(kind.name for kind in (Auto, Sequential, *ITERATIONS))  # type: ignore[attr-defined]
            raise InputError(f"Across devices, method must be one of {names}, not {method.name}.")
        obstacle = self.obstacle(job)
        if obstacle and not isinstance(method, Auto):
            raise obstacle
        if isinstance(method, Auto):
            method = Sequential() if obstacle or job.program.slots > MAX_AUTO_SLOTS else Shooting(patience=2)
        if not prod(job.batch):
            method = Sequential()
        if isinstance(method, Shooting) and method.chunk is None:
            size = max(1, min(job.steps, self.kernels.chunk(job) if self.kernels else self.chunk(job)))
            # Steps that fill no chunk run by themselves, so there should be few.
            method = replace(method, chunk=max(1, job.steps // max(1, job.steps // size)))
        job = job._replace(method=method)
        if not isinstance(method, Sequential):
            self._check_memory(job)
        return job

    def _check_memory(self, job: Job) -> None:
        """A rank holds a Jacobian for each of its own links, and one for each rank."""
        slots = job.program.slots
        count = prod(job.batch) * (job.steps // getattr(job.method, "chunk", 1) + self.size)
        if slots > MAX_SLOTS and count * slots**2 * ITEMSIZE[job.program.state[0].dtype] > MAX_JACOBIAN_BYTES:
            raise LimitError(
                f"{job.method.name} would hold {count:,} Jacobians of {slots} × {slots} on one rank, which is "
                f'more than {MAX_JACOBIAN_BYTES / 2**30} GiB. Use method="auto".'
            )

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
