"""Runs the step on stand-ins, and returns the graph that they recorded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _tree
from .._arguments import INPUTS, PARAMS, STATE
from .._arrays import dtype_name, is_array
from .._errors import NeedsLoop
from .._graph.tracer import Tracer
from .calling import Call, StateForm, grown, masked, nested, state_leaves, storage_types, stored, takes_params
from .stand_in import StandIn
from .step_tape import StepTape


class Traced(NamedTuple):
    """A step, ready for a backend. Its leaves are the state, the inputs, the masks, the params, and `captured`."""

    trace: Any  # What `Backend.execute` takes: the nodes, the outputs and the direction; or their plan.
    captured: list[Any]
    form: StateForm
    gradient_control: str | None = None  # Why the graph's gradient would not be the loop's.


def _run(call: Call, form: StateForm, params: Sequence[Any]) -> tuple[StepTape, list[Tracer], list[Tracer], Any]:
    """The tape, and on it the state, the next state and the mask of valid steps."""
    arguments, tape = call.arguments, StepTape(call.arguments)

    def parts(role: str) -> list[Tracer]:
        forms = enumerate(zip(form.widths, form.types, strict=True))
        return [tape.argument(role, None, (*form.batch, width), dtype, (STATE, at)) for at, (width, dtype) in forms]

    state = parts("state")
    inputs = [
        tape.argument("input", x, (*x.shape[:-2], x.shape[-1]), dtype_name(x.dtype), (INPUTS, at))
        for at, x in enumerate(arguments.inputs)
    ]
    flags = [None if mask is None else tape.input("input", (*mask.shape[:-2], 1), "bool") for mask in call.masks]
    first = [] if call.masks[1] is None else parts("param")

    def param(at: int, leaf: Any) -> StandIn:
        return StandIn(tape, tape.argument("param", leaf, tuple(leaf.shape), dtype_name(leaf.dtype), (PARAMS, at)))

    fixed = [param(at, leaf) if is_array(leaf) else leaf for at, leaf in enumerate(params)]

    def step(state: list[Tracer], inputs: list[Tracer]) -> list[Tracer]:
        h, x = ([StandIn(tape, tracer) for tracer in group] for group in (state, inputs))
        trees = [nested(arguments, STATE, h), nested(arguments, INPUTS, x), nested(arguments, PARAMS, fixed)]
        try:
            result = call.step(*trees) if params or takes_params(call.step) else call.step(*trees[:2])
        except Exception as error:
            raise tape.failure or error  # noqa: B904  The first names the cause best. Dynamo 2.11 cannot read `from`.
        if tape.unused_methods > 0:
            raise NeedsLoop("it tests which methods an array has")
        if not _is_unchanged(trees[2], fixed, arguments.structures[PARAMS]):
            raise NeedsLoop("it changes params")
        leaves = state_leaves(arguments, result)
        following = [tape.read(new.tracer) if isinstance(new, StandIn) else tape.lift(new) for new in leaves]
        tape.check_results(state, following)
        tape.check_finished()
        return following

    return tape, state, masked(step, state, inputs, flags, first), flags[0]


def _is_unchanged(tree: Any, leaves: Sequence[Any], structure: _tree.Structure) -> bool:
    """Whether a container still holds these very leaves."""
    if structure is None:
        return True
    found = _tree.match(structure, tree)
    return found is not None and all(a is b for a, b in zip(found, leaves, strict=True))


def trace_step(call: Call, params: Sequence[Any]) -> Traced:
    """`params` are the leaves of the step's params. The step runs twice if it gives the state another form."""
    form, settled = StateForm.of(call), False
    while True:
        tape, state, following, valid = _run(call, form, params)
        before, form = form, grown(call.arguments, form, following, settled, tape.captured)
        if all(new == old for new, old in zip(form, before, strict=True)):  # Whole, Dynamo 2.12 would fix the sizes.
            break
        settled = True
    outputs = tuple([value.index for value in stored(storage_types(call.arguments, form), state, following, valid)])
    return Traced((tuple(tape.nodes), outputs, call.reverse), tape.captured, form, tape.gradient_control)
