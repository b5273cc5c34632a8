"""Traces the user's step."""

from collections.abc import Callable, Sequence
from inspect import CO_VARARGS
from typing import Any, NamedTuple

import numpy as np

from . import _tree
from ._arguments import INPUTS, PARAMS, STATE, Arguments
from ._arrays import Array, Shape, broadcast_shapes, cast, dtype_name, is_array, is_number, library_name, namespace
from ._errors import InputError, TraceError, Untraceable
from ._graph.dtypes import FLOATS, HALVES, ITEMSIZE, widened
from ._graph.tape import MAX_NODES, Tape
from ._graph.tracer import Tracer
from ._number import Number

Step = Callable[..., Any]
FIRST_TRACES = 24
_known_steps: set[Any] = set()
RANDOM = (
    "The step gave different values in two runs on the same arguments, so it draws random numbers or "
    "keeps state of its own. One draw would be repeated at every time step: pass the draws in through xs."
)


class Traced(NamedTuple):
    """A step, ready for a backend. Its leaves are the state, the inputs, the masks, the params, and `captured`."""

    trace: Any  # What `Backend.execute` takes: plain tuples, or the plan of a step that could not be traced.
    captured: list[Any]
    batch: Shape
    widths: tuple[int, ...]
    reason: str = ""  # Why it could not be traced.


class _StepTape(Tape):
    """Numbers and closed-over arrays become inputs, so that a new value makes the same graph."""

    limit = MAX_NODES
    interns = False  # Planning merges equal nodes. Hashing a shape here would pin it under `torch.compile`.

    def __init__(self, arguments: Arguments) -> None:
        real = widened(dtype_name(arguments.state[0].dtype))
        super().__init__(arguments.backend.xp, real if real in FLOATS else "float32", arguments.backend.device)
        self.arguments = arguments
        self.captured: list[Any] = []
        self.seen: list[tuple[Any, Tracer]] = []
        self.names: dict[int, tuple[int, int]] = {}

    def argument(self, role: str, shape: Shape, dtype: str, group: int, at: int) -> Tracer:
        if dtype not in ITEMSIZE:
            raise Untraceable(f"it uses the type {dtype}")
        self.names[len(self.nodes)] = (group, at)
        return self.input(role, shape, dtype)

    def origin(self, nodes: set[int]) -> str:
        names = [self.arguments.name(*self.names[index]) for index in sorted(nodes) if index in self.names]
        return f" (from {', '.join(names[:4])})" if names else ""

    def number_kind(self, value: Any) -> type | None:
        return value.kind if isinstance(value, Number) else super().number_kind(value)

    def number(self, value: Any, dtype: str) -> Tracer:
        kind = float if dtype in FLOATS else int
        if kind is int and dtype != "bool" and not isinstance(value, Number):
            low, bits = (0, int(dtype[4:])) if dtype[0] == "u" else (-(2 ** (int(dtype[3:]) - 1)), int(dtype[3:]))
            if not low <= value < min(low + 2**bits, 2**63):
                raise Untraceable(f"it combines {value} with {dtype} values")
        self.captured.append(value.map(kind) if isinstance(value, Number) else kind(value))
        return self.input("number", (), dtype)

    def capture(self, value: Any) -> Tracer:
        if isinstance(value, Tracer) or not is_array(value):
            return super().capture(value)
        for array, tracer in self.seen:
            if array is value:
                return tracer
        array = adopted(self.arguments, value)
        self.captured.append(array)
        self.seen.append((value, self.argument("param", tuple(array.shape), dtype_name(array.dtype), -1, 0)))
        return self.seen[-1][1]


def adopted(arguments: Arguments, array: Array) -> Array:
    """A closed-over array as one of the backend's. A NumPy constant suits any backend."""
    backend = arguments.backend
    if isinstance(array, np.ndarray) and arguments.library != "numpy":
        return backend.xp.asarray(array, device=backend.device)
    if arguments.converts and library_name(namespace(array)) == backend.capabilities.library:
        return array
    return arguments.admit(array)


