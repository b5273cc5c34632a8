"""A program with the method and the sizes to solve it for."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from .._arrays import Array, Shape
from .._errors import LimitError
from .._graph.dtypes import ITEMSIZE
from .._graph.graph import Graph
from .._graph.node import Node
from .._program.channels import MAX_CHANNEL_SLOTS
from .._program.program import Port, Program, derived
from .._program.spans import Span
from .options import BY_NAME, Method

MAX_JACOBIAN_BYTES = 2**29  # Of a dense cell. An iteration holds about a dozen arrays of this size.


class Job(NamedTuple):
    """It is hashable, so that a backend can cache what it works out for one."""

    program: Program
    method: Method
    batch: Shape
    steps: int

    @property
    def span(self) -> Span:
        return Span.whole(self.batch, self.steps)

    def result_types(self) -> list[tuple[Shape, str]]:
        """The shapes and types of what `run` returns: the program's results, and the status."""
        results = [(self.span.result_shape(self.program, port), port.dtype) for port in self.program.results]
        return [*results, ((4,), "float32")]

    def stored_states(self, results: Sequence[Array]) -> list[Array]:
        """What `jvp` and `vjp` need of the results. States that were not kept are computed again."""
        return self.program.group(results).outputs[: len(self.program.state)] if self.program.keeps_states else []

    def check_jacobians(self, steps: int, holder: str, advice: str) -> None:
        """Refuses to hold a dense cell's Jacobians for this many steps, if they are too large."""
        slots, count = self.program.slots, prod(self.batch) * steps
        size = count * slots**2 * ITEMSIZE[self.program.state[0].dtype]
        if slots > MAX_CHANNEL_SLOTS and size > MAX_JACOBIAN_BYTES:
            raise LimitError(
                f"{holder} would hold {count:,} Jacobians of {slots} × {slots}, {size / 2**30:,.1f} GiB; "
                f"the limit is {MAX_JACOBIAN_BYTES / 2**30} GiB. {advice}"
            )

    def encode(self) -> str:
        """The program and the method as text, for an operator that takes only plain values."""
        return _encode(self.program, self.method)

    @staticmethod
    def decode(text: str, batch: Shape, steps: int) -> "Job":
        return Job(*_decode(text), batch, steps)


@derived
def _encode(program: Program, method: Method) -> str:
    fields = (program.operands, program.results, program.channels, program.reverse, program.keeps_states)
    values = [program.graph.nodes, program.graph.outputs, *fields, method.name, asdict(method)]
    return json.dumps(values, separators=(",", ":"), default=lambda subgraph: (subgraph.nodes, subgraph.outputs))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _graph(nodes: Sequence[Any], outputs: Sequence[int]) -> Graph:
    parsed = [Node(*node) for node in nodes]
    return Graph([node._replace(subgraphs=tuple(_graph(*each) for each in node.subgraphs)) for node in parsed], outputs)


@lru_cache(maxsize=1024)
def _decode(text: str) -> tuple[Program, Method]:
    nodes, outputs, operands, results, *fields, name, options = _frozen(json.loads(text))
    ports = (tuple(Port(*port) for port in group) for group in (operands, results))
    return Program(_graph(nodes, outputs), *ports, *fields), replace(BY_NAME[name], **options)  # type: ignore[arg-type]
