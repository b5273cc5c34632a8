"""From a step and its arguments to what a backend executes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from math import inf, prod
from typing import Any

from .._arrays import Array, cast, dtype_name, is_array
from .._capture import trees
from .._capture.arguments import GUESS, LABELS, STATE, Arguments
from .._capture.calling import Call, Convention, Operands, Step, final_types, storage_types
from .._capture.capture import Capture, Untraced
from .._capture.compiled import capture_compiled
from .._capture.loop import Loop
from .._capture.number import values_of
from .._capture.trace import Traced, trace_step
from .._errors import InputError, LimitError, NeedsLoop
from .._graph.dtypes import ITEMSIZE
from .._program.plan import Plan
from .._solvers.job import Job
from .._solvers.options import Auto, Method, Sequential
from .cell import Cell


@cache
def host_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else inf


class CapturedCall(ABC):
    """What `solve` and `scan` share: checked arguments, and the step as a graph or as a plain loop."""

    def __init__(self, step: Step, arguments: Arguments, convention: Convention, reverse: bool, steps: Any) -> None:
        if not callable(step):
            raise InputError(f"step must be a function, not {type(step).__name__}.")
        self.arguments, self.backend, self.reverse = arguments, arguments.backend, bool(reverse)
        batch, self.steps = arguments.measure(steps)
        with self.working():
            masks, function = arguments.masks(self.steps, self.reverse), step.step if isinstance(step, Cell) else step
            self.call = Call(function, arguments, batch, self.steps, masks, self.reverse, convention)
            self.captured = captured = self._captured(step)
            self.form = captured.form
            self.leaves = self.operands(masks).flat()
            if isinstance(captured, Traced) and captured.gradient_control and self._needs_gradient():
                if self.backend.compiling():
                    arguments.home.semantics.leave_compiler(f"The step gets no kernel: {captured.gradient_control}.")
                self.captured = Capture(self.call).untraced(NeedsLoop(captured.gradient_control))

    @abstractmethod
    def operands(self, masks: Sequence[Array | None]) -> Operands:
        """The values of the graph's inputs."""

    @abstractmethod
    def runs_as_loop(self, method: Method) -> str | None:
        """Why the step is called in a plain loop, if it is."""

    @abstractmethod
    def main_job(self, method: Method) -> tuple[Plan, Job] | None:
        """The recurrence that the method applies to, unless the step is called in a loop or has no carry."""

    def parameters(self) -> list[Any]:
        """The arrays in params, and what the trace captured."""
        params, captured = self.arguments.params, self.captured.captured if isinstance(self.captured, Traced) else []
        return [*[leaf for leaf in params if is_array(leaf)], *values_of(captured, params)]

    def check_fits(self, size: int, what: str, advice: str) -> None:
        """Refuses results that are larger than the machine's memory. A GPU's allocator refuses them itself."""
        arrays = [leaf for leaf in self.leaves if is_array(leaf)]
        if size > 2**28 and size > host_memory() and all(map(self.backend.on_host, arrays)):
            sizes = f"{size / 2**30:,.1f} GiB, but this machine has {host_memory() / 2**30:,.1f} GiB"
            raise LimitError(f"{what} would take {sizes}. {advice}")

    def working(self) -> AbstractContextManager[Any]:
        """The context for computing on the call's arrays."""
        owner = self.arguments.kind if self.arguments.converts else self.arguments.home
        return owner.semantics.working_on(self.backend.device)

    def _captured(self, step: Step) -> Traced | Untraced:
        if self.backend.compiling():
            return capture_compiled(self.call)
        return step.captured(self.call) if isinstance(step, Cell) else Capture(self.call).result(self.arguments.params)

    def _needs_gradient(self) -> bool:
        return any(is_array(leaf) and self.backend.needs_gradient(leaf) for leaf in self.leaves)


