"""Whether a cell will run well in parallel over time, and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, isnan, log, prod
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, dtype_named, is_number
from .._errors import InputError, LimitError
from .._runtime.backend import Backend
from .._runtime.policy import Policy
from .._runtime.registry import kernels_for
from .._solvers.dispatch import solve_task
from .._solvers.driver import Task
from .._solvers.job import Job
from .._solvers.options import BY_NAME, Auto, Method, Sequential, as_method
from .._solvers.quasi_elk import CHECKS
from .problem import Problem
from .stability import FORGOTTEN, Growth, with_growth

CURVE_POINTS = 48
SHORT_MEMORY = 1 / 8  # Of the length. A longer memory leaves too few stretches that are independent.


class Convergence(NamedTuple):
    """How one method fared. `iterations` and `fell_back` are as in a `Solution`."""

    method: Method
    iterations: int
    fell_back: bool
    residuals: tuple[float, ...]
    """The largest mismatch of each iterate, from the first guess on."""
    refusal: str | None = None
    """Why the method could not run, if so."""

    def __str__(self) -> str:
        count = f"{self.iterations} iteration{'s' * (self.iterations != 1)}"
        return self.refusal or (f"stalls after {count}, and the loop finishes" if self.fell_back else count)


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. Printing it gives a short report."""

    steps: int
    lyapunov: float
    """The largest Lyapunov exponent of any sequence and channel: the mean logarithm of a change's growth in a step."""
    memory: float
    """The steps after which a change in the state stays under a thousandth of its size, at worst; or infinity."""
    methods: dict[str, Convergence]
    auto: Method
    """What `method="auto"` runs for these arguments."""
    forgetting: np.ndarray = field(repr=False)
    """Rows of a number of steps, and the logarithm of the most that is left of a change after them."""

    @property
    def verdict(self) -> str:
        if isnan(self.lyapunov):
            return "No step has a finite state and derivative, so there is nothing to judge."
        if self.memory <= SHORT_MEMORY * self.steps:
            text = "The cell forgets quickly, which suits the parallel methods."
        elif self.lyapunov * self.steps > -log(FORGOTTEN):
            text = "The cell amplifies small changes, so expect the loop's speed at best."
        else:
            text = "The cell remembers much of the sequence, so it runs well in parallel only where it is near linear."
        stalled = [name for name, each in self.methods.items() if each.fell_back]
        if stalled and len(stalled) == len(self.methods):
            return f"{text} No method that was tried converges."
        return f"{text} Avoid {' and '.join(stalled)} here." if stalled else text

    def __str__(self) -> str:
        memory = "longer than the sequence" if self.memory == inf else f"{self.memory:,.0f} of {self.steps:,} steps"
        rows = {"memory": memory, "lyapunov": f"{self.lyapunov:+.3g} a step", **self.methods, "auto": self.auto.name}
        return "\n".join([*(f"{name:10}{value}" for name, value in rows.items()), self.verdict])

    def plot(self) -> Any:
        """A matplotlib figure of the forgetting and of each method's residuals. It needs the extra `plot`."""
        from .plot import plot_diagnosis

        return plot_diagnosis(self)


def _convergence(runner: Policy, backend: Backend, job: Job, operands: Sequence[Array], guess: Any) -> Convergence:
    """`runner` would run the job, and `backend` stands in for it."""
    try:
        if obstacle := runner.obstacle(job):
            return Convergence(job.method, 0, False, (), str(obstacle))
        job = runner.resolve(job)
    except LimitError as error:
        return Convergence(job.method, 0, False, (), str(error))
    room = min(getattr(job.method, "max_iters", 0), 2**16) * 2 + CHECKS  # One solver may hand over to another.
    task = Task(backend, job, operands, guess, history=backend.zeros((room,), "float32") - 1)
    iterations, _, _, fell_back, *history = backend.to_numpy(solve_task(task)[-1]).tolist()
    return Convergence(job.method, int(iterations), bool(fell_back), tuple(each for each in history if each >= 0))


def _growth(
    backend: Backend, job: Job, operands: Sequence[Array], valid: np.ndarray | bool, restart: np.ndarray | bool
) -> Growth:
    program, xp = job.program, backend.xp
    directions = np.random.default_rng(0).normal(size=program.slots * program.channels).tolist()
    fresh = xp.asarray(directions, dtype=dtype_named(xp, program.state[0].dtype), device=backend.device)
    with np.errstate(all="ignore"):
        results = backend.sweep(with_growth(program), job.span, [fresh, *operands, fresh])
    growth = np.where(valid, backend.to_numpy(results[-1]), np.nan)
    lanes = (np.moveaxis(each, -2, -1).reshape(-1, job.steps) for each in np.broadcast_arrays(growth, restart))
    return Growth(*(each[:, ::-1] if program.reverse else each for each in lanes))


def diagnose(
    step: Callable[..., Any],
    h0: Any,
    xs: Any,
    params: Any = None,
    *,
    method: str | Method = "auto",
    backend: str | None = None,
    reverse: bool = False,
    lengths: Array | None = None,
    resets: Array | None = None,
    guess: Any = None,
    steps: int | None = None,
) -> Diagnosis:
    """How long the cell remembers, its largest Lyapunov exponent, and how the methods converge on these inputs.

    The arguments are `solve`'s. "auto" tries every parallel method, "sequential" none, and any other only itself.
    """
    asked = as_method(method)
    problem = Problem(step, (h0, xs, params, lengths, resets, guess), backend, reverse, steps)
    with problem.working():
        return _diagnosis(problem, asked)


def _diagnosis(problem: Problem, asked: Method) -> Diagnosis:
    plan = problem.plan("diagnose")
    own, job = problem.backend, Job(plan.program, Auto(), problem.batch, problem.steps)
    if not job.steps * prod(job.batch):
        raise InputError(f"diagnose needs a step to look at, but there are {job.steps} in a batch of {job.batch}.")
    if obstacle := own.obstacle(job):
        raise type(obstacle)(str(obstacle).replace("auto needs", "diagnose needs", 1))

    solver, operands, guessed = own, own.operands(plan, problem.leaves), problem.trajectory()
    if own.capabilities.gradients and not job.program.graph.opaque:  # A framework's kernels show no iterates.
        solver = (kernels_for("cpu") or Backend)(np, "cpu")
        operands, guessed = ([x if is_number(x) else own.to_numpy(x) for x in each] for each in (operands, guessed))

    tried = BY_NAME.values() if isinstance(asked, Auto) else [asked]
    jobs = [job._replace(method=each) for each in tried if not isinstance(each, (Auto, Sequential))]
    methods = {each.method.name: _convergence(own.runner(job), solver, each, operands, guessed) for each in jobs}

    valid, restart = (x if x is None else own.to_numpy(x) for x in problem.call.masks)
    growth = _growth(solver, job, operands, valid is None or valid, restart is not None and restart)
    spans = np.unique(np.geomspace(1, max(growth.longest, 1), CURVE_POINTS).round().astype(int))
    forgetting = np.array([(span, growth.left_after(span)) for span in spans])
    auto = own.runner(job).resolve(job).method
    return Diagnosis(growth.longest, growth.exponent(), growth.memory(), methods, auto, forgetting)
