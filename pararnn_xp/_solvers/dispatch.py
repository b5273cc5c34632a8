"""From a job's method to the solver that runs it."""

import numpy as np

from .._arrays import Array
from .._program.jacobian_assembly import next_state
from .._program.program import Program
from .driver import Task
from .jacobian_free_shooting import JacobianFreeSolver, with_twin
from .link_programs import LinkKind, acceptance_scan, blank_link, merge_test, step_link, step_outputs, with_link
from .newton import NewtonSolver
from .options import Elk, Method, Newton, Quasi, Sequential
from .quasi_elk import ApproximateSolver
from .quasi_elk_updates import update_of
from .shooting import ShootingSolver


def solve_task(task: Task) -> list[Array]:
    """The program's results, and then its status."""
    executor, (program, method, batch, steps) = task.executor, task.job
    with np.errstate(all="ignore"):  # Branches that `where` drops, and iterates, overflow harmlessly.
        if not program.state:
            return [*executor.map(program, batch, steps, task.operands, task.outputs), executor.loop_status()]
        if isinstance(method, Sequential):
            return [*task.loop(), executor.loop_status()]
        if isinstance(method, Newton):
            return NewtonSolver(task).solve()
        if isinstance(method, (Quasi, Elk)):
            return ApproximateSolver(task).solve()
        shooting = ShootingSolver(task)
        if shooting.has_trial and executor.eager and not shooting.forgets():
            return shooting.fall_back(shooting.start())
        return JacobianFreeSolver(shooting).solve() if program.is_dense else shooting.solve()


def solver_programs(program: Program, method: Method) -> list[Program]:
    """The programs that an iterative method needs kernels for. The first holds the cell."""
    kind = LinkKind.of(program)
    if isinstance(method, Newton):
        own = [step_link(program), step_outputs(program, not method.finish)]
        return [*own, blank_link(kind), acceptance_scan(kind, False)]
    if isinstance(method, (Quasi, Elk)):
        return [*solver_programs(program, Newton()), next_state(program), *update_of(program, method)]
    if program.is_dense:
        return [with_twin(program)]
    return [with_link(program), blank_link(kind), merge_test(kind), acceptance_scan(kind, True)]
