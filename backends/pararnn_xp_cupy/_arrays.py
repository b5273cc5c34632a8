"""How a kernel finds its operands and results in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pararnn_xp.plugin import ITEMSIZE, Form, Port, Program, stage

WARP = 32
TIMED = ("input", "output")


def with_guess(program: Program, operands: int) -> Program:
    """The program with this many operands, for its ports alone. Those beyond its own are a guess at the states."""
    guess = [port._replace(role="input") for port in program.state]
    return replace(program, operands=(*program.operands, *guess)[:operands])


class Signature(NamedTuple):
    """All that a kernel's source depends on, besides its program."""

    kernel: str
    storage: tuple[str, ...]  # The type of each operand in memory, those of a guess included.
    numbers: tuple[bool, ...]  # Whether each is a Python number.
    packed: tuple[bool, ...]  # For the operands and then the results, whether the strides can be compiled in.
    rank: int

    @staticmethod
    def of(kernel: str, program: Program, forms: Sequence[Form], steps: int, rank: int) -> "Signature":
        """`forms` are those of the operands, any guess and the results, in sequences of `steps` steps."""
        operands = forms[: len(forms) - len(program.results)]
        ports = (*with_guess(program, len(operands)).operands, *program.results)
        # Constant strides would not speed up a narrow cell, and without them all widths can share one kernel.
        widths = [program.channels, *(port.width for port in ports if port.role == "param")]
        wide = max(widths) >= WARP or stage(program) is not None
        packed = (wide and _is_packed(program, *each, steps) for each in zip(ports, forms, strict=True))
        storage, numbers = tuple(form.dtype for form in operands), tuple(form.shape is None for form in operands)
        return Signature(kernel, storage, numbers, tuple(packed), rank)


def _is_packed(program: Program, port: Port, form: Form, steps: int) -> bool:
    """Whether one sequence's part of the array is contiguous. No batch size or length changes its strides then."""
    size, extent = ITEMSIZE[form.dtype], program.extent(port)
    if not form.shape or form.shape[-1] != extent or (extent > 1 and form.strides[-1] != size):
        return False
    return port.role not in TIMED or steps <= 1 or (form.shape[-2] == steps and form.strides[-2] == extent * size)


class Arrays:
    """Prints accesses to a kernel's operands and results."""

    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.ports = ports = (*with_guess(program, len(signature.storage)).operands, *program.results)
        self.dtypes = (*signature.storage, *(port.dtype for port in program.results))
        self.in_memory = [at for at in range(len(ports)) if at >= len(signature.numbers) or not signature.numbers[at]]

    def sizes(self) -> str:
        return f"RANK = {self.signature.rank}, ARRAYS = {len(self.in_memory)}, WORDS = {len(self.ports)}"

    def _access(self, array: int) -> str:
        return f"layout.arrays[{self.in_memory.index(array)}]"

    def strides(self, array: int) -> tuple[str, str]:
        """Of a column and of a step. Constant ones become part of a load's instruction, and cost nothing."""
        if not self.signature.packed[array]:
            return f"{self._access(array)}.column", f"{self._access(array)}.time"
        program, port, size = self.program, self.ports[array], ITEMSIZE[self.dtypes[array]]
        column, time = size * (program.channels if port.layout == "planar" else 1), size * program.extent(port)
        return f"{column}LL", f"{-time if program.reverse else time}LL"

    def located(self) -> list[str]:
        """Statements that find this lane in each array."""
        return [f"at{array} = place.in(words.at[{array}], {self._access(array)});" for array in self.in_memory]

    def address(self, array: int, column: int | str) -> str:
        """Of a column, at the step `t` if the array has an axis of time."""
        across, along = self.strides(array)
        return f"at{array}{f' + t * {along}' * (self.ports[array].role in TIMED)} + ({column}) * {across}"

    def value(self, kind: str, array: int, column: int | str, may_be_edge: str = "true") -> str:
        """What is at that address, or the number itself. A result's can be assigned to."""
        if array not in self.in_memory:
            bits = f"reinterpret_cast<Index>(words.at[{array}])"
            return f"__longlong_as_double({bits})" if kind == "double" else bits
        port, access = self.ports[array], self._access(array)
        own = f"*reinterpret_cast<{kind}*>({self.address(array, column)})"
        if not port.lag:
            return own
        at_edge = f"{may_be_edge} && chunk == {access}.edge_chunk && t == {access}.edge_step"
        return f"({at_edge} ? {self.value(kind, port.edge, column)} : {own})"
