"""A traced step as a program, and the way from the step's arguments to the program's operands."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .._arrays import Array, is_number
from .._graph.evaluate import Matmul, evaluate
from .._graph.graph import Graph
from .channels import split_channels
from .program import Program
from .sequences import Source


def _split(graph: Graph, reverse: bool, keeps_states: bool) -> tuple[Graph, Program]:
    prologue, program = split_channels(graph, reverse)
    return prologue, replace(program, keeps_states=keeps_states)


_cached_split = lru_cache(maxsize=256)(_split)


class Plan:
    def __init__(self, graph: Graph, sources: Sequence[Source], reverse: bool, keeps_states: bool = True) -> None:
        """`graph` is the step of one sequence, with an input for each of `sources`."""
        self.sources = sources
        prologue, self.program = (_split if graph.opaque else _cached_split)(graph, reverse, keeps_states)
        # Most operands are arguments as they stand, and never meet the evaluator.
        self.direct = [_argument(prologue, index) for index in prologue.outputs]
        computed = [index for index, at in zip(prologue.outputs, self.direct, strict=True) if at is None]
        self.hoisted = Graph(prologue.nodes, computed)

    def fixed_sizes(self, leaves: Sequence[Any]) -> Iterator[int]:
        """The sizes of the arguments that the plan depends on: not the batch, nor the length."""
        for source in self.sources:
            shape = getattr(leaves[source.leaf], "shape", ())
            yield from shape if source.order is not None else shape[len(shape) - len(source.features) :]

    def operands_from(self, leaves: Collection[int]) -> list[int]:
        """The operands that are computed from any of these arguments."""
        moved = [at for at, source in enumerate(self.sources) if source.leaf in leaves]
        reached, hoisted = self.hoisted.dependents(self.hoisted.inputs[at] for at in moved), iter(self.hoisted.outputs)
        return [at for at, own in enumerate(self.direct) if (next(hoisted) in reached if own is None else own in moved)]

    def direct_sources(self) -> list[Source] | None:
        """Where each operand comes from, if none is computed."""
        return None if self.hoisted.outputs else [self.sources[at] for at in self.direct if at is not None]

    def operands(self, xp: Any, device: Any, project: Matmul, leaves: Sequence[Any]) -> list[Array]:
        arguments = [leaves[s.leaf] if s.order is None else s.arrange(xp, leaves[s.leaf]) for s in self.sources]
        if not self.hoisted.outputs:
            return [arguments[at] for at in self.direct if at is not None]
        timed = [_with_time(xp, array, source) for array, source in zip(arguments, self.sources, strict=True)]
        computed = iter(evaluate(self.hoisted, xp, device, timed, project))
        operands = []
        for at, port in zip(self.direct, self.program.operands, strict=True):
            array = next(computed) if at is None else arguments[at]
            operands.append(array[..., 0, :] if at is None and port.role == "param" and array.ndim > 1 else array)
        return operands


def _argument(prologue: Graph, index: int) -> int | None:
    """Which input a node is, if it is one but for reshaping that changes nothing."""
    shape = prologue.nodes[index].shape
    while prologue.nodes[index].op == "reshape":
        (index,) = prologue.nodes[index].args
    node = prologue.nodes[index]
    is_argument = node.op == "input" and (node.shape == shape or node.attr == "number")
    return prologue.inputs.index(index) if is_argument else None


def _with_time(xp: Any, array: Array, source: Source) -> Array:
    """A parameter that differs across the batch needs a time axis to meet the inputs."""
    if source.timed or is_number(array) or array.ndim == len(source.features):
        return array
    return xp.expand_dims(array, axis=-1 - len(source.features))
