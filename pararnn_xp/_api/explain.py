"""`explain`: how a call would run, and why."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._arrays import Array
from .._capture.capture import Untraced
from .._program.channels import MAX_CHANNEL_SLOTS
from .._runtime.registry import backend_info
from .._solvers.job import Job
from .._solvers.options import Auto, Method, Sequential, as_method
from .problem import Problem


class Explanation(NamedTuple):
    """How `solve` would run a call. Printing it gives a short report."""

    structure: str
    """Of the Jacobian: "diagonal", "block-diagonal" or "dense"."""
    channels: int
    slots: int
    """How many numbers of the state are in each channel."""
    backend: str
    method: Method
    kernel: str | None
    """The generated kernel, or None where the core's Array API solvers run."""
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"structure  {self.structure}: {self.channels} × {self.slots}",
            f"backend    {self.backend}",
            f"method     {self.method}",
            f"kernel     {self.kernel or 'none'}",
        ]
        return "\n".join(lines + [f"- {reason}" for reason in self.reasons])


def explain(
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
) -> Explanation:
    """The structure, backend, method and kernel that `solve` would use for these arguments, and why."""
    problem = Problem(step, (h0, xs, params, lengths, resets, guess), backend, reverse, steps)
    arguments, captured, options = problem.arguments, problem.captured, as_method(method)
    if reason := problem.runs_as_loop(options):
        why = f"the step cannot be traced, so it is called in a plain loop: {reason}"
        return Explanation("dense", 1, sum(captured.form.widths), arguments.backend_name, Sequential(), None, (why,))
    plan = problem.plan(options.name)
    program = plan.program
    asked = Job(program, options, problem.batch, problem.steps)
    runner = problem.backend.runner(asked)
    job = runner.resolve(asked)

    reasons = []
    if isinstance(captured, Untraced):
        reasons.append(f"the step cannot be traced, so it is called as a dense cell: {captured.reason}")
    elif program.channels == 1 and program.slots > 1:
        size = "a small system" if program.slots <= MAX_CHANNEL_SLOTS else "a dense cell"
        reasons.append(f"the state does not split into independent channels, so it is {size}")
    if products := sum(node.op == "matmul" for node in plan.hoisted.nodes):
        reasons.append(f"matrix products done for all of time at once, before the loop: {products}")
    own = backend_info(arguments.library)
    if arguments.backend_name == "reference" and not own.available:
        reasons.append(f"the backend {own.name!r} is not available: {own.reason}")
    if isinstance(asked.method, Auto):
        if obstacle := problem.backend.obstacle(asked):
            reasons.append(str(obstacle).replace("auto needs", "iterating needs", 1))
        elif isinstance(job.method, Sequential):
            reasons.append(
                "the sequences are too short, or the channels too many or too wide, for chunks of time to pay"
            )
        else:
            reasons.append("the channels are too few to fill the device, so chunks of time run at once")
    kernel, why = runner.describe(job)
    structure = "diagonal" if program.slots == 1 else "dense" if program.channels == 1 else "block-diagonal"
    sizes = program.channels, program.slots
    return Explanation(structure, *sizes, arguments.backend_name, job.method, kernel, (*reasons, why))
