"""The one thing that a backend runs: a small graph, swept over time in each of many independent lanes.

A lane is one channel of one sequence. The graph takes and gives vectors that belong to a single lane,
and each array holds that vector for all `channels` along its last axis. A dense cell has one channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal, NamedTuple, cast

from .._arrays import Array, Function
from .._graph.ir import Graph
from .._graph.tape import Tape
from .._graph.tracer import Tracer

# Where element j of channel c lies on an array's last axis:
#   planar: j * channels + c      interleaved: c * width + j      shared by all channels: j
Layout = Literal["planar", "interleaved", "shared"]
# Operands are "state" (..., W), "input" (..., T, W) or "param" (..., W); a param may be a Python number.
# Results are the final "state" (..., W), an "output" (..., T, W), or a "total" over time (..., W).
Role = Literal["state", "input", "param", "output", "total"]

SMALL_SLOTS = 8  # A cell with more slots in a channel is run, and shot, as a dense one.


class Port(NamedTuple):
    """One of a program's operands or results."""

    role: Role
    width: int
    dtype: str
    layout: Layout = "planar"
    lag: int = 0  # An input may be read at time t - lag, where lag is 1 or -1.
    edge: int = 0  # The operand that stands in for it, with the same type, where that time does not exist.


@dataclass(frozen=True)
class Program:
    """The graph's inputs are the `operands` and its outputs the `results`. Both begin with the state."""

    graph: Graph
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    channels: int
    reverse: bool
    keeps_states: bool = False  # Whether its first outputs can stand for its states, in a derivative.
    state: tuple[Port, ...] = field(init=False, compare=False, repr=False)
    slots: int = field(init=False, compare=False, repr=False)  # How many numbers the state has in each channel.
    derived: dict[Any, Any] = field(init=False, compare=False, repr=False, default_factory=dict)

    def __post_init__(self) -> None:
        state = tuple(port for port in self.operands if port.role == "state")
        vars(self).update(state=state, slots=sum(port.width for port in state))

    def extent(self, port: Port) -> int:
        """The length of the last axis of the port's array."""
        return port.width if port.layout == "shared" else port.width * self.channels

    def pick(self, values: Sequence[Any], role: Role) -> list[Any]:
        """Those of the results' `values` that have this role."""
        return [value for value, port in zip(values, self.results, strict=True) if port.role == role]


def derived(function: Function) -> Function:
    """Caches a function of a program on the program, so that the two live equally long."""

    @wraps(function)
    def cached(program: Program, *args: Any) -> Any:
        key = (function, args)
        if key not in program.derived:
            program.derived[key] = function(program, *args)
        return program.derived[key]

    return cast(Function, cached)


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

    def give(self, role: Role, value: Tracer, layout: Layout = "planar") -> None:
        value = self.tape.xp.reshape(value, (value.size,))
        self.results.append((Port(role, value.size, value.type, layout), value))

    def finish(self) -> Program:
        results = sorted(self.results, key=lambda result: ("state", "output", "total").index(result[0].role))
        graph = self.tape.finish([value for _, value in results])
        return Program(graph, tuple(self.operands), tuple(port for port, _ in results), self.channels, self.reverse)


def unfold(xp: Any, array: Array, port: Port) -> Array:
    """(..., W) as (..., channels, width). A shared operand has one channel, which broadcasts."""
    lead, channels = tuple(array.shape[:-1]), array.shape[-1] // port.width
    if port.layout == "planar" and port.width > 1 and channels > 1:
        return xp.matrix_transpose(xp.reshape(array, (*lead, port.width, channels)))
    return xp.reshape(array, (*lead, channels, port.width))


def fold(xp: Any, array: Array, layout: Layout = "planar") -> Array:
    """The inverse of `unfold`."""
    shape = (*array.shape[:-2], array.shape[-2] * array.shape[-1])
    return xp.reshape(xp.matrix_transpose(array) if layout == "planar" else array, shape)


def pack(xp: Any, program: Program, parts: Sequence[Array], layout: Layout = "planar") -> Array:
    """The parts of a state, whose leading axes are equal, as one array."""
    lanes = [unfold(xp, part, port) for part, port in zip(parts, program.state, strict=True)]
    return fold(xp, lanes[0] if len(lanes) == 1 else xp.concat(lanes, axis=-1), layout)


def unpack(xp: Any, program: Program, packed: Array, layout: Layout = "planar") -> list[Array]:
    """The inverse of `pack`."""
    lanes = unfold(xp, packed, Port("state", program.slots, "", layout))
    return [fold(xp, part, port.layout) for part, port in zip(split(program, lanes), program.state, strict=True)]


def split(program: Program, slots: Array) -> list[Array]:
    """A lane's slots, (..., K), as the parts of the state."""
    parts, start = [], 0
    for port in program.state:
        parts.append(slots[..., start : start + port.width])
        start += port.width
    return parts