def storage_types(arguments: Arguments) -> list[str]:
    """The type of each part's `states`: half where the inputs are, though the state is carried in float32."""
    given = [dtype_name(leaf.dtype) for leaf in arguments.inputs]
    given = [dtype for dtype in given if dtype in FLOATS]
    types = [dtype_name(leaf.dtype) for leaf in arguments.state]
    if not given:
        return types
    half = given[0] if given[0] in HALVES and all(dtype == given[0] for dtype in given) else "float32"
    return [half if widened(dtype) == "float32" else dtype for dtype in types]


def call_step(
    step: Step, arguments: Arguments, state: Sequence[Any], inputs: Sequence[Any], params: Sequence[Any]
) -> list[Any]:
    """The step on flat lists."""
    trees = [
        _tree.unflatten(s, leaves) if leaves or s else None
        for s, leaves in zip(arguments.structures, (state, inputs, params), strict=False)
    ]
    code = getattr(step, "__code__", None)
    takes_two = (
        not params
        and code is not None
        and code.co_argcount - hasattr(step, "__self__") == 2
        and not code.co_flags & CO_VARARGS
    )
    result = step(*trees[:2]) if takes_two else step(*trees)
    leaves = _tree.match(arguments.structures[STATE], result)
    if leaves is None or not all(is_array(leaf) for leaf in leaves):
        found, structure = _tree.flatten(result)
        parts = [
            f"{path} ({type(leaf).__name__})"
            for path, leaf in zip(_tree.paths(structure, "result"), found, strict=True)
        ]
        wanted = ", ".join(_tree.paths(arguments.structures[STATE], "h0"))
        raise InputError(f"The step must return arrays nested as in {wanted}, but it returned {', '.join(parts)}.")
    return leaves


def settle(
    arguments: Arguments, batch: Shape, run: Callable[[Shape, Sequence[int]], list[Any]]
) -> tuple[Shape, tuple[int, ...]]:
    """The batch shape and the parts' widths, which broadcast with those of the step's result."""
    widths = [leaf.shape[-1] for leaf in arguments.state]
    for final in (False, True):
        before = (batch, tuple(widths))
        for at, result in enumerate(run(batch, widths)):
            shape, own = tuple(result.shape), (*before[0], widths[at])
            name = widened(dtype_name(arguments.state[at].dtype))
            grown = broadcast_shapes(batch, shape[:-1])
            widens = widths[at] == 1 and len(shape) >= len(own) and shape[-1] > 0
            if (
                grown is None
                or not (widens or shape[-1:] == own[-1:])
                or (final and (grown, shape[-1]) != (batch, widths[at]))
            ):
                raise InputError(f"The step turns the shape of {arguments.name(STATE, at)} from {own} into {shape}.")
            if widened(dtype_name(result.dtype)) != name:
                raise InputError(
                    f"The step turns the type of {arguments.name(STATE, at)} from {name} into "
                    f"{dtype_name(result.dtype)}. Give h0, xs and params one floating type."
                )
            batch, widths[at] = grown, shape[-1]
        if (batch, tuple(widths)) == before:
            break
    return batch, tuple(widths)


def masked(
    step: Callable[[list[Array], list[Array]], list[Array]],
    state: list[Array],
    inputs: list[Array],
    masks: Sequence[Array | None],
    first: list[Array],
) -> list[Array]:
    """The step under `lengths` and `resets`, so that no solver or kernel need know of them."""
    xp, (valid, restart) = namespace(state[0]), masks
    before = state if restart is None else [xp.where(restart, h0, h) for h0, h in zip(first, state, strict=True)]
    if valid is None:
        return step(before, inputs)
    # Padding may hold NaN, which must not reach a hoisted product's gradient.
    return step(before, [cast(xp, xp.where(valid, x, xp.zeros_like(x)), dtype_name(x.dtype)) for x in inputs])


