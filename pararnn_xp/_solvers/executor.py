"""All that the solvers ask of a backend: three primitives, and control flow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar, TypeVar

from .._arrays import Array, Shape, dtype_named
from .._program.program import Program
from .._program.spans import Span
from .job import Job
from .options import Shooting

Carry = TypeVar("Carry")
Outputs = Sequence[Array] | None  # Arrays to store a program's outputs in, where the caller has them.


class Executor(ABC):
    eager: ClassVar[bool] = True  # Whether Python can branch on the value of an array.
    call_width = 256  # How many elements an array call handles in about the time that it takes for one.

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device

    @abstractmethod
    def sweep(self, program: Program, span: Span, operands: Sequence[Array], outputs: Outputs = None) -> list[Array]:
        """Runs the span's steps in order. Returns the results, with the span's part of `outputs` replaced."""

    @abstractmethod
    def map(self, program: Program, batch: Shape, length: int, operands: Sequence[Array], outputs: Any = None) -> Any:
        """The results of a program that has no state, at every time at once. It may fill the first `outputs`."""

    @abstractmethod
    def scan(self, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
        """What `sweep` gives, for a program whose update is associative."""

    def loop(self, body: Any, carry: Any, inputs: Sequence[Array], steps: int, reverse: bool) -> tuple[Any, Any]:
        """`carry, rows = body(carry, inputs[t])` along the first axis. Returns the carry and the stacked rows."""
        slices = [self.xp.unstack(array) for array in inputs]
        rows: list[Any] = [None] * steps
        for t in reversed(range(steps)) if reverse else range(steps):
            carry, rows[t] = body(carry, [each[t] for each in slices])
        return carry, [self.xp.stack(column) for column in zip(*rows, strict=True)]

    def while_loop(self, condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        while condition(carry):
            carry = body(carry)
        return carry

    def cond(self, condition: Array, then: Callable[[], Carry], otherwise: Callable[[], Carry]) -> Carry:
        return then() if condition else otherwise()

    @staticmethod
    def product(left: Array, right: Array) -> Array:
        """A product in a program. The acceptance rules need full precision, whatever the library is set to."""
        return left @ right

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self.xp.zeros(shape, dtype=dtype_named(self.xp, dtype), device=self.device)

    def loop_status(self, fell_back: bool = False) -> Array:
        """The status of a job that the loop has solved: iterations, residual, converged, fell back."""
        fields = self.xp.arange(4, device=self.device)  # A copy from the host could not be captured in a CUDA graph.
        return self.xp.astype(fields >= 2 if fell_back else fields == 2, self.xp.float32)

    def jacobian_pays(self, job: Job) -> bool:
        """Whether a few passes with a dense Jacobian would beat the loop, where shooting without one has stalled."""
        assert isinstance(job.method, Shooting) and job.method.chunk
        chunks = job.steps // job.method.chunk
        return self.eager and chunks >= 16 and chunks * prod(job.batch) * job.program.slots**3 <= 4096 * self.call_width
