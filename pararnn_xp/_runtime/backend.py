"""The reference backend, which every other backend inherits."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from typing import Any

from .._arrays import Array, Shape
from .._program.plan import Plan
from .._program.program import Program
from .._program.scan_plan import ScanPlan, plan_trace
from .._program.spans import Chunks, Span
from .._solvers.dispatch import solve_task
from .._solvers.driver import Task
from .._solvers.executor import Executor, Outputs
from .._solvers.forward_substitution import map_arrays, sweep_arrays
from .._solvers.job import Job
from .._solvers.options import Method
from .._solvers.parallel_scan import chunked_scan, tree_scan
from .library import ArrayLibrary
from .policy import Policy
from .scanning import Scanning


class Backend(ArrayLibrary, Policy, Executor):
    """Runs programs with the Array API standard alone. A plugin overrides whatever it can do better.

    It is an array library, a policy that chooses methods, and an executor that the solvers run on.
    """

    def plan(self, trace: Any, leaves: Sequence[Any]) -> Any:
        """For a step that was traced under a compiler, which left only plain values."""
        return plan_trace(*trace)

    def operands(self, plan: Plan, leaves: Sequence[Any]) -> list[Array]:
        return plan.operands(self.xp, self.device, self.project, leaves)

    def execute(self, trace: Any, method: Method, batch: Shape, steps: int, leaves: Any, guess: Any) -> list[Array]:
        """Solves a traced step, given the values of its graph's inputs. Gives the carry, outputs and any status."""
        plan = self.plan(trace, leaves) if isinstance(trace, tuple) else trace
        if isinstance(plan, ScanPlan):
            values = dict(zip(plan.graph.inputs, leaves, strict=True))
            carry, ys = Scanning.of(self, plan, method, steps).run(values, steps)
            return [*carry, *ys]
        return self.run(Job(plan.program, method, batch, steps), self.operands(plan, leaves), guess)

    def run(self, job: Job, operands: Sequence[Array], guess: Sequence[Array] = (), outputs: Any = None) -> list[Array]:
        """The program's results, and then its status: iterations, residual, converged and fell back."""
        return self.run_solvers(self.resolve(job), operands, guess, outputs)

    def run_solvers(self, job: Job, operands: Sequence[Array], guess: Any = (), outputs: Any = None) -> list[Array]:
        """A resolved job by the core's solvers, on this backend's primitives, whatever `run` does."""
        return solve_task(Task(self, job, operands, guess, outputs))

    def executable(self, job: Job, operands: Sequence[Array]) -> Callable[[Sequence[Array]], list[Array]]:
        """`run`, worked out for operands that have the `signature` of these."""
        return partial(self.run, job)

    def sweep(self, program: Program, span: Span, operands: Sequence[Array], outputs: Outputs = None) -> list[Array]:
        return sweep_arrays(self, program, span, operands, outputs)

    def map(self, program: Program, batch: Shape, length: int, operands: Sequence[Array], outputs: Any = None) -> Any:
        return map_arrays(self, program, batch, length, operands)

    def scan(self, program: Program, batch: Shape, length: int, operands: Sequence[Array]) -> list[Array]:
        if self.eager:
            return tree_scan(self, program, batch, length, operands)
        # A compiler would get a larger tree for a longer sequence, but gets the same three loops.
        return chunked_scan(self, program, Chunks(batch, length, isqrt(length), program.reverse), operands)
