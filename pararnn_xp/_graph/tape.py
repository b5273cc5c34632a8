"""Records operations on tracers as nodes. `torch.compile` reads this code, so it keeps to simple Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Shape, broadcast_shapes, is_number
from .._errors import InputError, LimitError, Untraceable
from .dtypes import FLOATS, HALVES, ITEMSIZE, promote, widened
from .graph import Graph, ancestors
from .namespace import Namespace
from .node import Node
from .operations import ARITHMETIC, BITWISE, FLOATING, FUNCTIONS, PREDICATES, ROUNDINGS
from .tracer import Tracer

MAX_NODES = 20_000


class Tape:
    """A graph under construction, in which equal nodes are one node and Python numbers are constants."""

    limit = 20 * MAX_NODES  # What the library derives from a step is larger than the step.
    interns = True

    def __init__(self, library: Any = np, real: str = "float32", device: Any = None) -> None:
        self.library = library  # Supplies data types, and arrays that the step creates.
        self.real = real  # The type of arithmetic on integers that needs a float.
        self.device = device
        self.nodes: list[tuple[Any, ...]] = []
        self.known: dict[tuple[Any, ...], int] = {}
        self.xp = Namespace(self)

    def add(self, op: str, args: Sequence[Tracer], attr: Any, shape: Shape, dtype: str, subgraphs: Any = ()) -> Tracer:
        node = (op, tuple([arg.index for arg in args]), attr, shape, dtype, subgraphs)
        index = self.known.setdefault(node, len(self.nodes)) if self.interns else len(self.nodes)
        if index == len(self.nodes):
            self.nodes.append(node)
            if index >= self.limit:
                raise LimitError(f"The step's graph has more than {self.limit:,} operations, the limit.")
        return Tracer(self, index, shape, dtype)

    def input(self, role: str, shape: Shape, dtype: str) -> Tracer:
        self.nodes.append(("input", (), role, shape, dtype, ()))
        return Tracer(self, len(self.nodes) - 1, shape, dtype)

    def constant(self, value: Any, dtype: str, shape: Shape = ()) -> Tracer:
        kind = float if dtype in FLOATS else bool if dtype == "bool" else int
        return self.add("const", (), kind(value), shape, dtype)

    def number(self, value: Any, dtype: str) -> Tracer:
        return self.constant(value, dtype)

    def capture(self, value: Any) -> Tracer:
        raise Untraceable(f"it computes with a {type(value).__name__}")

    def finish(self, outputs: Sequence[Tracer]) -> Graph:
        return Graph(self.nodes, [output.index for output in outputs])

    def copy(self, node: Node, args: Sequence[Tracer]) -> Tracer:
        return self.add(node.op, args, node.attr, node.shape, node.dtype, node.subgraphs)

    def inputs_of(self, graph: Graph) -> list[Tracer]:
        """New inputs like the graph's."""
        return [self.input(node.attr, node.shape, node.dtype) for node in graph.arguments]

    def inline(self, graph: Graph, inputs: Sequence[Tracer]) -> list[Tracer]:
        values = graph.fold(inputs, self.copy)
        return [values[index] for index in graph.outputs]

    def number_kind(self, value: Any) -> type | None:
        """bool, int or float for a number, which takes the type of the array that it meets."""
        if not is_number(value):
            return None
        if isinstance(value, (bool, np.bool_)):
            return bool
        return int if isinstance(value, (int, np.integer)) else float

    def lift(self, value: Any) -> Tracer:
        if isinstance(value, Tracer) and value.tape is self:
            return value
        if self.number_kind(value) is None:
            return self.capture(value)
        return self.unify([value])[0]

    def cast(self, value: Tracer, dtype: str) -> Tracer:
        if value.type == dtype:
            return value
        if dtype not in ITEMSIZE:
            raise Untraceable(f"it uses the type {dtype}")
        if "float32" not in (value.type, dtype) and (value.type in HALVES or dtype in HALVES):
            value = self.cast(value, "float32")  # So that a target needs one conversion each way.
        return self.add("cast", (value,), None, value.shape, dtype)

    def unify(self, operands: Sequence[Any], op: str = "add") -> list[Tracer]:
        """The operands as tracers of the one type that `op` is done in."""
        dtype, lifted = "bool", []
        floating, integral = op in FLOATING or op == "signbit", False
        for operand in operands:
            kind = None if isinstance(operand, Tracer) else self.number_kind(operand)
            if kind is None:
                operand = self.lift(operand)
                dtype = promote(dtype, operand.type)
            floating, integral = floating or kind is float, integral or kind is int
            lifted.append(operand)
        if floating and dtype not in FLOATS:
            dtype = self.real
        dtype = "int32" if integral and dtype == "bool" else widened(dtype)
        return [self.cast(x, dtype) if isinstance(x, Tracer) else self.number(x, dtype) for x in lifted]

    def elementwise(self, op: str, *operands: Any) -> Tracer:
        if op not in FUNCTIONS:
            raise KeyError(op)
        args = self.unify(operands, op)
        dtype = args[0].type
        if dtype not in FLOATS:
            if op in ROUNDINGS:
                return args[0]
            if op == "pow" or (dtype == "bool" and op in ARITHMETIC):
                raise Untraceable(f"it calls {op} on {dtype} values")
        elif op in BITWISE:
            raise Untraceable(f"it calls {op} on {dtype} values")
        return self.add(op, args, None, self.common_shape(op, args), "bool" if op in PREDICATES else dtype)

    def instruction(self, name: str, *operands: Any) -> Tracer:
        """An operation of a kernel's target, on scalars of one type. Only that target's printer knows it."""
        args = self.unify(operands)
        return self.add(name, args, None, (), args[0].type)

    def common_shape(self, op: str, args: Sequence[Tracer]) -> Shape:
        shape = args[0].shape
        for arg in args[1:]:
            if arg.shape != shape:
                common = broadcast_shapes(shape, arg.shape)
                if common is None:
                    raise self.mismatch(op, args)
                shape = common
        return shape

    def mismatch(self, op: str, args: Sequence[Tracer]) -> InputError:
        described = [f"{arg.shape}{self.origin(ancestors(self.nodes, [arg.index]))}" for arg in args]
        return InputError(f"In the step, {op} cannot combine the shapes {' and '.join(described)}.")

    def origin(self, nodes: set[int]) -> str:
        """Names the arguments among these nodes, for a message."""
        return ""
