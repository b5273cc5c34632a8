"""A step in `scan`'s convention, traced or called in a plain loop. It returns `(carry, y)`, of any shapes."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, Shape, cast, dtype_name, is_array, is_number
from .._errors import InputError, NeedsLoop
from .._graph.dtypes import FLOATS, HALVES, widened
from .._program.program import Results
from . import trees
from .arguments import INPUTS, STATE, Arguments
from .calling import Call, nested
from .loop import PlainLoop
from .number import Number
from .promotion import result_type
from .stand_in import StandIn
from .step_tape import StepTape
from .trace import Traced, called_on_stand_ins, param_stand_ins, tracers_of


class ScanForm(NamedTuple):
    carried: tuple[str, ...]  # The type of each leaf of the carry, in the scan.
    final: tuple[str, ...]  # And in the result.
    structure: trees.Structure  # Of `y`.


def _split(arguments: Arguments, result: Any) -> tuple[list[Any], list[Any], trees.Structure]:
    """The leaves of the next carry and of `y`, and the structure of `y`."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, (tuple, list)) else "one value"
        raise InputError(f"The step must return a pair `(carry, y)`, but it returned {found}. `y` may be None.")
    carry = [] if arguments.trees[STATE] is None is result[0] else trees.match(arguments.structures[STATE], result[0])
    if carry is None or len(carry) != len(arguments.state) or not all(map(_is_value, carry)):
        wanted = ", ".join(trees.paths(trees.flatten(arguments.trees[STATE])[1], "init")) or "nothing"
        found = ", ".join(trees.paths(trees.flatten(result[0])[1], "carry")) or "nothing"
        raise InputError(f"The carry must be arrays or numbers nested as in {wanted}, but the step returned {found}.")
    ys, structure = trees.flatten(result[1])
    for path, y in zip(trees.paths(structure, "y") if not all(map(_is_value, ys)) else [], ys, strict=False):
        if not _is_value(y):
            raise InputError(f"The step's {path} must be an array or a number, not {type(y).__name__}.")
    return carry, ys, structure


def _is_value(leaf: Any) -> bool:
    return is_array(leaf) or is_number(leaf) or isinstance(leaf, complex)


def _is_weak(leaf: Any) -> bool:
    """Whether it takes the type of what it meets."""
    return type(leaf) in (int, float, complex) or bool(getattr(leaf, "weak_type", False))


def _shape(leaf: Any) -> Shape:
    return tuple(leaf.shape) if is_array(leaf) else ()


def _changed(arguments: Arguments, at: int, what: str, before: Any, after: Any) -> InputError:
    name = arguments.name(STATE, at)
    return InputError(
        f"The step turns the {what} of {name} from {before} into {after}. Give {name} the {what} it keeps."
    )


def _number_type(arguments: Arguments, kind: str) -> str:
    """For a Python "bool", "int" or "float". In torch, floats follow the widest array, as they would in the loop."""
    found = result_type(arguments.library, arguments.home.semantics.mode()[1], "astype", ((kind, "number"),))
    types = [dtype_name(x.dtype) for x in arguments.state + arguments.inputs + arguments.params if is_array(x)]
    if kind == "float" and arguments.library == "torch" and "float64" in types:
        return "float64"
    return kind if found is None else found[0]


def _half_types(call: Call, count: int) -> list[str | None]:
    """For each result, the half-precision type that the library gives it, if any. The trace has float32 for those."""
    arguments = call.arguments
    arrays = filter(is_array, arguments.state + arguments.inputs + arguments.params)
    if not any(dtype_name(array.dtype) in HALVES for array in arrays):
        return [None] * count
    types = [dtype_name(x.dtype) if is_array(x) else None for x in ScanLoop(call.unconverted()).probe()]
    return [name if name in HALVES else None for name in types]


def trace_scan(call: Call, params: Sequence[Any], weak_params: Sequence[int] = ()) -> Traced:
    """As in `lax.scan`, a Python number in `init` takes the type that the step gives it, so it is traced again."""
    arguments, state = call.arguments, call.arguments.state
    given = [dtype_name(x.dtype) if is_array(x) else _number_type(arguments, type(x).__name__) for x in state]
    types, weak = [widened(name) for name in given], [_is_weak(leaf) for leaf in state]
    while True:
        tape = StepTape(arguments, _number_type(arguments, "float"))
        carry = [tape.argument("state", None, _shape(x), types[at], (STATE, at)) for at, x in enumerate(state)]
        tape.weak.update([tracer.index for tracer, flag in zip(carry, weak, strict=True) if flag])
        inputs = [
            tape.argument("input", x, tuple(x.shape[1:]), dtype_name(x.dtype), (INPUTS, at))
            for at, x in enumerate(arguments.inputs)
        ]
        fixed = param_stand_ins(tape, params)
        for at in weak_params:  # These arrays stand for Python's numbers.
            tape.weak.add(fixed[at].tracer.index)
            fixed[at].is_array = False
        result = called_on_stand_ins(call, tape, carry, inputs, fixed)
        leaves, ys, structure = _split(arguments, _with_numbers_lifted(tape, result))
        following = tracers_of(tape, leaves)
        gives_way = [type(x) in (int, float) or tape.is_weak(new) for x, new in zip(leaves, following, strict=True)]
        before = list(types), list(weak)
        for at, (old, new) in enumerate(zip(carry, following, strict=True)):
            if new.shape != old.shape:
                raise _changed(arguments, at, "shape", old.shape, new.shape)
            fits = gives_way[at] and (old.type in FLOATS or (old.type != "bool" and new.type not in FLOATS))
            if weak[at] and not fits:
                types[at], weak[at] = widened(new.type), gives_way[at]
            elif not fits and widened(new.type) != old.type:
                raise _changed(arguments, at, "type", old.type, new.type)
        if (types, weak) == before:
            break
    outputs = tracers_of(tape, ys)
    tape.check_results(carry, following)
    tape.check_finished()
    if any(0 in value.shape for value in (*carry, *outputs)):
        raise NeedsLoop("its carry or its output holds an empty array")
    halves = _half_types(call, len(carry) + len(outputs))
    results = [tape.cast(new, name) for new, name in zip(following, types, strict=True)]
    results += [tape.cast(y, half or y.type) for y, half in zip(outputs, halves[len(carry) :], strict=True)]
    final = [own if own in HALVES else half or name for own, half, name in zip(given, halves, types, strict=False)]
    trace = tuple(tape.nodes), tuple([value.index for value in results]), call.reverse, True
    return Traced(trace, tape.captured, ScanForm(tuple(types), tuple(final), structure), tape.gradient_control)


