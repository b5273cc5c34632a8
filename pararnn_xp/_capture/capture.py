"""Decides how a step runs: as a graph, as the loop, or not at all.

A trace stands for every time step only if the step is a pure function. So whatever the step can reach is compared
before and after its first call. If any of that could change, the first call is the loop's own first step, on real
arrays, and the loop simply goes on from there if something did.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

from .._arrays import is_array, is_number
from .._errors import BackendError, InputError, LimitError, NeedsLoop, TraceError
from .._program.plan import Plan
from .._program.scan_plan import plan_trace
from .._program.sequences import MIXED
from . import trees
from .arguments import PARAMS
from .blame import CodePlace, place_of, reason_for
from .calling import Call
from .loop import PlainLoop
from .opaque import opaque_plan
from .reach import Reach
from .trace import Traced

_traced_twice: set[Any] = set()


def _random(source: str | None) -> TraceError:
    how = f"draws random numbers from `{source}`" if source else "gave different values in two runs, so it is random"
    return TraceError(f"The step {how}. One draw would be repeated at every time step: pass the draws in through xs.")


def _alike(call: Call, first: Traced, second: Traced) -> bool:
    def same(one: Any, other: Any) -> bool:
        if is_number(one):
            return one == other or (one != one and other != other)
        return not is_array(one) or one is other or call.arguments.backend.same(one, other)

    return first.trace == second.trace and all(map(same, first.captured, second.captured))


def _all_feed_each_other(feeding: list[set[int]]) -> bool:
    """Over any number of steps, given the parts that feed each part in one."""
    feeding = [sources | {at} for at, sources in enumerate(feeding)]
    for _ in feeding:
        feeding = [set().union(*(feeding[at] for at in sources)) for sources in feeding]
    return all(len(sources) == len(feeding) for sources in feeding)


class Untraced:
    """A step that has no graph, and is called on real arrays. Its loop has taken the first step."""

    def __init__(self, loop: Any, reason: str, only_loop: bool, reach: Reach, place: CodePlace) -> None:
        self.place = place  # Of the code that stood in the way.
        self.loop, self.form, self.reason, self._only_loop, self._reach = loop, loop.form, reason, only_loop, reach

    def needs_loop(self) -> str | None:
        """Why the loop runs whichever method was asked for, if it does."""
        if self._only_loop:
            return self.reason
        loop = self.loop
        if not loop.backend.capabilities.gradients or self._reach.gradient_control:
            return self._reach.gradient_control
        control, feeding = loop.arguments.kind.semantics.inspect(loop.probe, loop.copies(loop.first))
        # The loop's backward pass skips a part that the loss does not depend on. An iteration would multiply that
        # part's derivative by zero instead, which gives NaN if the derivative is infinite.
        if not control and not _all_feed_each_other(feeding) and any(map(loop.backend.needs_gradient, loop.probe())):
            return "a part of its state does not depend on all the others"
        return control

    def _mixes_sequences(self) -> bool:
        """Moves one sequence's state, and watches the others."""
        loop, xp, batch = self.loop, self.loop.xp, self.form.batch
        if self.reason == MIXED or prod(batch) <= 1:
            return self.reason == MIXED
        one = xp.reshape(xp.arange(prod(batch), device=loop.backend.device) == 0, (*batch, 1))
        pairs = zip(loop.probe(), loop.probe([xp.where(one, part + 1, part) for part in loop.first]), strict=True)
        return not all(loop.backend.same(xp.where(one, new, old), new) for old, new in pairs)

    def obstacle(self, name: str) -> Exception | None:
        """Why `name`, which needs the step's Jacobians, cannot have them."""
        types = sorted(set(self.form.types))
        if self._only_loop:
            return InputError(f"{name} needs the step's Jacobian, but the step runs only as the loop: {self.reason}.")
        if types not in (["float32"], ["float64"]):
            return InputError(f"{name} needs a state of one real floating type, not {' and '.join(types)}.")
        if not self.loop.backend.capabilities.gradients:
            return BackendError(
                f"{name} needs the step's Jacobian, but the step cannot be traced ({self.reason}) and this backend "
                'has no autodiff. method="sequential" runs it as it is.'
            )
        if self._mixes_sequences():
            return InputError(f"{name} needs independent sequences, but the step mixes those of the batch.")
        return None

    def plan(self, name: str) -> Plan:
        if obstacle := self.obstacle(name):
            raise obstacle
        return opaque_plan(self.loop)


