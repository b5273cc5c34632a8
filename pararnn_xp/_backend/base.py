"""The reference backend, which every other backend inherits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from math import isqrt, prod
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from .._arrays import Array, Function, Shape, dtype_named
from .._errors import BackendError, InputError
from .._graph.dtypes import ROUNDING
from .._methods.dispatch import check_memory, solve_iteratively
from .._methods.options import BY_NAME, Auto, Method, Newton, Sequential, Shooting
from .._methods.scan import tree_scan
from .._methods.spans import Span
from .._methods.status import loop_status
from .._plan.plan import Plan, plan_trace
from .._plan.program import SMALL_SLOTS, Program
from .semantics import Semantics
from .sweep import map_arrays, sweep_arrays

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. Dispatch, the conformance suite and the docs' support table all read this."""

    library: str | None = None  # Whose arrays it takes. None stands for any library that follows the standard.
    dtypes: tuple[str, ...] = ("float32", "float64")
    methods: tuple[str, ...] = tuple(name for name in BY_NAME if name != "auto")
    kernels: bool = False  # Whether it generates kernels.
    gradients: bool = False
    transforms: tuple[str, ...] = ()


class Job(NamedTuple):
    """A program to solve. It is hashable, so that a backend can cache what it works out for one."""

    program: Program
    method: Method
    batch: Shape
    steps: int


