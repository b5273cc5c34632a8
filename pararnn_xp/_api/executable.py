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
from .._runtime.registry import backend_of
from .._runtime.semantics import Semantics
from .._solvers.job import Job
from .._solvers.options import Method
from .problem import Problem


def signature_of(leaves: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that is decided by the leaves of h0, xs and params. None if they must be looked at afresh in each call."""
    home = backend_of(leaves[0].__class__) if leaves else None
    if home is None:
        return None
    found: list[Any] = [home.semantics.mode()]
    array_types, describe = home.array_types, home.signature
    for leaf in leaves:
        if type(leaf) in array_types:
            found.append(describe(leaf))
        elif leaf is None or type(leaf) is str or is_number(leaf):
            found.append(type(leaf) if is_number(leaf) else leaf)
        else:
            return None
    return tuple(found)


class Executable:
    """Takes the leaves of h0, xs and params, and gives what `Problem.execute` does. It keeps none of the arrays."""

    @staticmethod
    def suits(problem: Problem, leaves: Sequence[Any]) -> bool:
        """Whether the trace was kept, and the arrays went to it just as they were given."""
        traced, arrays = problem.captured, filter(is_array, leaves)
        kept = isinstance(traced, Traced) and traced.reach is not None and not traced.gradient_control
        return kept and problem.arguments.kind is problem.arguments.home and all(map(is_, arrays, problem.leaves))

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
