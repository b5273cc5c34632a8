"""The one thing that a backend runs: a small graph, swept over time in each of many independent lanes.

A lane is one channel of one sequence. The graph takes and gives vectors that belong to a single lane,
and each array holds that vector for all `channels` along its last axis. A dense cell has one channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, NamedTuple, cast

from .._arrays import Function
from .._graph.dtypes import ROUNDING
from .._graph.graph import Graph
from .._graph.operations import OPERATIONS, TIED
from .._graph.tape import Tape
from .._graph.tracer import Tracer

# Where element j of channel c lies on an array's last axis:
#   planar: j * channels + c      interleaved: c * width + j      shared by all channels: j
Layout = Literal["planar", "interleaved", "shared"]
# Operands are "state" (..., W), "input" (..., T, W) or "param" (..., W); a param may be a Python number.
# Results are the final "state" (..., W), an "output" (..., T, W), or a "total" over time (..., W).
Role = Literal["state", "input", "param", "output", "total"]

# The two sizes, in slots of one channel, at which the way to run a cell changes:
MAX_CHEAP_SLOTS = 4  # Up to this, a Jacobian fits in registers, and carrying it costs a few times the step.
MAX_SPARSE_SLOTS = 8  # Beyond this a cell is dense: it is run by matrix products, and shot without its Jacobian.


class Port(NamedTuple):
    """One of a program's operands or results."""

    role: Role
    width: int
    dtype: str
    layout: Layout = "planar"
    lag: int = 0  # An input may be read at time t - lag, where lag is 1 or -1.
    edge: int = 0  # The operand that stands in for it, with the same type, where that time does not exist.


class Results(NamedTuple):
    """What a step or a program gives, by role. Flattened, the groups stand in this order."""

    carry: list[Any]
    outputs: list[Any]
    totals: list[Any]

    def flat(self) -> list[Any]:
        return [*self.carry, *self.outputs, *self.totals]


@dataclass(frozen=True)
class Program:
    """The graph's inputs are the `operands` and its outputs the `results`. Both begin with the state."""

    graph: Graph
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    channels: int
    reverse: bool
    keeps_states: bool = False  # Whether its first outputs can stand for its states, in a derivative.
    state: tuple[Port, ...] = field(init=False, compare=False, repr=False)  # The ports of the carry.
    outputs: tuple[Port, ...] = field(init=False, compare=False, repr=False)
    totals: tuple[Port, ...] = field(init=False, compare=False, repr=False)
    slots: int = field(init=False, compare=False, repr=False)  # How many numbers the state has in each channel.
    derived: dict[Any, Any] = field(init=False, compare=False, repr=False, default_factory=dict)

    def __post_init__(self) -> None:
        state = tuple(port for port in self.operands if port.role == "state")
        outputs, totals = (tuple(port for port in self.results if port.role == role) for role in ("output", "total"))
        vars(self).update(state=state, outputs=outputs, totals=totals, slots=sum(port.width for port in state))

    @property
    def direction(self) -> int:
        """The lag at which a step reads the step that is run before it."""
        return -1 if self.reverse else 1

    def extent(self, port: Port) -> int:
        """The length of the last axis of the port's array."""
        return port.width if port.layout == "shared" else port.width * self.channels

    def group(self, values: Sequence[Any]) -> Results:
        """A value for each result, by role. Any further values, such as a status, are left out."""
        carried, stored = len(self.state), len(self.state) + len(self.outputs)
        return Results(list(values[:carried]), list(values[carried:stored]), list(values[stored : len(self.results)]))

    def split_carry(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """A value for each operand, as the carry and the others. Inputs and parameters may come in any order."""
        return list(values[: len(self.state)]), list(values[len(self.state) :])

    def keeping(self, kept: tuple[int, ...]) -> "Program":
        """The program with only these of its results, which must include the carry."""
        return _keeping(self, kept)

    @property
    def has_cheap_jacobian(self) -> bool:
        return self.slots <= MAX_CHEAP_SLOTS

    @property
    def is_dense(self) -> bool:
        return self.slots > MAX_SPARSE_SLOTS

    @property
    def is_affine(self) -> bool:
        """Whether the next state is affine in the state, so that one Newton step solves it, but for rounding."""
        return _dependence(self) == "affine"

    @property
    def is_continuous(self) -> bool:
        """False if the last bit of the state can flip a branch, which no Jacobian would show."""
        return _dependence(self) != "jumps"


def derived(function: Function) -> Function:
    """Caches a function of a program on the program, so that the two live equally long."""

    @wraps(function)
    def cached(program: Program, *args: Any) -> Any:
        key = (function, args)
        if key not in program.derived:
            program.derived[key] = function(program, *args)
        return program.derived[key]

    return cast(Function, cached)


@derived
def _keeping(program: Program, kept: tuple[int, ...]) -> Program:
    graph = Graph(program.graph.nodes, [program.graph.outputs[at] for at in kept])
    return replace(program, graph=graph, results=tuple(program.results[at] for at in kept), keeps_states=False)


@derived
def _dependence(program: Program) -> Literal["affine", "continuous", "jumps"]:
    """How the next state depends on the state. The share at a tie changes no value, so it does not count."""
    values = [node._replace(args=node.args[:2]) if node.op in TIED else node for node in program.graph.nodes]
    graph = Graph(values, program.group(program.graph.outputs).carry)
    moving, affine = graph.dependents(graph.with_role("state")), True
    for node in (graph.nodes[index] for index in moving):
        linearity, moves = OPERATIONS[node.op].linearity, [arg in moving for arg in node.args]
        if linearity == "jumps" or node.dtype not in ROUNDING:  # Such as a cast to integers, or to half precision.
            return "jumps"
        keeps = {"linear": True, "bilinear": not all(moves), "first": not any(moves[1:]), "nonlinear": False}
        affine &= keeps[linearity]
    return "affine" if affine else "continuous"


class Draft:
    """A program being written."""

    def __init__(self, channels: int, reverse: bool = False) -> None:
        self.channels, self.reverse = channels, reverse
        self.tape = Tape()
        self.operands: list[Port] = []
        self.results: list[tuple[Port, Tracer]] = []

    def take(self, port: Port) -> Tracer:
        self.operands.append(port)
        return self.tape.input(port.role, (port.width,), port.dtype)

    def take_all(self, ports: Sequence[Port], moved: int = 0) -> list[Tracer]:
        """Takes another program's operands, which here stand `moved` places later."""
        return [self.take(port._replace(edge=port.edge + moved) if port.lag else port) for port in ports]

    def take_others(self, program: Program) -> list[Tracer]:
        """Takes all of another program's operands but its carry."""
        return self.take_all(program.split_carry(program.operands)[1], len(self.operands) - len(program.state))

    def give(self, role: Role, value: Tracer, layout: Layout = "planar") -> None:
        value = self.tape.xp.reshape(value, (value.size,))
        self.results.append((Port(role, value.size, value.type, layout), value))

    def give_all(self, ports: Sequence[Port], values: Sequence[Tracer]) -> None:
        """Gives values as another program does at these ports."""
        for port, value in zip(ports, values, strict=True):
            self.give(port.role, value, port.layout)

    def finish(self) -> Program:
        results = sorted(self.results, key=lambda result: ("state", "output", "total").index(result[0].role))
        graph = self.tape.finish([value for _, value in results])
        return Program(graph, tuple(self.operands), tuple(port for port, _ in results), self.channels, self.reverse)