class Backend:
    """Runs programs with the Array API standard alone. A plugin overrides whatever it can do better.

    From the top down: `execute`, `run`, the primitives `sweep`, `map` and `scan`, and control flow.
    """

    capabilities: ClassVar[Capabilities] = Capabilities(dtypes=("float16", "float32", "float64"))
    semantics: ClassVar[type[Semantics]] = Semantics
    eager: ClassVar[bool] = True  # Whether Python can branch on the value of an array.

    wide = 256  # How many elements an array call handles in about the time that it takes for one.

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp, self.device = xp, device

    # ---- The library

    @classmethod
    def devices(cls) -> list[str]:
        """Describes the devices. Raises, with the reason, if the backend cannot run here."""
        return ["any"]

    @classmethod
    def adopt(cls, array: Array, source: type["Backend"], device: Any = None) -> Array:
        """An array of the backend `source` as one of this backend's, without a copy where possible."""
        return source.to_numpy(array)

    @classmethod
    def is_on_gpu(cls, array: Array) -> bool:
        """Whether another backend can take the array through DLPack as CUDA memory."""
        return False

    @classmethod
    def same_device(cls, first: Array, second: Array) -> bool:
        return first.device == second.device

    @classmethod
    def needs_gradient(cls, array: Array) -> bool:
        """Whether converting one of this backend's arrays would cut it off from a transform."""
        return False

    @classmethod
    def to_numpy(cls, array: Array) -> np.ndarray:
        return np.from_dlpack(array)

    @classmethod
    def as_pairs(cls, xp: Any, array: Array) -> Array:
        """Complex numbers as real ones, on a new last axis of two. A view is best."""
        return xp.stack([xp.real(array), xp.imag(array)], axis=-1)

    @classmethod
    def as_complex(cls, xp: Any, pairs: Array) -> Array:
        """The inverse of `as_pairs`."""
        dtype = xp.complex128 if pairs.dtype == xp.float64 else xp.complex64
        return xp.astype(pairs[..., 0], dtype) + xp.astype(pairs[..., 1], dtype) * 1j

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self.xp.zeros(shape, dtype=dtype_named(self.xp, dtype), device=self.device)

    def same(self, first: Array, second: Array) -> bool:
        """Whether two arrays that a step made in two traces are equal, as a pure step's are."""
        return bool(self.xp.all((first == second) | ((first != first) & (second != second))))

    @staticmethod
    def project(inputs: Array, weights: Array) -> Array:
        """A hoisted product, at the library's set precision. Masked inputs may be NaN, which no gradient should see."""
        return inputs @ weights

    @staticmethod
    def product(left: Array, right: Array) -> Array:
        """A product in a program. The acceptance rules need full precision, whatever the library is set to."""
        return left @ right

    def can_merge_batch(self, array: Array) -> bool:
        """Whether a product may sum over the array's batch along with its time."""
        return True

    def sampler(self, seed: int) -> Callable[[Shape, str], Array]:
        """A function `(shape, dtype)` that draws uniform numbers in [0, 1) on the device, new ones each time."""
        generator = np.random.default_rng(seed)
        return lambda shape, dtype: self.xp.asarray(generator.random(shape, np.dtype(dtype)), device=self.device)

    def constants(self) -> AbstractContextManager[Any]:
        """A context in which the arrays that a step makes can be kept for later calls."""
        return nullcontext()

    def compiling(self) -> bool:
        """Whether a compiler is reading the caller's Python, so that nothing may be cached or planned yet."""
        return False

    def uncompiled(self, function: Function) -> Function:
        """The function, out of that compiler's sight."""
        return function

    def on_host(self, array: Array) -> bool:
        """Whether reading the array's values costs no wait for a device."""
        return True

    def vectorized(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """A step that could not be traced, over a new first axis of all its arguments."""
        return function

    def pull_back(self, function: Callable[[Array], Array], state: Array, seeds: Array) -> Array:
        """The cotangents of such a step's `state`, for each of `seeds` (the first axis)."""
        raise BackendError("This backend cannot differentiate a step that it cannot trace.")

    # ---- Solving

    def execute(
        self, trace: Any, method: Method, batch: Shape, steps: int, leaves: Sequence[Any], guess: Sequence[Array]
    ) -> list[Array]:
        """Solves a traced step: the final state's parts, the states, and the status."""
        plan = trace if isinstance(trace, Plan) else plan_trace(*trace)
        return self.run(Job(plan.program, method, batch, steps), plan.operands(self, leaves), guess)

    def run(
        self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        """The program's results, and then its status: iterations, residual, converged and fell back."""
        with np.errstate(all="ignore"):  # Branches that `where` drops, and iterates, overflow harmlessly.
            job = self.resolve(job)
            if not job.program.state:
                results = self.map(job.program, job.batch, job.steps, operands, outputs)
            elif isinstance(job.method, Sequential):
                results = self.sweep(job.program, Span.whole(job.batch, job.steps), operands, outputs)
            else:
                return solve_iteratively(self, job, operands, guess, outputs)
            return [*results, loop_status(self.xp, self.device)]

    def resolve(self, job: Job) -> Job:
        """The job with a definite method and chunk. Raises if the method cannot solve it."""
        method = job.method
        if isinstance(method, Sequential):
            return job
        obstacle = self.obstacle(job)
        if obstacle and not isinstance(method, Auto):
            raise obstacle
        if obstacle or not job.steps * prod(job.batch):
            return job._replace(method=Sequential())
        if isinstance(method, Auto):
            method = self.choose(job)
        if isinstance(method, Shooting) and method.chunk is None:
            method = replace(method, chunk=self.chunk(job))
        job = job._replace(method=method)
        check_memory(job)
        return job

    def obstacle(self, job: Job) -> Exception | None:
        """Why only the loop can solve this job, if so."""
        dtypes, name = {port.dtype for port in job.program.state}, job.method.name
        if name != "auto" and name not in self.capabilities.methods:
            return BackendError(f"This backend has no method {name!r}. It has {', '.join(self.capabilities.methods)}.")
        if len(dtypes) > 1 or not dtypes <= set(ROUNDING):
            return InputError(f"{name} needs a state of one real floating type, not {' and '.join(sorted(dtypes))}.")
        return None

    def choose(self, job: Job) -> Method:
        """What `auto` means. Each step's array calls take a fixed time, until the arrays grow `wide`."""
        program = job.program
        size = prod(job.batch) * program.channels * program.slots ** (3 if program.slots <= SMALL_SLOTS else 1)
        if job.steps >= 1024 and size <= self.wide and not program.graph.opaque:
            return Shooting(patience=2)
        return Sequential()

    @classmethod
    def scan_method(cls) -> Method:
        """How `parallel_scan` runs. On a linear cell Newton's first update is the scan, and the next its check."""
        return Auto() if cls.capabilities.kernels else Newton(patience=2)

    def chunk(self, job: Job) -> int:
        """The steps in a chunk, where `Shooting` leaves it open."""
        return max(1, job.steps // max(2, isqrt(job.steps) // 2))

    def jacobian_pays(self, job: Job) -> bool:
        """Whether a few passes with a dense Jacobian would beat the loop, where shooting without one has stalled."""
        assert isinstance(job.method, Shooting) and job.method.chunk
        chunks = job.steps // job.method.chunk
        return self.eager and chunks >= 16 and chunks * prod(job.batch) * job.program.slots**3 <= 4096 * self.wide

    def runner(self, job: Job) -> "Backend":
        """For `explain`: the backend that this one hands the job to."""
        return self

    def describe(self, job: Job) -> tuple[str | None, str]:
        """For `explain`: the kernel that runs a resolved job, if any, and why."""
        return None, "there is no kernel for this cell on this device, so the core's Array API solvers run it"

    # ---- Primitives

    def sweep(
        self, program: Program, span: Span, operands: Sequence[Array], outputs: Sequence[Array] | None = None
    ) -> list[Array]:
        """Runs the span's steps in order. Returns the results, with the span's part of `outputs` replaced."""
        return sweep_arrays(self, program, span, operands, outputs)

    def map(
        self,
        program: Program,
        batch: Shape,
        length: int,
        operands: Sequence[Array],
        outputs: Sequence[Array] | None = None,
    ) -> list[Array]:
        """Runs a program that has no state at every time at once. It may fill the first `outputs` in place."""
        return map_arrays(self, program, batch, length, operands)

    def scan(self, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
        """What `sweep` gives, for a program whose update is associative."""
        return tree_scan(self, program, batch, length, operands)

    # ---- Control flow

    def loop(
        self,
        body: Callable[[Any, Any], tuple[Any, Any]],
        carry: Any,
        inputs: Sequence[Array],
        steps: int,
        reverse: bool,
    ) -> tuple[Any, list[Array]]:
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
