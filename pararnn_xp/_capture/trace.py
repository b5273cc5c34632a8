"""Runs the step on stand-ins, and returns the graph that they recorded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arrays import dtype_name, is_array
from .._errors import NeedsLoop
from .._graph.dtypes import widened
from .._graph.tracer import Tracer
from . import trees
from .arguments import INPUTS, PARAMS, STATE
from .calling import Call, StateForm, grown, masked, nested, state_leaves, storage_types, stored
from .stand_in import StandIn
from .step_tape import StepTape


class Traced(NamedTuple):
    """A step, ready for a backend."""

    trace: Any  # What `Backend.execute` takes: the arguments of `plan_trace`, or the plan.
    captured: list[Any]  # The numbers and closed-over arrays that became parameters.
    form: Any  # A `StateForm`, or a `ScanForm`.
    gradient_control: str | None = None  # Why the graph's gradient would not be the loop's.
    reach: Any = None  # If a `Cell` keeps the trace: what must not change for it to hold.


def _run(call: Call, form: StateForm, params: Sequence[Any]) -> tuple[StepTape, list[Tracer], list[Tracer], Any]:
    """The tape, and on it the state, the next state and the mask of valid steps."""
    arguments, tape = call.arguments, StepTape(call.arguments, widened(dtype_name(call.arguments.state[0].dtype)))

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

    fixed = param_stand_ins(tape, params)

    def step(state: list[Tracer], inputs: list[Tracer]) -> list[Tracer]:
        following = tracers_of(tape, state_leaves(arguments, called_on_stand_ins(call, tape, state, inputs, fixed)))
        tape.check_results(state, following)
        tape.check_finished()
        return following

    return tape, state, masked(step, state, inputs, flags, first), flags[0]


def param_stand_ins(tape: StepTape, params: Sequence[Any]) -> list[Any]:
    def param(at: int, leaf: Any) -> StandIn:
        return StandIn(tape, tape.argument("param", leaf, tuple(leaf.shape), dtype_name(leaf.dtype), (PARAMS, at)))

    return [param(at, leaf) if is_array(leaf) else leaf for at, leaf in enumerate(params)]


def called_on_stand_ins(call: Call, tape: StepTape, state: list[Tracer], inputs: list[Tracer], fixed: list[Any]) -> Any:
    """What the step returns. A value with no axes stands for one of NumPy's scalars, as it mostly is in the loop."""
    arguments = call.arguments
    h, x = ([StandIn(tape, tracer, False) for tracer in group] for group in (state, inputs))
    given = [nested(arguments, STATE, h), nested(arguments, INPUTS, x), nested(arguments, PARAMS, fixed)]
    try:
        result = call.step(*given) if fixed or arguments.passes_params(call.step) else call.step(*given[:2])
    except Exception as error:
        # The tape's first failure names the cause best. Dynamo 2.11 cannot read `raise ... from`.
        raise tape.failure or error  # noqa: B904
    if tape.unused_methods > 0:
        raise NeedsLoop("it tests which methods an array has")
    if not _is_unchanged(given[2], fixed, arguments.structures[PARAMS]):
        raise NeedsLoop("it changes params")
    return result


def tracers_of(tape: StepTape, leaves: Sequence[Any]) -> list[Tracer]:
    return [tape.read(leaf.tracer) if isinstance(leaf, StandIn) else tape.lift(leaf) for leaf in leaves]


def _is_unchanged(tree: Any, leaves: Sequence[Any], structure: trees.Structure) -> bool:
    """Whether a container still holds these very leaves."""
    if structure is None:
        return True
    found = trees.match(structure, tree)
    return found is not None and all(a is b for a, b in zip(found, leaves, strict=True))


def trace_step(call: Call, params: Sequence[Any]) -> Traced:
    """`params` are the leaves of the step's params. The step runs twice if it gives the state another form."""
    form, settled = StateForm.of(call), False
    while True:
        tape, state, following, valid = _run(call, form, params)
        before, form = form, grown(call.arguments, form, following, settled, tape.captured)
        # Field by field, since Dynamo 2.12 pins symbolic sizes when it compares named tuples.
        if all(new == old for new, old in zip(form, before, strict=True)):
            break
        settled = True
    results = stored(storage_types(call.arguments, form), state, following, valid)
    outputs = tuple([value.index for value in results.flat()])
    return Traced((tuple(tape.nodes), outputs, call.reverse, False), tape.captured, form, tape.gradient_control)
