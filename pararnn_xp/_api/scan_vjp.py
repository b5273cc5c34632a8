"""`scan_vjp`: a scan with its gradient, for libraries that have no autodiff."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from .._arrays import Array, broadcast_shapes, dtype_name, dtype_named, is_array, is_number
from .._capture import trees
from .._capture.arguments import INPUTS, PARAMS, STATE
from .._capture.calling import Step, nested
from .._capture.capture import Untraced
from .._capture.scan_step import trace_scan
from .._capture.trace import Traced
from .._errors import InputError, TraceError
from .._graph.dtypes import FLOATS
from .._runtime.scan_gradient import ScanGradient
from .._runtime.scanning import Scanning
from .._solvers.options import Method, as_method
from .explain import report
from .scan_problem import ScanProblem, as_carried


class _GradientProblem(ScanProblem):
    """Each float in params is traced as an array with no axes, so that it has a gradient like any other."""

    def __init__(self, step: Step, nested: Any, backend: str | None, reverse: bool, steps: Any) -> None:
        leaves, structure = trees.flatten(nested[PARAMS])
        self.is_number = [isinstance(leaf, float | np.floating) for leaf in leaves]
        weak = tuple(at for at, leaf in enumerate(leaves) if type(leaf) is float)
        leaves = [np.asarray(leaf) if flag else leaf for leaf, flag in zip(leaves, self.is_number, strict=True)]
        nested = *nested[:PARAMS], trees.unflatten(structure, leaves)
        super().__init__(step, nested, backend, reverse, steps, _with_weak_params(weak))

    @staticmethod
    def opens_params(step: Step) -> bool:
        return True


@cache
def _with_weak_params(places: tuple[int, ...]) -> Callable[..., Traced]:
    """The same function for the same places, since it is a part of a `Cell`'s signature."""
    return partial(trace_scan, weak_params=places)


def _seeds(problem: ScanProblem, name: str, given: Any, like: Any, arrays: Sequence[Array]) -> list[Any]:
    """The leaves of a cotangent, for the `arrays` that the caller got nested as in `like`."""
    (_, structure), xp, seeds = trees.flatten(like), problem.backend.xp, []
    if (leaves := trees.match(structure, given, lenient=True)) is None:
        raise InputError(f"{name} must be nested as in {', '.join(trees.paths(structure, name[2:]))}, or be None.")
    for path, leaf, array in zip(trees.paths(structure, name), leaves, arrays, strict=True):
        if leaf is not None and not is_number(leaf):
            leaf = problem.arguments.admit(leaf if is_array(leaf) else np.asarray(leaf))
            if broadcast_shapes(leaf.shape, array.shape) != tuple(array.shape):
                raise InputError(f"{path} has the shape {tuple(leaf.shape)}, but needs {tuple(array.shape)}.")
        if leaf is not None and (dtype := dtype_name(array.dtype)) in FLOATS:
            (seed,) = as_carried(problem.backend, [leaf], [dtype])
            seeds.append(seed if seed.shape == array.shape else xp.broadcast_to(seed, array.shape))
        else:
            seeds.append(None)
    return seeds


def scan_vjp(
    f: Callable[..., Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    params: Any = None,
    method: str | Method = "auto",
    backend: str | None = None,
) -> tuple[tuple[Any, Any], Callable[[Any, Any], tuple[Any, Any, Any]]]:
    """`scan`'s results, and `pull_back(d_carry, d_ys)`, which gives `(d_init, d_xs, d_params)`.

    Each cotangent is nested as what it belongs to. In those that `pull_back` takes, None stands for zeros at any
    level, and a number for an array that is full of it. It gives None for a leaf that is not floating, and a number
    for a number in `params`. The arguments must not be written to before it is called.
    """
    problem, options = _GradientProblem(f, (init, xs, params), backend, reverse, length), as_method(method)
    arguments, traced = problem.arguments, problem.captured
    if isinstance(traced, Untraced) or traced.gradient_control:
        why = f"{traced.reason} ({traced.place})" if isinstance(traced, Untraced) else traced.gradient_control
        raise TraceError(
            f"scan_vjp needs a step that can be traced, but {why}. torch and JAX can differentiate `scan`."
        )
    report(problem, options)
    problem.check_outputs_fit()
    given, plan = arguments.state + arguments.inputs + arguments.params, traced.trace
    carried_or_array = [at for at, leaf in enumerate(given) if at < len(arguments.state) or is_array(leaf)]
    places = dict(zip(carried_or_array, plan.graph.inputs, strict=False))
    with problem.working():
        values = dict(zip(plan.graph.inputs, problem.leaves, strict=True))
        gradient = ScanGradient(
            Scanning.of(problem.backend, plan, options, problem.steps), values, problem.steps, places.values()
        )
        results = problem.restored(gradient.carry, gradient.ys)

    def cotangent(found: dict[int, Any], at: int) -> Any:
        if (
            at not in places
            or (dtype := dtype_name(getattr(given[at], "dtype", values[places[at]].dtype))) not in FLOATS
        ):
            return None
        xp, value = problem.backend.xp, found.get(places[at])
        value = xp.zeros_like(values[places[at]]) if value is None else value
        return arguments.restore(xp.astype(value, dtype_named(xp, dtype), copy=True))  # It may be a view of a seed.

    def pull_back(d_carry: Any, d_ys: Any) -> tuple[Any, Any, Any]:
        with problem.working():
            of_carry = _seeds(problem, "d_carry", d_carry, results[0], gradient.carry)
            found = gradient.pull_back(of_carry, _seeds(problem, "d_ys", d_ys, results[1], gradient.ys))
            leaves = iter([cotangent(found, at) for at in range(len(given))])
        d_init, d_xs, d_params = ([next(leaves) for _ in group] for group in arguments.groups[: PARAMS + 1])
        d_params = [float(leaf) if flag else leaf for leaf, flag in zip(d_params, problem.is_number, strict=True)]
        return nested(arguments, STATE, d_init), nested(arguments, INPUTS, d_xs), nested(arguments, PARAMS, d_params)

    return results, pull_back
