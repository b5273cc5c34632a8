"""The tape of a user's step. It gives each operation the meaning that it has in the caller's library."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._arrays import Array, Shape, dtype_name, is_array, is_compiling, library_name, namespace
from .._errors import NeedsLoop, Untraceable
from .._graph.dtypes import FLOATS, HALVES, ITEMSIZE, ROUNDING, widened
from .._graph.operations import ARITHMETIC, FLOATING, PREDICATES, VIEWS
from .._graph.tape import MAX_NODES, Tape
from .._graph.tracer import Tracer
from .._runtime.registry import semantics_of
from .arguments import Arguments
from .blame import caller
from .number import Number
from .promotion import Operand, Promotion, result_type
from .stand_in import StandInNamespace
from .step_namespace import StepNamespace

_PLAIN = ARITHMETIC | FLOATING  # On floats, these keep the type.
Raised = TypeVar("Raised", bound=Exception)
# Some of a node's memory: the node, and the part that was sliced out of it, as (the sliced node, starts, sizes).
Memory = tuple[int, tuple[int, Shape, Shape] | None]


def _overlap(first: Memory, second: Memory) -> bool:
    (root, one), (other_root, other) = first, second
    if root != other_root or one is None or other is None or one[0] != other[0]:
        return root == other_root
    return all(a < b + n and b < a + m for a, m, b, n in zip(one[1], one[2], other[1], other[2], strict=True))


class StepTape(Tape):
    """Numbers and closed-over arrays become inputs, so that a new value makes the same graph."""

    limit = MAX_NODES
    interns = False  # Planning merges equal nodes. Hashing a shape here would pin it under `torch.compile`.

    def __init__(self, arguments: Arguments, real: str) -> None:
        super().__init__(arguments.backend.xp, real if real in FLOATS else "float32", arguments.backend.device)
        self.xp, self.namespace = StepNamespace(self), StandInNamespace(self)
        self.arguments, self.semantics, self.library_name = arguments, arguments.home.semantics, arguments.library
        self.has_scalars = arguments.library == "numpy"
        self.mode = self.semantics.mode()
        self.arithmetic, self.has_modes = self.mode[1], self.mode[1] is not None
        self.captured: list[Any] = []
        self.seen: list[tuple[Any, Any, Tracer]] = []  # Closed-over arrays, with their fingerprints.
        self.names: dict[int, tuple[int, int]] = {}
        self.weak: set[int] = set()
        self.written: list[Memory] = []
        self.failure: Exception | None = None
        self.gradient_control: str | None = None
        self.unused_methods = 0

    def fail(self, error: Raised) -> Raised:
        """Notes an error for `check_finished`. Where it can, the step runs on, so that it leaves nothing half done."""
        if self.failure is None:
            self.failure = error
            if not is_compiling():
                error.place = caller()  # type: ignore[attr-defined]
        return error

    def check_mode(self) -> None:
        mode = self.semantics.mode()
        if mode != self.mode:
            if mode[1] != self.arithmetic:
                raise Untraceable("it changes the precision of a part of itself")
            self.gradient_control = "it computes with gradients switched off"

    def check_finished(self) -> None:
        """Raises if the step went on after a failure, or if the graph has gone stale since it was recorded."""
        for array, fingerprint, _ in self.seen:
            self._check_unwritten(array, fingerprint)
        if self.failure is not None:
            raise self.failure

    def arrays_have(self, name: str) -> bool:
        return hasattr(self.arguments.example, name)

    # ---- Inputs

    def argument(self, role: str, like: Array, shape: Shape, dtype: str, place: tuple[int, int]) -> Tracer:
        """An input for the array `like`, which is at this place among the arguments."""
        if dtype not in ITEMSIZE:
            raise Untraceable(f"it uses the type {dtype}")
        self.names[len(self.nodes)] = place
        if self.library_name == "jax" and getattr(like, "weak_type", False):
            self.weak.add(len(self.nodes))
        return self.input(role, shape, dtype)

    def origin(self, nodes: set[int]) -> str:
        names = [self.arguments.name(*self.names[index]) for index in sorted(nodes) if index in self.names]
        return f" (from {', '.join(names[:4])})" if names else ""

    def number_kind(self, value: Any) -> type | None:
        return super().number_kind(value.example if isinstance(value, Number) else value)

    def number(self, value: Any, dtype: str) -> Tracer:
        kind = float if dtype in FLOATS else int
        if kind is int and dtype != "bool":
            low, bits = (0, int(dtype[4:])) if dtype[0] == "u" else (-(2 ** (int(dtype[3:]) - 1)), int(dtype[3:]))
            bounds = low, min(low + 2**bits, 2**63)
            if isinstance(value, Number):
                value = value.within(*bounds, dtype)
            elif not bounds[0] <= value < bounds[1]:
                raise Untraceable(f"it combines {value} with {dtype} values")
        self.captured.append(value.map(kind) if isinstance(value, Number) else kind(value))
        return self.input("number", (), dtype)

    def _fingerprint(self, array: Array) -> Any:
        if self.arguments.backend.compiling():  # The compiler sees any write.
            return None
        semantics = semantics_of(library_name(namespace(array)))
        return semantics.fingerprint(array) if semantics.writes_in_place else None

    def _check_unwritten(self, array: Array, fingerprint: Any) -> None:
        if fingerprint is not None and self._fingerprint(array) != fingerprint:
            self.fail(NeedsLoop("it writes to an array after it has computed with it"))

    def capture(self, value: Any) -> Tracer:
        if isinstance(value, Tracer) or not is_array(value):
            return super().capture(value)
        if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
            raise Untraceable(f"it computes with a {type(value).__name__}, whose operators are its own")
        for array, fingerprint, tracer in self.seen:
            if array is value:
                self._check_unwritten(array, fingerprint)
                return tracer
        self.captured.append(array := self._adopted(value))
        tracer = self.argument("param", value, tuple(array.shape), dtype_name(array.dtype), (-1, 0))
        self.seen.append((value, self._fingerprint(value), tracer))
        return tracer

    def _adopted(self, array: Array) -> Array:
        """A closed-over array as one of the backend's. A NumPy constant suits any backend."""
        arguments, backend = self.arguments, self.arguments.backend
        if isinstance(array, np.ndarray) and arguments.library != "numpy":
            return backend.xp.asarray(array, device=backend.device)
        if arguments.converts and library_name(namespace(array)) == backend.capabilities.library:
            return array
        return arguments.admit(array)

    # ---- Types

    def is_weak(self, value: Tracer) -> bool:
        root = self.memory(value)[0]
        op, args = self.nodes[root][:2]
        computed = op != "cast" and value.type != "bool" and len(args) > 0
        return root in self.weak or (computed and all(arg in self.weak for arg in args[-2:]))

    def _described(self, operand: Any) -> Operand:
        if not isinstance(operand, Tracer):
            example = operand.example if isinstance(operand, Number) else operand
            kind = example.dtype.name if isinstance(example, np.generic) else self.number_kind(example).__name__  # type: ignore[union-attr]
            return kind, "number"
        if self.weak and self.is_weak(operand):
            return operand.type, "weak"
        return widened(operand.type), "array" if operand.shape else "no axes"

    def library_type(self, rule: Promotion, operands: Sequence[Operand]) -> tuple[str, bool] | None:
        return result_type(self.library_name, self.arithmetic, rule, tuple(operands))

    def unify(self, operands: Sequence[Any], op: str = "add") -> list[Tracer]:
        dtype, weak = self._plain_type(operands), False
        if dtype is None:
            operands = [x if self.number_kind(x) else self.lift(x) for x in operands]
            if (found := self._promoted(operands, op)) is None:
                return super().unify(operands, op)
            dtype, weak = widened(found[0]), found[1]
        args = [self.cast(x, dtype) if isinstance(x, Tracer) else self.number(x, dtype) for x in operands]
        if weak:
            self.weak.update([arg.index for arg in args])
        return args

    def _promoted(self, operands: Sequence[Any], op: str) -> tuple[str, bool] | None:
        described = [self._described(operand) for operand in operands]
        types = [name for name, _ in described if name != "int"]
        if op in PREDICATES and "uint64" in types and any(name.startswith("int") for name in types):
            raise Untraceable("it compares uint64 values with signed ones")  # NumPy does that in no common type.
        rule: Promotion = "divide" if op == "divide" else "exp" if op in FLOATING or op == "signbit" else "add"
        found = self.library_type(rule, described)
        kinds = {"weak" if name in ("bool", "int", "float") else kind for name, kind in described}
        if found and kinds == {"weak"} and self.weak and self.library_name != "jax":
            return self.real if found[0] in FLOATS else found[0], True  # As arithmetic among Python's numbers.
        return found

    def _plain_type(self, operands: Sequence[Any]) -> str | None:
        """The usual case, on which all libraries agree: one floating type, and perhaps Python numbers."""
        dtype = None
        for operand in operands:
            if type(operand) is Tracer and operand.tape is self:
                own = "float32" if operand.type in HALVES else operand.type
                if own not in FLOATS or dtype not in (None, own) or (self.weak and self.is_weak(operand)):
                    return None
                dtype = own
            elif type(operand) is not float and type(operand) is not int:
                return None
        return dtype

    def operator(self, name: str) -> Callable[[Any, Any], Tracer]:
        """One of Python's, by the name of the standard's function."""
        return getattr(self.xp, name) if name in ("matmul", "pow") else partial(self.elementwise, name)

    def elementwise(self, op: str, *operands: Any) -> Tracer:
        """A short cut for floats of one type, which most operands are. Tracing takes most of a small call's time."""
        first, last = operands[0], operands[-1]
        plain = op in _PLAIN and isinstance(first, Tracer) and isinstance(last, Tracer) and not self.weak
        if plain and first.type == last.type and first.type in ROUNDING and first.tape is self and last.tape is self:
            shape = first.shape if first.shape == last.shape else self.common_shape(op, operands)
            return self.add(op, operands, None, shape, first.type)
        return super().elementwise(op, *operands)

    # ---- Writes

    def memory(self, value: Tracer) -> Memory:
        """What the value may be a view of."""
        index, part = value.index, None
        while self.nodes[index][0] in VIEWS:
            op, (source,), attr, shape = self.nodes[index][:4]
            if op == "slice":
                dense = all(step == 1 for _, step in attr)
                part = (source, tuple([start for start, _ in attr]), shape) if dense else None
            index = source
        return index, part

    def _is_param(self, memory: Memory) -> bool:
        return self.nodes[memory[0]][:3] == ("input", (), "param")

    def read(self, value: Tracer) -> Tracer:
        if self.written and any(_overlap(self.memory(value), each) for each in self.written):
            self.fail(NeedsLoop("it updates an array in place, and reads the result through a view of it"))
        return value

    def write(self, target: Tracer, value: Tracer) -> Tracer:
        """The value as `target` holds it after an update in place."""
        memory = self.memory(target)
        if self._is_param(memory):
            self.fail(NeedsLoop(f"it changes {self.arguments.name(*self.names[memory[0]])} in place"))
        if (value.type in FLOATS) != (target.type in FLOATS) or (value.type == "bool") != (target.type == "bool"):
            raise Untraceable(f"it stores {value.type} values in an array of {target.type}")
        if value.index != target.index:
            self.written.append(memory)
        return self.cast(value, widened(target.type))

    def check_results(self, state: Sequence[Tracer], results: Sequence[Tracer]) -> None:
        """The results are the next step's state. If that is written to, whatever shares its memory changes too."""
        if not any(_overlap(self.memory(part), each) for part in state for each in self.written):
            return
        memories = [self.memory(result) for result in results]
        for at, memory in enumerate(memories):
            if self._is_param(memory) or any(_overlap(memory, other) for other in memories[:at]):
                self.fail(NeedsLoop("it updates its state in place, and returns parts that share memory"))
