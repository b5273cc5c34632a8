"""From a step and its arguments to what a backend executes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

from . import _tree
from ._arguments import GUESS, STATE, Arguments
from ._arrays import Array, cast, dtype_name, is_array, is_number
from ._capture.calling import Call, Step, final_types
from ._capture.capture import Capture, Untraced, capture_compiled
from ._capture.number import Number
from ._capture.reach import Reach
from ._capture.trace import Traced
from ._errors import InputError, NeedsLoop, TraceError
from ._methods.options import Auto, Method, Sequential
from ._plan.plan import Plan

MAX_TRACES = 256  # For each cell.


class Cell:
    """A step that is traced once for each signature, as under `jax.jit`, which makes small calls cheaper.

    It is traced again if something that it closes over has changed. Python numbers in `params` are run-time
    values, which the step cannot branch on.
    """

    def __init__(self, step: Step) -> None:
        if not callable(step):
            raise InputError(f"step must be a function, not {type(step).__name__}.")
        self.step: Step = step.step if isinstance(step, Cell) else step
        self.__wrapped__ = self.step
        self._traces: dict[Any, tuple[Traced, Reach]] = {}

    def __call__(self, *args: Any) -> Any:
        return self.step(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (self.step,)

    def captured(self, call: Call) -> Traced | Untraced:
        arguments = call.arguments
        others = tuple([type(leaf) if is_number(leaf) else leaf for leaf in arguments.params if not is_array(leaf)])
        if not all(leaf is None or isinstance(leaf, (type, str)) for leaf in others):
            raise InputError(
                "A Cell's params may hold arrays, numbers, strings and None: any other object could change unseen."
            )
        key = (arguments.signature(), others, call.batch, call.reverse, arguments.home.semantics.mode())
        traced, reach = self._traces.get(key, (None, None))
        if traced is None or reach is None or reach.changed(waits=False):
            capture, params = Capture(call), arguments.params
            if capture.reach.tests_numbers:  # A stand-in for a number would fail the test.
                return capture.result(params)
            numbers = [leaf if is_number(leaf) else None for leaf in params]  # The trace must keep no array alive.
            symbols = [Number(itemgetter(at), numbers) if is_number(leaf) else leaf for at, leaf in enumerate(params)]
            result = capture.result(symbols, arguments.backend.constants)
            if isinstance(result, Untraced) or capture.drew:  # There is nothing to keep.
                return result
            if len(self._traces) >= MAX_TRACES:
                self._traces.clear()
            traced, reach = result, capture.reach
        if any(is_array(value) and arguments.backend.needs_gradient(value) for value in traced.captured):
            raise TraceError(
                "A Cell's step closes over an array that needs a gradient. Pass it in params, or use no Cell."
            )
        self._traces[key] = traced, reach
        return traced


class Problem:
    """A checked call, with its step captured."""

    def __init__(
        self,
        step: Step,
        trees: tuple[Any, ...],
        backend: str | None,
        reverse: bool,
        steps: int | None,
        last_group: str = "guess",
    ) -> None:
        if not callable(step):
            raise InputError(f"step must be a function, not {type(step).__name__}.")
        self.arguments = arguments = Arguments(trees, backend, last_group)
        self.backend, self.reverse = arguments.backend, bool(reverse)
        batch, self.steps = arguments.measure(steps)
        with self.working():
            masks, function = arguments.masks(self.steps, self.reverse), step.step if isinstance(step, Cell) else step
            self.call = Call(function, arguments, batch, self.steps, masks, self.reverse)
            self.captured = captured = self._captured(step)
            self.form, self.batch = captured.form, captured.form.batch
            self.leaves = self._leaves(captured.captured if isinstance(captured, Traced) else [])
            if isinstance(captured, Traced) and captured.gradient_control and self._needs_gradient():
                if self.backend.compiling():
                    arguments.home.semantics.leave_compiler(f"The step gets no kernel: {captured.gradient_control}.")
                self.captured = Capture(self.call).untraced(NeedsLoop(captured.gradient_control))

    def working(self) -> AbstractContextManager[Any]:
        """The context for computing on the call's arrays."""
        owner = self.arguments.kind if self.arguments.converts else self.arguments.home
        return owner.semantics.working_on(self.backend.device)

    def _captured(self, step: Step) -> Traced | Untraced:
        if self.backend.compiling():
            return capture_compiled(self.call)
        return step.captured(self.call) if isinstance(step, Cell) else Capture(self.call).result(self.arguments.params)

    def _leaves(self, captured: Sequence[Any]) -> list[Any]:
        """The values of the graph's inputs."""
        arguments, xp, masks, state = self.arguments, self.backend.xp, self.call.masks, []
        for part, width, dtype in zip(arguments.state, self.form.widths, self.form.types, strict=True):
            part = cast(xp, part, dtype)
            state.append(part if part.shape[-1] == width else xp.broadcast_to(part, (*part.shape[:-1], width)))
        leaves = [*state, *arguments.inputs, *[mask for mask in masks if mask is not None]]
        leaves += state if masks[1] is not None else []
        leaves += [leaf for leaf in arguments.params if is_array(leaf)]
        return leaves + [value.value_in(arguments.params) if isinstance(value, Number) else value for value in captured]

    def _needs_gradient(self) -> bool:
        return any(is_array(leaf) and self.backend.needs_gradient(leaf) for leaf in self.leaves)

    def plan(self, user: str) -> Plan:
        """`user` names what needs it, for the message where a step that has no graph cannot have one."""
        return self.captured.trace if isinstance(self.captured, Traced) else self.captured.plan(user)

    def runs_as_loop(self, method: Method) -> str | None:
        """Why the step is called in a plain loop, if it is."""
        if isinstance(self.captured, Traced):
            return None
        asked = isinstance(method, (Auto, Sequential)) or not self.steps
        return self.captured.reason if asked else self.captured.needs_loop()

    def execute(self, method: Method) -> tuple[Any, Any, Array]:
        """The states, the final state and the status, as the caller's kind of array."""
        with self.working():
            captured, guess = self.captured, self.trajectory()
            if isinstance(captured, Untraced) and self.runs_as_loop(method):
                fell_back = bool(self.steps) and not isinstance(method, (Auto, Sequential))
                return self.restored(captured.loop.finish(fell_back), captured.loop.arguments)
            results = self.backend.execute(self.plan(method.name), method, self.batch, self.steps, self.leaves, guess)
            return self.restored(results, self.arguments)

    def trajectory(self) -> list[Array]:
        """The argument `guess`, or `states`, in the order and type of the state's parts."""
        arguments, xp, name = self.arguments, self.backend.xp, self.arguments.labels[GUESS]
        if not arguments.guess:
            return []
        parts = _tree.match(arguments.structures[STATE], _tree.unflatten(arguments.structures[GUESS], arguments.guess))
        if parts is None:
            raise InputError(
                f"{name} must be nested as h0 is: {', '.join(_tree.paths(arguments.structures[STATE], 'h0'))}."
            )
        for at, (part, width) in enumerate(zip(parts, self.form.widths, strict=True)):
            if part.shape[-1] != width:
                raise InputError(
                    f"{name} has width {part.shape[-1]}, but {arguments.name(STATE, at)} has width {width}."
                )
        return [cast(xp, part, dtype_name(own.dtype)) for part, own in zip(parts, self.leaves, strict=False)]

    def restored(self, results: Sequence[Array], arguments: Arguments) -> tuple[Any, Any, Array]:
        """`results` are the final state's parts, the states, and the status, as arrays of `arguments`' backend."""
        parts, structure, xp = len(arguments.state), arguments.structures[STATE], arguments.backend.xp
        if "float64" in self.form.types:  # It may have been carried in a wider type than that of h0.
            types = final_types(arguments, self.form)
            results = [*[cast(xp, part, dtype) for part, dtype in zip(results, types, strict=False)], *results[parts:]]
        *arrays, status = [arguments.restore(array) for array in results] if arguments.converts else results
        return _tree.unflatten(structure, arrays[parts:]), _tree.unflatten(structure, arrays[:parts]), status
