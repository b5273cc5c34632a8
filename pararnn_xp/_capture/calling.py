"""What the trace and the loop share: how the step is called, and what it may return."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._arrays import Array, Shape, broadcast_shapes, cast, dtype_name, is_array, namespace
from .._errors import InputError
from .._graph.dtypes import FLOATS, HALVES, promote, widened
from .._program.program import Results
from . import trees
from .arguments import STATE, Arguments

Step = Callable[..., Any]


class Convention(NamedTuple):
    """What differs between `solve` and `scan`, for capture."""

    trace: Callable[..., Any]  # From a call and the leaves of its params to a `Traced`.
    loop: Callable[..., Any]  # From a call to its `PlainLoop`.


class Call(NamedTuple):
    """A step with its checked arguments."""

    step: Step
    arguments: Arguments
    batch: Shape  # What the arguments broadcast to.
    steps: int
    masks: Sequence[Array | None]  # Which steps count, and which start from h0.
    reverse: bool
    convention: Convention

    def unconverted(self) -> "Call":
        """The same call on the caller's own arrays, where a backend for another library was chosen."""
        arguments = self.arguments.again(self.arguments.home_name)
        return self._replace(arguments=arguments, masks=arguments.masks(self.steps, self.reverse))


class Operands(NamedTuple):
    """The values that a traced step takes, by role. Flattened, they are its graph's inputs, in order."""

    carry: list[Array]
    inputs: list[Array]  # Those of `xs`, and then the masks.
    parameters: list[Any]  # With resets, the first state; the arrays in `params`; and what the step closed over.

    def flat(self) -> list[Any]:
        return [*self.carry, *self.inputs, *self.parameters]


class StateForm(NamedTuple):
    """The shapes and types in which the state's parts are carried."""

    batch: Shape
    widths: tuple[int, ...]
    types: tuple[str, ...]

    @staticmethod
    def of(call: Call) -> "StateForm":
        state = call.arguments.state
        types = tuple([widened(dtype_name(part.dtype)) for part in state])
        return StateForm(call.batch, tuple([part.shape[-1] for part in state]), types)


def nested(arguments: Arguments, group: int, leaves: Sequence[Any]) -> Any:
    structure = arguments.structures[group]
    return trees.unflatten(structure, leaves) if leaves or structure else None


def state_leaves(arguments: Arguments, result: Any) -> list[Any]:
    """What the step returned, in the order of the state's parts."""
    leaves = trees.match(arguments.structures[STATE], result)
    if leaves is None or not all(is_array(leaf) for leaf in leaves):
        found, structure = trees.flatten(result)
        paths = trees.paths(structure, "result")
        parts = [f"{path} ({type(leaf).__name__})" for path, leaf in zip(paths, found, strict=True)]
        wanted = ", ".join(trees.paths(arguments.structures[STATE], "h0"))
        is_pair = isinstance(result, tuple) and len(result) == 2 and trees.match(arguments.structures[STATE], result[0])
        advice = " For a step that returns `(carry, y)`, use `px.scan`." if is_pair else ""
        raise InputError(
            f"The step must return arrays nested as in {wanted}, but it returned {', '.join(parts)}.{advice}"
        )
    return leaves


def _may_widen(before: str, after: str, others: Sequence[Any]) -> bool:
    """Whether the state can follow the library to a wider type, as integers and NumPy's scalars lead it to.

    A float64 array beside a float32 state is more likely a mistake.
    """
    if (before, after) == ("float32", "float64"):
        return not any(is_array(value) and dtype_name(value.dtype) == after for value in others)
    return "int" in before and "int" in after and promote(before, after) == after


def grown(
    arguments: Arguments, form: StateForm, results: Sequence[Array], settled: bool, captured: Sequence[Any] = ()
) -> StateForm:
    """The form that the step's results give the state. Only the first step may change it, before it has `settled`."""
    batch, widths, types = form.batch, list(form.widths), list(form.types)
    for at, result in enumerate(results):
        shape, own = tuple(result.shape), (*form.batch, widths[at])
        common = broadcast_shapes(batch, shape[:-1])
        widens = widths[at] == 1 and len(shape) >= len(own) and shape[-1] > 0
        fits = common is not None and (widens or shape[-1:] == own[-1:])
        if common is None or not fits or (settled and (common, shape[-1]) != (batch, widths[at])):
            raise InputError(f"The step turns the shape of {arguments.name(STATE, at)} from {own} into {shape}.")
        batch, widths[at] = common, shape[-1]
        given, found = widened(dtype_name(arguments.state[at].dtype)), widened(dtype_name(result.dtype))
        if found not in (given, types[at]):
            if settled or not _may_widen(types[at], found, [*arguments.inputs, *arguments.params, *captured]):
                raise InputError(
                    f"The step turns the type of {arguments.name(STATE, at)} from {types[at]} into "
                    f"{dtype_name(result.dtype)}. Give h0, xs and params one floating type."
                )
            # All the floating parts widen together, so that the methods that need one type still apply.
            types = [found if i == at or (t == types[at] and t in FLOATS) else t for i, t in enumerate(types)]
    return StateForm(batch, tuple(widths), tuple(types))


def final_types(arguments: Arguments, form: StateForm) -> list[str]:
    """The type of each part of `final`. A floating part keeps that of h0, however it was carried."""
    given = [widened(dtype_name(leaf.dtype)) for leaf in arguments.state]
    return [own if own in FLOATS else carried for own, carried in zip(given, form.types, strict=True)]


def storage_types(arguments: Arguments, form: StateForm) -> list[str]:
    """The type of each part's `states`: half where the inputs are, though the state is carried in float32."""
    given = [dtype for dtype in [dtype_name(leaf.dtype) for leaf in arguments.inputs] if dtype in FLOATS]
    types = [dtype_name(leaf.dtype) for leaf in arguments.state]
    if given:
        half = given[0] if given[0] in HALVES and all(dtype == given[0] for dtype in given) else "float32"
        types = [half if widened(dtype) == "float32" else dtype for dtype in types]
    return [own if own in FLOATS else carried for own, carried in zip(types, form.types, strict=True)]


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


def stored(types: Sequence[str], state: list[Array], following: list[Array], valid: Array | None) -> Results:
    """A step's results. Its outputs are what goes into `states`, in these types."""
    xp = namespace(state[0])
    following = [cast(xp, new, dtype_name(h.dtype)) for new, h in zip(following, state, strict=True)]
    shown = following = [
        new if new.shape == h.shape else xp.broadcast_to(new, h.shape) for new, h in zip(following, state, strict=True)
    ]
    if valid is not None:
        shown = [xp.where(valid, new, xp.zeros_like(new)) for new in following]
        following = [xp.where(valid, new, h) for new, h in zip(following, state, strict=True)]
    return Results(following, [cast(xp, new, dtype) for new, dtype in zip(shown, types, strict=True)], [])