def _with_numbers_lifted(tape: StepTape, result: Any) -> Any:
    """A `Cell` may return a number from its params."""
    leaves, structure = trees.flatten(result)
    if not any(isinstance(leaf, Number) for leaf in leaves):
        return result
    return trees.unflatten(structure, [StandIn(tape, tape.lift(x)) if isinstance(x, Number) else x for x in leaves])


class ScanLoop(PlainLoop):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.first = [self._entering(leaf) for leaf in self.arguments.state]
        self.shapes, self.weak = [_shape(leaf) for leaf in self.first], [_is_weak(x) for x in self.arguments.state]
        self.types = [getattr(leaf, "dtype", None) for leaf in self.first]
        self.form = ScanForm((), (), None)
        self.restart()

    def _entering(self, leaf: Any) -> Any:
        """NumPy's functions take Python's numbers, and its arrays would not give way to a narrower type."""
        if is_array(leaf) or self.xp is np:
            return leaf
        is_double = (
            type(leaf) is float
            and self.arguments.library == "torch"
            and _number_type(self.arguments, "float") == "float64"
        )
        return self.xp.asarray(leaf, dtype=self.xp.float64 if is_double else None, device=self.backend.device)

    def _array(self, leaf: Any) -> Array:
        return leaf if is_array(leaf) else self.xp.asarray(leaf, device=self.backend.device)

    def copies(self, arrays: Sequence[Any]) -> list[Any]:
        if not self.backend.semantics.writes_in_place:
            return list(arrays)
        made = {id(x): x for x in arrays}
        made = {
            key: self.xp.stack([x])[0, ...] if is_array(x) and self.xp is not np else copy(x) for key, x in made.items()
        }
        return [made[id(x)] for x in arrays]

    def row(self, taken: int) -> list[Array]:
        inputs, steps = self.arguments.inputs, self.call.steps
        if not steps:
            return [self.backend.zeros(tuple(x.shape[1:]), dtype_name(x.dtype)) for x in inputs]
        time = steps - 1 - taken if self.call.reverse else taken
        return [x[time] if self.xp is np else x[time, ...] for x in inputs]

    def step(self, state: Sequence[Any], row: Sequence[Array]) -> tuple[list[Any], list[Any], trees.Structure]:
        given = nested(self.arguments, STATE, state), nested(self.arguments, INPUTS, self.copies(row))
        return _split(self.arguments, self.call.step(*given, *self.rest))

    def advance(self, state: list[Any], row: Sequence[Array], settled: bool = True) -> tuple[list[Any], list[Array]]:
        kept = any(getattr(part, "requires_grad", False) for part in state)  # Autograd may keep it for later.
        carry, ys, structure = self.step(self.copies(state) if kept else state, row)
        if not settled:
            self.form = self.form._replace(structure=structure)
        elif structure != self.form.structure:
            raise InputError("The step must return a `y` that is nested alike at every step.")
        for at, leaf in enumerate(carry):
            if _shape(leaf) != self.shapes[at]:
                raise _changed(self.arguments, at, "shape", self.shapes[at], _shape(leaf))
            if (
                not (self.weak[at] or _is_weak(leaf) or self.types[at] is None)
                and getattr(leaf, "dtype", self.types[at]) != self.types[at]
            ):
                raise _changed(self.arguments, at, "type", dtype_name(self.types[at]), dtype_name(leaf.dtype))
        return [self._entering(leaf) for leaf in carry], [self._array(y) for y in self.copies(ys)]

    def probe(self) -> list[Any]:
        with np.errstate(all="ignore"):
            carry, ys, _ = self.step(self.copies(self.first), self.row(0))
        return [self._array(leaf) for leaf in (*carry, *ys)]

    def finish(self) -> Results:
        xp, steps, reverse, taken = self.xp, self.call.steps, self.call.reverse, len(self.rows)
        if not steps and not taken:
            self.take_step()
        final, pieces = self.state, [[y[None, ...][:steps, ...] for y in row] for row in self.rows]
        if steps > taken:
            inputs = [
                x[slice(0, steps - taken) if reverse else slice(taken, steps), ...] for x in self.arguments.inputs
            ]
            final, rows = self.backend.loop(self.advance, final, inputs, steps - taken, reverse)
            pieces.append(rows)
        final = [self._array(leaf) for leaf in self.copies(final if steps else self.first)]
        # A number takes the type that init has, or with no steps, the type that a step would have given it.
        types = [
            self._array(new).dtype if weak else own
            for new, own, weak in zip(final if steps else self.state, self.types, self.weak, strict=True)
        ]
        final = [
            leaf if own is None else cast(xp, leaf, dtype_name(own)) for leaf, own in zip(final, types, strict=True)
        ]
        return Results(
            final, [xp.concat(column[::-1] if reverse else column, axis=0) for column in zip(*pieces, strict=True)], []
        )
