"""The core's solvers on a framework's own arrays, with another backend's kernels for their sweeps."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from .._arrays import Array
from .._codegen.dense import has_kernel
from .._program.program import Program
from .._program.spans import Span
from .._solvers.executor import Outputs
from .._solvers.job import Job
from .chunking import Chunking
from .kernels import KernelBackend, sweep_results


class Borrower(Chunking):
    """All memory comes from the framework. With no `kernels`, the framework's own operations do the sweeps too."""

    kernels: KernelBackend | None

    @abstractmethod
    def launch(self, program: Program, span: Span, operands: Sequence[Array], results: Sequence[Any]) -> list[Array]:
        """`kernels.launch` on the framework's arrays. Each result is an array to update, or a shape and a type."""

    def lanes_wanted(self) -> int:
        return self.kernels.lanes_wanted() if self.kernels else 1

    def unrolls(self, program: Program) -> bool:
        return self.kernels is not None and super().unrolls(program)

    def jacobian_pays(self, job: Job) -> bool:
        return self.kernels.jacobian_pays(job) if self.kernels else super().jacobian_pays(job)

    def sweep(self, program: Program, span: Span, operands: Sequence[Array], outputs: Outputs = None) -> list[Array]:
        if not (self.kernels and has_kernel(program)):
            return super().sweep(program, span, operands, outputs)
        results = sweep_results(program, span, outputs, lambda shape, dtype: (shape, dtype))
        return self.launch(program, span, operands, results)
