"""How a call runs, and why: `explain`, `explained` and the warning that a step has no kernel."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple

from .._arrays import Array
from .._capture.arguments import Arguments, ScanArguments
from .._capture.blame import CodePlace, caller, place_of_step
from .._capture.capture import Untraced
from .._capture.trace import Traced
from .._codegen.dense import has_kernel, why_no_kernel
from .._errors import NoKernelWarning
from .._program.channels import MAX_CHANNEL_SLOTS
from .._runtime.backend import Backend
from .._runtime.registry import backend_info
from .._solvers.options import Auto, Method, Sequential, as_method
from .problem import CapturedCall, Problem

MIN_WARNED_STEPS = 100  # A plain loop over fewer takes about a millisecond.


class Explanation(NamedTuple):
    """How a call of `solve` or `scan` runs. Printing it gives a short report."""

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
    return explanation(
        Problem(step, (h0, xs, params, lengths, resets, guess), backend, reverse, steps), as_method(method)
    )


_collections: ContextVar[tuple[list[Explanation], ...]] = ContextVar("explained", default=())
is_explaining = _collections.get


@contextmanager
def explained() -> Iterator[list[Explanation]]:
    """Collects an `Explanation` for each solve or scan in this thread or task. A compiled function makes none."""
    calls: list[Explanation] = []
    token = _collections.set((*_collections.get(), calls))
    try:
        yield calls
    finally:
        _collections.reset(token)


def explanation(problem: CapturedCall, method: Method) -> Explanation:
    arguments, captured, name = problem.arguments, problem.captured, problem.arguments.backend_name
    if (found := problem.main_job(method)) is None:
        why = "the step has no carry, so the library computes all steps at once"
        if isinstance(captured, Untraced):
            why = f"the step cannot be traced, so it is called in a plain loop: {problem.runs_as_loop(method)}"
            why += f" ({captured.place})"
        slots = sum(prod(getattr(leaf, "shape", ())[-1:]) for leaf in problem.leaves[: len(arguments.state)])
        return Explanation("dense", 1, slots, name, Sequential(), None, (why,))
    (plan, asked), reasons = found, []
    program, runner = plan.program, problem.backend.runner(asked)
    job = runner.resolve(asked)
    if isinstance(captured, Untraced):
        reasons.append(
            f"the step cannot be traced, so it is called as a dense cell: {captured.reason} ({captured.place})"
        )
    elif program.channels == 1 and program.slots > 1:
        size = "a small system" if program.slots <= MAX_CHANNEL_SLOTS else "a dense cell"
        reasons.append(f"the state does not split into independent channels, so it is {size}")
    if isinstance(arguments, ScanArguments) and job.batch:
        reasons.append(f"the step is independent along axes of the sizes {job.batch}")
    if products := sum(node.op == "matmul" for node in plan.hoisted.nodes):
        reasons.append(f"matrix products done for all of time at once, before the loop: {products}")
    if missing := _missing_backend(arguments):
        reasons.append(missing)
    if isinstance(method, Auto):
        if obstacle := problem.backend.obstacle(asked):
            reasons.append(str(obstacle).replace("auto needs", "iterating needs", 1))
        elif isinstance(job.method, Sequential):
            reasons.append(
                "the sequences are too short, or the channels too many or too wide, for chunks of time to pay"
            )
        else:
            reasons.append("the channels are too few to fill the device, so chunks of time run at once")
    kernel, why = runner.describe(job)
    if problem.backend.capabilities.kernels and isinstance(captured, Traced) and not has_kernel(program):
        why += f" ({place_of_step(problem.call.step)})"
    structure = "diagonal" if program.slots == 1 else "dense" if program.channels == 1 else "block-diagonal"
    return Explanation(structure, program.channels, program.slots, name, job.method, kernel, (*reasons, why))


def _missing_backend(arguments: Arguments) -> str | None:
    if arguments.backend_name != "reference" or (own := backend_info(arguments.library)).available:
        return None
    return f"the backend {own.name!r} is not available: {own.reason}"


def report(problem: CapturedCall, method: Method) -> None:
    """Explains a call to those who are collecting, and warns if it gets no kernel."""
    if problem.backend.compiling():
        return
    for calls in _collections.get():
        calls.append(explanation(problem, method))
    if problem.steps < MIN_WARNED_STEPS:
        return
    captured, arguments = problem.captured, problem.arguments
    if arguments.library == "numpy" and arguments.home is Backend:
        _warn(str(_missing_backend(arguments)), caller())
    elif problem.backend.capabilities.kernels and isinstance(captured, Untraced):
        _warn(problem.runs_as_loop(method) or captured.reason, captured.place)
    elif (
        problem.backend.capabilities.kernels
        and (found := problem.main_job(method))
        and not has_kernel(found[1].program)
    ):
        _warn(why_no_kernel(found[1].program), place_of_step(problem.call.step))


def _warn(reason: str, place: CodePlace) -> None:
    message = f"This step runs without a kernel, which can be far slower: {reason} ({place})."
    registry, module = place.scope.setdefault("__warningregistry__", {}), place.scope.get("__name__", "")
    warnings.warn_explicit(message, NoKernelWarning, place.file, place.line, module, registry)