class Capture:
    """One attempt to trace a step, outside any compiler."""

    def __init__(self, call: Call) -> None:
        arguments = call.arguments
        self.call, self.backend = call, arguments.backend
        objects = [leaf for leaf in arguments.params if not is_array(leaf)]
        objects += [kind for structure in arguments.structures if structure for kind in trees.classes(structure)]
        self.reach = Reach(call.step, objects, arguments.library)
        self.loop: PlainLoop | None = None  # Once it has taken the first step.
        self.failure: Exception | None = None  # Of the first step, on real arrays.
        self.effect: str | None = None  # What that step changed.
        self.drew: str | None = None  # The generator that the step draws from.

    def result(self, params: Sequence[Any], context: Callable[[], Any] = nullcontext) -> Traced | Untraced:
        """`params` are what the trace gets for the leaves of the step's params, and it is made in the `context`."""
        if self.reach.mutable:
            self._first_step()
        try:
            if self.effect:
                raise NeedsLoop
            if self.reach.type_test:
                raise NeedsLoop(f"{self.reach.type_test} tests the type of an array")
            with context():
                traced = self._traced(params)
            control = self.reach.gradient_control or traced.gradient_control
            return traced._replace(trace=plan_trace(*traced.trace), gradient_control=control)
        except (LimitError, TraceError):
            raise
        except Exception as error:
            obstacle = error
        return self.untraced(obstacle)

    def _first_step(self) -> None:
        """A step may need the caller's arrays, the backend's, or (as `np.tanh` on tensors does) stand-ins."""
        call = self.call
        # A write to an array in params shows in the trace. Only an iterated step, which has none, needs them watched.
        iterable = self.backend.capabilities.gradients
        params = Reach(None, [call.arguments.trees[PARAMS]], call.arguments.library, reads_arrays=iterable)
        for each in [call.unconverted(), call] if call.arguments.converts else [call]:
            try:
                (loop := call.convention.loop(each)).take_step()
            except Exception as error:
                self.failure = error
                if self.reach.changed() or params.changed():
                    raise
            else:
                self.loop, self.failure = loop, None
                self.effect, self.drew = self.reach.changed() or params.changed(), self.reach.drew()
                return

    def _traced(self, params: Sequence[Any]) -> Traced:
        call, reach = self.call, self.reach
        traced = call.convention.trace(call, params)
        if self.loop is None and (name := reach.changed()):
            raise TraceError(f"The step changes `{name}`, so it must run as the loop, but it fails on real arrays.")
        self.drew = reach.drew()
        # A new graph is traced again, in case the step has a source of randomness that `reach` cannot see.
        # A step that draws is traced for each time step, as the loop would call it, so that no draw can pass by luck.
        key = (getattr(call.step, "__code__", type(call.step)), hash(traced.trace))
        for _ in range(max(1, call.steps - 1) if self.drew else key not in _traced_twice):
            if not _alike(call, traced, call.convention.trace(call, params)):
                raise _random(self.drew)
            if not reach.drew():  # Then it was another thread that drew.
                self.drew = None
                break
        _traced_twice.add(key)
        return traced

    def untraced(self, obstacle: Exception) -> Untraced:
        """The step as the loop, since this stood in the way of a graph."""
        self.reach.drew()
        if not self.effect and (name := self.reach.changed(new_keys=False)):  # A cache may just have grown.
            raise TraceError(
                f"The step changes `{name}` and means to change it back, but tracing stopped in between "
                f"({reason_for(obstacle)}). Have the step work on a copy of it."
            )
        if self.loop is None and self.failure is None:
            self._first_step()
        if self.loop is None:  # The step is simply wrong. The tracer's own messages name the arguments.
            assert self.failure is not None
            raise obstacle if isinstance(obstacle, InputError) else self.failure
        self.loop.check_untraced()
        loop, reason, only_loop = self.loop, reason_for(obstacle), isinstance(obstacle, NeedsLoop)
        if self.effect:
            reason, only_loop = f"it changes `{self.effect}`, or gets a new value from it at each call", True
            self._check_effects_end()
        elif not only_loop or not loop.backend.eager:  # It may be probed.
            self._check_not_random()
            if not loop.backend.eager:
                loop.restart()  # So that its own loop runs all the steps.
        return Untraced(loop, reason, only_loop or bool(self.drew), self.reach, place_of(obstacle, self.call.step))

    def _check_not_random(self) -> None:
        assert self.loop is not None
        loop = self.loop
        if self.drew or not loop.backend.eager:
            first = loop.probe()
            if source := self.drew and self.reach.drew():
                raise _random(source)
            if not all(map(loop.backend.same, first, loop.probe())):
                raise _random(None)

    def _check_effects_end(self) -> None:
        """JAX's loop calls the step only once. That will do if the first step merely filled a cache."""
        assert self.loop is not None
        if not self.loop.backend.eager and self.call.steps > 1:
            arguments = self.call.arguments
            reach = Reach(self.call.step, [arguments.trees[PARAMS]], arguments.library)
            self.loop.take_step()
            if source := reach.drew():
                raise _random(source)
            if name := reach.changed():
                raise TraceError(
                    f"The step changes `{name}`, or gets a new value from it at each call. {arguments.library}'s loop "
                    "would do that once for all the steps: carry it in the state, or pass it in through xs."
                )
