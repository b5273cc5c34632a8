"""A `Cell`'s call, worked out once for a signature of types, shapes and strides, and then only called."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call, is_, itemgetter, methodcaller
from typing import Any

from .._arrays import Array, Shape, dtype_name, is_array, is_number
from .._capture import trees
from .._capture.arguments import STATE
from .._capture.number import values_of
from .._capture.trace import Traced
from .._runtime.backend import Backend
from .._runtime.registry import asked_for, backend_of
from .._runtime.scanning import Scanning
from .._runtime.semantics import Semantics
from .._solvers.job import Job
from .._solvers.options import Method
from .cell import Cell
from .explain import is_explaining
from .problem import CapturedCall, Problem
from .scan_problem import ScanProblem, as_carried


def look_up(cell: Cell, nested: Any, backend: str | None, steps: Any, *options: Any) -> tuple[Any, list[Any], Any]:
    """The cell's executable for these trees and options if it has one; their leaves; and the key to keep one by.

    The key is None where the arguments must be looked at afresh in each call.
    """
    leaves, structure = trees.flatten(nested)
    home = None
    for leaf in leaves:
        if hasattr(leaf, "__dlpack__"):
            home = backend_of(leaf.__class__)
            break
    if home is None or is_explaining() or not (steps is None or type(steps) is int):
        return None, leaves, None
    found: list[Any] = [structure, backend or asked_for(), steps, options, home.semantics.mode()]
    array_types, describe = home.array_types, home.signature
    for leaf in leaves:
        if type(leaf) in array_types:
            found.append(describe(leaf))
        elif type(leaf) is float or is_number(leaf):
            found.append(type(leaf))
        elif type(leaf) is str:
            found.append(leaf)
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
        if (sources := plan.direct_sources()) and all(source.order is None for source in sources):
            places = [places[source.leaf] for source in sources]
            run = backend.executable(job, backend.operands(plan, problem.leaves))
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


def _view(shape: Shape, is_reshape: bool, arrange: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`arrange`, which gives an array of this shape. The array's own method is quicker, where it will do."""
    return methodcaller("reshape", tuple(shape)) if is_reshape else arrange


class ScanExecutable:
    """Takes the leaves of init, xs and params, and gives what `ScanProblem.execute` does. It keeps none of them."""

    def __init__(self, problem: ScanProblem, method: Method, leaves: Sequence[Any]) -> None:
        traced, arguments, backend = problem.captured, problem.arguments, problem.backend
        assert isinstance(traced, Traced)
        self.reach, self.captured, self.form, self.steps = traced.reach, traced.captured, traced.form, problem.steps
        self.scanning, self.parts = Scanning.of(backend, traced.trace, method, problem.steps), len(arguments.state)
        self.structure, self.first_param = trees.flatten(arguments.trees[STATE])[1], self.parts + len(arguments.inputs)
        self.places = [at for at, leaf in enumerate(leaves) if at < self.parts or is_array(leaf)]
        self.places += range(len(leaves), len(leaves) + len(self.captured))
        run = self._direct(problem, leaves) or self._general
        self.run = run if backend.semantics.working_on is Semantics.working_on else partial(_on_device, backend, run)

    def __call__(self, leaves: list[Any]) -> tuple[Any, Any]:
        results = self.run(leaves + values_of(self.captured, leaves[self.first_param :]) if self.captured else leaves)
        return trees.unflatten(self.structure, results), trees.unflatten(self.form.structure, results[self.parts :])

    def _general(self, leaves: Sequence[Any]) -> list[Array]:
        backend, given = self.scanning.backend, [leaves[at] for at in self.places]
        given[: self.parts] = as_carried(backend, given[: self.parts], self.form.carried)
        carry, ys = self.scanning.run(dict(zip(self.scanning.plan.graph.inputs, given, strict=True)), self.steps)
        return as_carried(backend, carry, self.form.final) + ys

    def _direct(self, problem: ScanProblem, leaves: Sequence[Any]) -> Callable[[Sequence[Any]], list[Array]] | None:
        """For a scan that is one job, on views of the arguments."""
        scanning, backend, xp, form = self.scanning, problem.backend, problem.backend.xp, self.form
        part, given = scanning.parts[0], dict(zip(scanning.plan.graph.inputs, problem.leaves, strict=True))
        sources = part.plan and part.plan.direct_sources()
        is_one_job = (
            len(scanning.parts) == 1 and scanning.block(self.steps, backend.capabilities.gradients) == self.steps
        )
        types = [dtype_name(x.dtype) if is_array(x) else name for x, name in zip(leaves, form.carried, strict=False)]
        if not (part.plan and sources and is_one_job and tuple(types) == form.carried == form.final):
            return None
        operands, job = backend.operands(part.plan, [given[at] for at in part.takes]), scanning.job(part, self.steps)
        places = [self.places[scanning.plan.graph.inputs.index(part.takes[source.leaf])] for source in sources]
        makers: list[Any] = []
        for at, source, operand in zip(places, sources, operands, strict=True):
            if at < self.parts and not is_array(leaves[at]):
                makers.append(partial(xp.full, operand.shape, dtype=operand.dtype, device=backend.device))
            elif is_array(operand):
                is_reshape = source.order is None or list(source.order) == sorted(source.order)
                makers.append(_view(operand.shape, is_reshape, partial(source.arrange, xp)))
            else:
                makers.append(type(operand))
        placers = [
            _view((*[self.steps] * each.timed, *node.shape), each.key is each.order is None, partial(each.apply, xp))
            for each, node in zip(part.placements, part.graph.results, strict=True)
        ]
        run = backend.executable(job, operands)
        return lambda leaves: list(map(call, placers, run(list(map(call, makers, map(leaves.__getitem__, places))))))
