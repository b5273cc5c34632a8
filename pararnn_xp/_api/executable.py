"""A `Cell`'s call, worked out once for a signature of types, shapes and strides, and then only called."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_, itemgetter
from typing import Any

from .._arrays import Array, is_array, is_number
from .._capture import trees
from .._capture.arguments import STATE
from .._capture.number import values_of
from .._capture.trace import Traced
from .._runtime.backend import Backend
from .._runtime.registry import asked_for, backend_of
from .._runtime.semantics import Semantics
from .._solvers.job import Job
from .._solvers.options import Method
from .cell import Cell
from .explain import is_explaining
from .problem import CapturedCall, Problem


def look_up(cell: Cell, nested: Any, backend: str | None, steps: Any, *options: Any) -> tuple[Any, list[Any], Any]:
    """The cell's executable for these trees and options if it has one; their leaves; and the key to keep one by.

    The key is None where the arguments must be looked at afresh in each call.
    """
    leaves, structure = trees.flatten(nested)
    home = next((backend_of(leaf.__class__) for leaf in leaves if hasattr(leaf, "__dlpack__")), None)
    if home is None or is_explaining() or not (steps is None or type(steps) is int):
        return None, leaves, None
    found: list[Any] = [structure, backend or asked_for(), steps, options, home.semantics.mode()]
    array_types, describe = home.array_types, home.signature
    for leaf in leaves:
        if type(leaf) in array_types:
            found.append(describe(leaf))
        elif type(leaf) is str or is_number(leaf):
            found.append(leaf if type(leaf) is str else type(leaf))
        else:
            return None, leaves, None
    executable = cell.executables.get(key := tuple(found))
    return None if executable is None or executable.reach.changed(waits=False) else executable, leaves, key


def is_repeatable(problem: CapturedCall, leaves: Sequence[Any]) -> bool:
    """Whether the trace was kept, and the arguments needed no conversion."""
    traced, arguments = problem.captured, problem.arguments
    kept = isinstance(traced, Traced) and traced.reach is not None and not traced.gradient_control
    given = arguments.state + arguments.inputs + arguments.params
    return kept and arguments.kind is arguments.home and all(map(is_, leaves, given))


class Executable:
    """Takes the leaves of h0, xs and params, and gives what `Problem.execute` does. It keeps none of the arrays."""

    def __init__(self, problem: Problem, method: Method, leaves: Sequence[Any]) -> None:
        traced, backend, plan = problem.captured, problem.backend, problem.plan(method.name)
        assert isinstance(traced, Traced)
        self.reach, self.captured, self.structure = traced.reach, traced.captured, problem.arguments.structures[STATE]
        self.parts, self.first_param = len(plan.program.state), len(leaves) - len(problem.arguments.params)
        job = Job(plan.program, method, problem.batch, problem.steps)
        places = [at for at, leaf in enumerate(leaves) if is_array(leaf)]
        places += range(len(leaves), len(leaves) + len(self.captured))
        if (direct := plan.direct_leaves()) is not None:
            places, run = [places[at] for at in direct], backend.executable(job, backend.operands(plan, problem.leaves))
        else:
            run = lambda values: backend.run(job, backend.operands(plan, values))  # noqa: E731
        self.pick = itemgetter(*places) if len(places) > 1 else lambda values: [values[places[0]]]
        self.run = run if backend.semantics.working_on is Semantics.working_on else partial(_on_device, backend, run)

    def __call__(self, leaves: list[Any]) -> tuple[Any, Any, Array]:
        if self.captured:
            leaves = leaves + values_of(self.captured, leaves[self.first_param :])
        results, structure = self.run(self.pick(leaves)), self.structure
        return trees.unflatten(structure, results[self.parts : -1]), trees.unflatten(structure, results), results[-1]


def _on_device(backend: Backend, run: Callable[..., list[Array]], values: Sequence[Any]) -> list[Array]:
    with backend.semantics.working_on(backend.device):
        return run(values)
