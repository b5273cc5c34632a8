"""What a function's bytecode says of the variables that it uses."""

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_ARRAY_CLASSES = frozenset(["Array", "ArrayImpl", "Parameter", "Tensor", "ndarray"])
_ARRAY_TEST = re.compile(r"is_(tensor|(cupy|jax|numpy|torch)_array)")
_NUMBER_CLASSES = frozenset(["Integral", "Number", "Real", "bool", "float", "int"])
# Called with no argument, these take a seed or the time from the operating system.
_UNREPEATABLE = frozenset("MT19937 PCG64 Philox Random RandomState SeedSequence SystemRandom default_rng now".split())
_READS = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_METHOD")
_WRITES = ("DELETE_ATTR", "DELETE_GLOBAL", "STORE_ATTR", "STORE_GLOBAL")
_TEST_LENGTH = 10  # In instructions. `isinstance(p["a"], (float, np.ndarray))` fits.


class Usage(NamedTuple):
    """Of one function, and of those that are defined inside it."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    assigns: bool  # Whether it assigns to an attribute, or to a variable that is not its own.
    tested: frozenset[str]  # The names that stand in its tests of a local variable's type.
    unrepeatable: str | None  # A function that it calls, whose result differs every time.

    @property
    def tests_for_arrays(self) -> bool:
        """Whether it asks if a value is an array, which a stand-in would answer wrongly."""
        return any(name in _ARRAY_CLASSES or _ARRAY_TEST.fullmatch(name) for name in self.tested)

    @property
    def tests_for_numbers(self) -> bool:
        return not _NUMBER_CLASSES.isdisjoint(self.tested)


def _tested(instructions: list[dis.Instruction], at: int) -> list[str]:
    """The names in a test of a type that starts at this instruction, if one does."""
    first, *rest = instructions[at : at + _TEST_LENGTH]
    if first.opname == "MATCH_CLASS":
        return [each.argval for each in instructions[max(0, at - 3) : at] if each.opname in _READS]
    if first.opname not in _READS or not (
        first.argval in ("isinstance", "type", "__class__") or _ARRAY_TEST.fullmatch(first.argval)
    ):
        return []
    subject = next((each for each in rest if each.opname != "PUSH_NULL"), first)
    if first.argval != "__class__" and (subject.opname == "LOAD_GLOBAL" or subject.argval == "self"):
        return []
    return [each.argval for each in (first, *rest) if each.opname in _READS]


def _is_called_bare(instructions: list[dis.Instruction], at: int) -> bool:
    following = next(each for each in instructions[at + 1 :] if each.opname != "PUSH_NULL")
    return "CALL" in following.opname and following.arg == 0


@lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    inner = [usage(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def named(*suffixes: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname.endswith(suffixes))

    unrepeatable = [
        each.argval
        for at, each in enumerate(instructions)
        if each.opname in _READS and each.argval in _UNREPEATABLE and _is_called_bare(instructions, at)
    ]
    tested = frozenset(name for at in range(len(instructions)) for name in _tested(instructions, at))
    return Usage(
        named("_GLOBAL").union(*(each.globals for each in inner)),
        named("_ATTR", "_METHOD", "IMPORT_FROM").union(*(each.attributes for each in inner)),
        named("IMPORT_NAME").union(*(each.imports for each in inner)),
        bool(named(*_WRITES) or named("STORE_DEREF") & set(code.co_freevars)) or any(each.assigns for each in inner),
        tested.union(*(each.tested for each in inner)),
        next(filter(None, [*unrepeatable, *(each.unrepeatable for each in inner)]), None),
    )