class Problem(CapturedCall):
    """A call in `solve`'s convention."""

    def __init__(
        self, step: Step, nested: Any, backend: str | None, reverse: bool, steps: Any, labels: Any = LABELS
    ) -> None:
        """`nested` holds h0, xs, params, lengths, resets and a trajectory, which messages call by the `labels`."""
        arguments = Arguments(nested, backend, labels, isinstance(step, Cell))
        super().__init__(step, arguments, Convention(trace_step, Loop), reverse, steps)
        self.batch = self.form.batch

    def operands(self, masks: Sequence[Array | None]) -> Operands:
        arguments, xp, state = self.arguments, self.backend.xp, []
        for part, width, dtype in zip(arguments.state, self.form.widths, self.form.types, strict=True):
            part = cast(xp, part, dtype)
            state.append(part if part.shape[-1] == width else xp.broadcast_to(part, (*part.shape[:-1], width)))
        parameters = [*(state if masks[1] is not None else []), *self.parameters()]
        return Operands(state, [*arguments.inputs, *[mask for mask in masks if mask is not None]], parameters)

    def main_job(self, method: Method) -> tuple[Plan, Job] | None:
        if self.runs_as_loop(method):
            return None
        plan = self.plan(method.name)
        return plan, Job(plan.program, method, self.batch, self.steps)

    def plan(self, user: str) -> Plan:
        """`user` names what needs it, for the message where a step that has no graph cannot have one."""
        return self.captured.trace if isinstance(self.captured, Traced) else self.captured.plan(user)

    def runs_as_loop(self, method: Method) -> str | None:
        if isinstance(self.captured, Traced):
            return None
        asked = isinstance(method, (Auto, Sequential)) or not self.steps
        return self.captured.reason if asked else self.captured.needs_loop()

    def execute(self, method: Method) -> tuple[Any, Any, Array]:
        """The states, the final state and the status, as the caller's kind of array."""
        with self.working():
            captured, guess = self.captured, self.trajectory()
            if not self.backend.compiling() and self.steps * prod(self.batch) > 1024:
                sizes = zip(self.form.widths, storage_types(self.arguments, self.form), strict=True)
                size = prod(self.batch) * self.steps * sum(width * ITEMSIZE.get(dtype, 8) for width, dtype in sizes)
                self.check_fits(size, "The states", "`px.scan` stores only what the step gives out.")
            if isinstance(captured, Untraced) and self.runs_as_loop(method):
                fell_back = bool(self.steps) and not isinstance(method, (Auto, Sequential))
                loop = captured.loop
                return self.restored(loop.finish().flat(), loop.backend.loop_status(fell_back), loop.arguments)
            results = self.backend.execute(self.plan(method.name), method, self.batch, self.steps, self.leaves, guess)
            return self.restored(results[:-1], results[-1], self.arguments)

    def trajectory(self) -> list[Array]:
        """The argument `guess`, or `states`, in the order and type of the state's parts."""
        arguments, xp, name = self.arguments, self.backend.xp, self.arguments.labels[GUESS]
        if not arguments.guess:
            return []
        parts = trees.match(arguments.structures[STATE], trees.unflatten(arguments.structures[GUESS], arguments.guess))
        if parts is None:
            raise InputError(
                f"{name} must be nested as h0 is: {', '.join(trees.paths(arguments.structures[STATE], 'h0'))}."
            )
        for at, (part, width) in enumerate(zip(parts, self.form.widths, strict=True)):
            if part.shape[-1] != width:
                raise InputError(
                    f"{name} has width {part.shape[-1]}, but {arguments.name(STATE, at)} has width {width}."
                )
        return [cast(xp, part, dtype_name(own.dtype)) for part, own in zip(parts, self.leaves, strict=False)]

    def restored(self, results: Sequence[Array], status: Array, arguments: Arguments) -> tuple[Any, Any, Array]:
        """The step's flat results, which are arrays of the backend of `arguments`, as `execute` returns them."""
        final, states = results[: len(arguments.state)], results[len(arguments.state) :]
        if "float64" in self.form.types:  # It may have been carried in a wider type than that of h0.
            types = final_types(arguments, self.form)
            final = [cast(arguments.backend.xp, part, dtype) for part, dtype in zip(final, types, strict=True)]
        if arguments.converts:
            final, states = ([arguments.restore(array) for array in group] for group in (final, states))
        structure = arguments.structures[STATE]
        return trees.unflatten(structure, states), trees.unflatten(structure, final), arguments.restore(status)
