"""From a step and its arguments to what a backend executes."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from . import _tree
from ._arguments import GUESS, STATE, Arguments
from ._arrays import Array, Shape, cast, dtype_name, is_array, is_number
from ._backend.base import Job
from ._errors import InputError, LimitError, TraceError, Untraceable
from ._graph.dtypes import widened
from ._methods.options import Method, Sequential
from ._number import Number
from ._opaque import run_loop, wrap_step
from ._plan.plan import Plan, plan_trace
from ._trace import Step, Traced, trace_step

MAX_TRACES = 256  # For each cell.


def _trace(
    step: Step, arguments: Arguments, batch: Shape, masks: Sequence[Any], reverse: bool, params: Sequence[Any]
) -> Traced:
    try:
        traced = trace_step(step, arguments, batch, masks, reverse, params)
    except (InputError, LimitError, TraceError):
        raise
    except Exception as error:  # If the step is simply wrong, it will fail on real arrays too, and say why.
        reason = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}".splitlines()[0]
    else:
        try:
            return traced if arguments.backend.compiling() else traced._replace(trace=plan_trace(*traced.trace))
        except Untraceable as error:
            reason = str(error)
    return wrap_step(step, arguments, batch, masks, reverse, reason)


class Cell:
    """A step that is traced once for each signature, as under `jax.jit`, which makes small calls cheaper.

    What the step closes over is read when it is traced. Pass what changes in `params`: Python numbers
    there are run-time values, which the step cannot branch on.
    """

    def __init__(self, step: Step) -> None:
        if not callable(step):
            raise InputError(f"step must be a function, not {type(step).__name__}.")
        self.step: Step = step.step if isinstance(step, Cell) else step
        self._traces: dict[Any, Traced] = {}

    def __call__(self, *args: Any) -> Any:
        return self.step(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, (self.step,)

    def traced(self, arguments: Arguments, batch: Shape, masks: Sequence[Any], reverse: bool) -> Traced:
        params = arguments.params
        others = tuple([type(leaf) if is_number(leaf) else leaf for leaf in params if not is_array(leaf)])
        if not all(leaf is None or isinstance(leaf, (type, str)) for leaf in others):
            raise InputError(
                "A Cell's params may hold arrays, numbers, strings and None: any other object could change unseen."
            )
        key = (arguments.signature(), others, batch, reverse)
        traced = self._traces.get(key)
        if traced is None:
            numbers = [leaf if is_number(leaf) else None for leaf in params]  # The trace must keep no array alive.
            symbols = [Number(itemgetter(at), numbers) if is_number(leaf) else leaf for at, leaf in enumerate(params)]
            with arguments.backend.constants():
                traced = _trace(self.step, arguments, batch, masks, reverse, symbols)
            if traced.reason:  # Such a step is called, not traced, so there is nothing to keep.
                return traced
            if len(self._traces) >= MAX_TRACES:
                self._traces.clear()
        if any(is_array(value) and arguments.backend.needs_gradient(value) for value in traced.captured):
            raise TraceError(
                "A Cell's step closes over an array that needs a gradient. Pass it in params, or use no Cell."
            )
        self._traces[key] = traced
        return traced


class Problem:
    """A checked and traced call."""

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
        self.masks = masks = arguments.masks(self.steps, self.reverse)
        self.step = step.step if isinstance(step, Cell) else step
        if not self.backend.compiling() and isinstance(step, Cell):
            self.traced = step.traced(arguments, batch, masks, self.reverse)
        else:
            self.traced = _trace(self.step, arguments, batch, masks, self.reverse, arguments.params)
        self.batch = self.traced.batch
        state = [self._widened(part, width) for part, width in zip(arguments.state, self.traced.widths, strict=True)]
        self.leaves = [*state, *arguments.inputs, *[mask for mask in masks if mask is not None]]
        self.leaves += state if masks[1] is not None else []
        self.leaves += [leaf for leaf in arguments.params if is_array(leaf)]
        self.leaves += [v.value_in(arguments.params) if isinstance(v, Number) else v for v in self.traced.captured]

    def _widened(self, part: Array, width: int) -> Array:
        xp = self.backend.xp
        part = cast(xp, part, widened(dtype_name(part.dtype)))
        return part if part.shape[-1] == width else xp.broadcast_to(part, (*part.shape[:-1], width))

    @property
    def plan(self) -> Plan:
        return self.traced.trace

    def execute(self, method: Method) -> list[Array]:
        """The final state's parts, the states, and the status."""
        backend, batch, steps, guess = self.backend, self.batch, self.steps, self.trajectory()
        if self.traced.reason and steps:
            method = backend.resolve(Job(self.plan.program, method, batch, steps)).method
            if isinstance(method, Sequential):
                return run_loop(self.step, self.arguments, batch, steps, self.reverse, self.leaves, self.masks)
        return backend.execute(self.traced.trace, method, batch, steps, self.leaves, guess)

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
        for at, (part, width) in enumerate(zip(parts, self.traced.widths, strict=True)):
            if part.shape[-1] != width:
                raise InputError(
                    f"{name} has width {part.shape[-1]}, but {arguments.name(STATE, at)} has width {width}."
                )
        return [cast(xp, part, dtype_name(own.dtype)) for part, own in zip(parts, self.leaves, strict=False)]

    def nested(self, parts: Sequence[Array]) -> Any:
        """Results as the caller's kind of array, nested as h0 is."""
        return _tree.unflatten(self.arguments.structures[STATE], [self.arguments.restore(part) for part in parts])
