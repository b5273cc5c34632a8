"""A step that keeps its traces."""

from contextlib import suppress
from operator import itemgetter
from pkgutil import resolve_name
from typing import Any

from .._arrays import is_array, is_number
from .._capture.calling import Call, Step
from .._capture.capture import Capture, Untraced
from .._capture.number import Number
from .._capture.trace import Traced
from .._errors import InputError, TraceError

MAX_TRACES = 256  # For each cell, and as many executables.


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
        self._traces: dict[Any, Traced] = {}
        self.executables: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        return self.step(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a decorator it has taken its step's name, by which the step would be pickled."""
        name = f"{getattr(self.step, '__module__', '')}:{getattr(self.step, '__qualname__', '')}"
        with suppress(AttributeError, ImportError, ValueError):
            if resolve_name(name) is self:
                return resolve_name, (name,)
        return Cell, (self.step,)

    def keep(self, key: Any, executable: Any) -> None:
        if len(self.executables) >= MAX_TRACES:
            self.executables.clear()
        self.executables[key] = executable

    def captured(self, call: Call) -> Traced | Untraced:
        arguments = call.arguments
        others = tuple([type(leaf) if is_number(leaf) else leaf for leaf in arguments.params if not is_array(leaf)])
        if not all(isinstance(leaf, (type, str)) for leaf in others):
            raise InputError(
                "A Cell's params may hold arrays, numbers, strings and None: any other object could change unseen."
            )
        key = (
            arguments.signature(),
            others,
            call.batch,
            call.reverse,
            call.convention,
            arguments.home.semantics.mode(),
        )
        traced = self._traces.get(key)
        if traced is None or traced.reach.changed(waits=False):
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
            traced = result._replace(reach=capture.reach)
        if any(is_array(value) and arguments.backend.needs_gradient(value) for value in traced.captured):
            raise TraceError(
                "A Cell's step closes over an array that needs a gradient. Pass it in params, or use no Cell."
            )
        self._traces[key] = traced
        return traced
