"""What a step's Python means in one array library, as far as the standard leaves that open."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._arrays import Array, dtype_name

MAX_COPIED_BYTES = 2**22  # A larger array's fingerprint is a checksum, which is slower than a copy but takes no memory.


class Kinks(NamedTuple):
    """The derivatives that a library chooses where a function has a corner."""

    abs_at_zero: float = 0
    clip_at_number: float = 0.5  # In the clipped value, where it equals a bound that is a number.
    clip_at_array: float = 0.5  # The same for a bound that is an array, which gets the rest.
    even_ties: bool = False  # Whether `max` and `min` share evenly among ties, rather than halving at each pair.


class Semantics:
    """These are NumPy's. A backend for another library names a subclass as its `semantics`."""

    writes_in_place: ClassVar[bool] = True  # Whether `a += b` changes the array, rather than making a new one.

    @staticmethod
    def kinks() -> Kinks:
        return Kinks()

    @staticmethod
    def mode() -> tuple[bool, Any]:
        """Settings that a step can switch: whether gradients are recorded, and what decides types and precision."""
        return False, None

    @staticmethod
    def working_on(device: Any) -> AbstractContextManager[Any]:
        """A context in which the library computes on this device, and broadcasts and promotes as the standard does."""
        return nullcontext()

    # ---- Effects

    @staticmethod
    def fingerprint(array: Array) -> Any:
        """A value that changes when the array is written to."""
        array = np.asarray(array) if isinstance(array, np.ndarray) else np.from_dlpack(array)
        if array.nbytes <= MAX_COPIED_BYTES or dtype_name(array.dtype) == "object":
            return array.shape, array.tobytes("A")
        return array.shape, zlib.crc32(array.ravel("K").view(np.uint8)) if array.flags.writeable else 0

    @staticmethod
    def random_state(generator: Any) -> Any:
        """The state of one of the library's random generators, or with None of its global one. Otherwise None."""
        return None

    @staticmethod
    def is_unreadable(value: Any) -> bool:
        """Whether one of the library's objects or modules has a state that a step could change unseen."""
        return False

    # ---- Gradients

    @staticmethod
    def gradient_control(value: Any) -> str | None:
        """If using one of the library's objects changes a step's gradient, a clause that says so."""
        return None

    @staticmethod
    def inspect(step: Callable[[list[Array]], list[Array]], state: list[Array]) -> tuple[str | None, list[set[int]]]:
        """Calls an untraced step. Gives a clause for any gradient control, and the parts that feed each part."""
        return None, [set(range(len(state)))] * len(state)

    # ---- Under a compiler that reads Python

    @staticmethod
    def begin_step(uncut: Sequence[Any]) -> None:
        """Starts to note what the compiler meets. It must compile an `uncut` function whole, or not at all."""

    @staticmethod
    def end_step() -> tuple[str | None, str | None, list[CodeType]]:
        """Since `begin_step`: a clause for what rules out a kernel, one for a gradient control, and the code read."""
        return None, None, []

    @staticmethod
    def leave_compiler(reason: str) -> None:
        """Has the whole call run without the compiler."""