def stored(types: Sequence[str], state: list[Array], following: list[Array], valid: Array | None) -> list[Array]:
    """A step's results: the next state, and then what goes into `states`, in these types."""
    xp = namespace(state[0])
    following = [cast(xp, new, dtype_name(h.dtype)) for new, h in zip(following, state, strict=True)]
    shown = following = [
        new if new.shape == h.shape else xp.broadcast_to(new, h.shape) for new, h in zip(following, state, strict=True)
    ]
    if valid is not None:
        shown = [xp.where(valid, new, xp.zeros_like(new)) for new in following]
        following = [xp.where(valid, new, h) for new, h in zip(following, state, strict=True)]
    return following + [cast(xp, new, dtype) for new, dtype in zip(shown, types, strict=True)]


def trace_step(
    step: Step, arguments: Arguments, batch: Shape, masks: Sequence[Array | None], reverse: bool, params: Sequence[Any]
) -> Traced:
    """Traces more than once, since a step that is random gives itself away in the difference."""
    runs: list[tuple[_StepTape, list[Tracer], list[Any], Tracer | None]] = []

    def run(batch: Shape, widths: Sequence[int]) -> list[Any]:
        tape = _StepTape(arguments)

        def timed(leaf: Array, group: int, at: int) -> Tracer:
            return tape.argument("input", (*leaf.shape[:-2], leaf.shape[-1]), dtype_name(leaf.dtype), group, at)

        def parts(role: str) -> list[Tracer]:
            types = [widened(dtype_name(leaf.dtype)) for leaf in arguments.state]
            return [tape.argument(role, (*batch, widths[at]), dtype, STATE, at) for at, dtype in enumerate(types)]

        state = parts("state")
        inputs = [timed(leaf, INPUTS, at) for at, leaf in enumerate(arguments.inputs)]
        flags = [None if mask is None else tape.input("input", (*mask.shape[:-2], 1), "bool") for mask in masks]
        first = [] if masks[1] is None else parts("param")
        fixed = [
            tape.argument("param", tuple(leaf.shape), dtype_name(leaf.dtype), PARAMS, at) if is_array(leaf) else leaf
            for at, leaf in enumerate(params)
        ]
        following = masked(lambda h, x: call_step(step, arguments, h, x, fixed), state, inputs, flags, first)
        runs.append((tape, state, [tape.lift(new) for new in following], flags[0]))
        return following

    batch, widths = settle(arguments, batch, run)
    tape, state, following, valid = runs[-1]
    outputs = tuple([value.index for value in stored(storage_types(arguments), state, following, valid)])
    nodes = tuple(tape.nodes)

    def repeats(arrays: bool) -> bool:
        run(batch, widths)
        again, state, following, valid = runs.pop()
        same_outputs = (
            tuple([value.index for value in stored(storage_types(arguments), state, following, valid)]) == outputs
        )
        return same_outputs and again.nodes == tape.nodes and _captured_alike(tape, again, arrays)

    # A new step is traced many times, since one coin can fall the same way twice. After that, reading a
    # device would be a wait at every call.
    key = None if arguments.backend.compiling() else (getattr(step, "__code__", type(step)), hash(nodes))
    new = key is None or key not in _known_steps
    if not all(repeats(new) for _ in range(FIRST_TRACES if new and key else 1 if new or tape.captured else 0)):
        raise TraceError(RANDOM)
    if key:
        _known_steps.add(key)
    return Traced((nodes, outputs, reverse), tape.captured, batch, widths)


def _captured_alike(first: _StepTape, second: _StepTape, on_device: bool) -> bool:
    backend = first.arguments.backend
    for one, other in zip(first.captured, second.captured, strict=True):
        if is_number(one):
            if one != other and (one == one or other == other):
                return False
        elif (
            is_array(one) and one is not other and (on_device or backend.on_host(one)) and not backend.same(one, other)
        ):
            return False
    return True
