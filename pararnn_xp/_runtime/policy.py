"""How a backend decides: what it can do, what `auto` means, and how long a chunk is."""

from dataclasses import dataclass, replace
from math import isqrt, prod
from typing import ClassVar

from .._codegen.dense import has_kernel, why_no_kernel
from .._errors import BackendError, InputError
from .._graph.dtypes import ROUNDING
from .._solvers.job import Job
from .._solvers.options import BY_NAME, Auto, Elk, Method, Newton, Quasi, Sequential, Shooting


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do. Dispatch, the conformance suite and the docs' support table all read this."""

    library: str | None = None  # Whose arrays it takes. None stands for any library that follows the standard.
    dtypes: tuple[str, ...] = ("float32", "float64")
    methods: tuple[str, ...] = tuple(name for name in BY_NAME if name != "auto")
    kernels: bool = False  # Whether it generates kernels.
    gradients: bool = False
    transforms: tuple[str, ...] = ()


class Policy:
    capabilities: ClassVar[Capabilities] = Capabilities(dtypes=("float16", "float32", "float64"))
    call_width: int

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
        self.check_memory(job)
        return job

    def iterates(self, job: Job) -> bool:
        """Whether the job would be solved by another method than the loop."""
        return not isinstance(self.resolve(job).method, Sequential)

    def obstacle(self, job: Job) -> Exception | None:
        """Why only the loop can solve this job, if so."""
        dtypes, name = {port.dtype for port in job.program.state}, job.method.name
        if name != "auto" and name not in self.capabilities.methods:
            return BackendError(f"This backend has no method {name!r}. It has {', '.join(self.capabilities.methods)}.")
        if len(dtypes) > 1 or not dtypes <= set(ROUNDING):
            return InputError(f"{name} needs a state of one real floating type, not {' and '.join(sorted(dtypes))}.")
        return None

    def choose(self, job: Job) -> Method:
        """What `auto` means. Each step's array calls take a fixed time, until the arrays outgrow `call_width`."""
        program = job.program
        size = prod(job.batch) * program.channels * program.slots ** (1 if program.is_dense else 3)
        if job.steps >= 1024 and size <= self.call_width and not program.graph.opaque:
            return Shooting(patience=2)
        return Sequential()

    @classmethod
    def scan_method(cls) -> Method:
        """How `parallel_scan` runs. On a linear cell Newton's first update is the scan, and the next its check."""
        return Auto() if cls.capabilities.kernels else Newton(patience=2)

    def chunk(self, job: Job) -> int:
        """The steps in a chunk, where `Shooting` leaves it open."""
        return max(1, job.steps // max(2, isqrt(job.steps) // 2))

    def check_memory(self, job: Job) -> None:
        """Refuses a resolved job of which not even one window fits."""
        if isinstance(job.method, (Newton, Quasi, Elk)):
            window = job.method.window or 1
            advice = "Use a shorter window" if window > 1 else "Use a smaller batch"
            job.check_jacobians(min(window, job.steps), job.method.name, f'{advice}, or method="auto".')

    def runner(self, job: Job) -> "Policy":
        """For `explain`: the backend that this one hands the job to."""
        return self

    def describe(self, job: Job) -> tuple[str | None, str]:
        """For `explain`: the kernel that runs a resolved job, if any, and why."""
        why = "this backend has no kernels for this method on this device"
        if self.capabilities.kernels and not (job.program.graph.opaque or has_kernel(job.program)):
            why = why_no_kernel(job.program)
        return None, f"the core's Array API solvers run it: {why}"
