"""Whether a cell will run well in parallel over time, and why."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import inf, isnan, log, prod
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, dtype_named, is_number
from ._backend.base import Backend, Job
from ._backend.registry import kernels_for
from ._errors import InputError, LimitError
from ._methods.approximate import CHECKS, Approximation
from ._methods.iterate import lagged
from ._methods.links import difference
from ._methods.options import BY_NAME, Auto, Method, Sequential, as_method
from ._methods.relaxation import Pass
from ._methods.spans import Span
from ._methods.stability import FORGOTTEN, Growth, stretching
from ._problem import Problem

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
        from ._plot import plot_diagnosis

        return plot_diagnosis(self)


def _residual(xp: Any, iterate: Any, reverse: bool) -> Array:
    """Only the exact iterations keep it. A pass without a Jacobian keeps that of the chunks that have merged."""
    if isinstance(iterate, Pass):
        ends = lagged(xp, iterate.marks[-1], iterate.starts[..., -1 if reverse else 0, :], -1 if reverse else 1)
        gaps = abs(difference(xp, ends, iterate.starts))
    elif isinstance(iterate, Approximation):
        gaps = abs(difference(xp, iterate.ends, iterate.following))
    else:
        return iterate.residual
    return xp.astype(xp.max(xp.where(xp.isnan(gaps), inf, gaps)), xp.float32)


def _recording(backend: Backend, job: Job, residuals: list[float]) -> Backend:
    """A copy of the backend whose loops note the residual of each iterate."""
    xp, recorder = backend.xp, copy(backend)
    most = min(getattr(job.method, "max_iters", 0), 2**16) + 1 + CHECKS
    places = xp.arange(most, dtype=xp.float32, device=backend.device)

    def while_loop(condition: Callable[[Any], Array], body: Callable[[Any], Any], first: Any) -> Any:
        def advance(last: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            following = body(last[0])
            return (
                following,
                xp.where(places == last[2], _residual(xp, following, job.program.reverse), last[1]),
                last[2] + 1,
            )

        start = (first, xp.where(places == 0, _residual(xp, first, job.program.reverse), places), places[0] + 1)
        last, noted, count = backend.while_loop(lambda at: condition(at[0]), advance, start)
        # A second loop starts from the first one's last iterate.
        residuals[-1:] = backend.to_numpy(noted)[: int(count)].tolist()
        return last

    vars(recorder).update(while_loop=while_loop, cond=lambda *args: Backend.cond(backend, *args))
    return recorder


def _convergence(
    runner: Backend, backend: Backend, job: Job, operands: Sequence[Array], guess: Sequence[Array]
) -> Convergence:
    """`runner` would run the job, and `backend` stands in for it."""
    try:
        if obstacle := runner.obstacle(job):
            return Convergence(job.method, 0, False, (), str(obstacle))
        job = runner.resolve(job)
    except LimitError as error:
        return Convergence(job.method, 0, False, (), str(error))
    residuals: list[float] = []
    recorder = _recording(backend, job, residuals)
    iterations, _, _, fell_back = backend.to_numpy(Backend.run(recorder, job, operands, guess)[-1])
    return Convergence(job.method, int(iterations), bool(fell_back), tuple(residuals))


def _growth(
    backend: Backend, job: Job, operands: Sequence[Array], valid: np.ndarray | bool, restart: np.ndarray | bool
) -> Growth:
    program, xp = job.program, backend.xp
    directions = np.random.default_rng(0).normal(size=program.slots * program.channels).tolist()
    fresh = xp.asarray(directions, dtype=dtype_named(xp, program.state[0].dtype), device=backend.device)
    with np.errstate(all="ignore"):
        results = backend.sweep(stretching(program), Span.whole(job.batch, job.steps), [fresh, *operands, fresh])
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
    if obstacle := Backend.obstacle(own, job):
        raise type(obstacle)(str(obstacle).replace("auto needs", "diagnose needs", 1))

    solver, operands, guessed = own, plan.operands(own, problem.leaves), problem.trajectory()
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
