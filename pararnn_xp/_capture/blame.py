"""Says what kept a step from being traced, and where in the user's code."""

import inspect
import linecache
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from .._arrays import is_compiling
from .._errors import Untraceable
from .reach import is_library


class CodePlace(NamedTuple):
    file: str
    line: int
    scope: dict[str, Any]  # The module's globals.

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}" + (f": `{code}`" if code else "")


def _is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def caller() -> CodePlace:
    """The innermost line of the user's code that is running."""
    frames = list(traceback.walk_stack(sys._getframe()))  # noqa: SLF001
    frame, line = next(((frame, line) for frame, line in frames if _is_users(frame)), frames[-1])
    return CodePlace(frame.f_code.co_filename, line, frame.f_globals)


def place_of(error: Exception, step: Any) -> CodePlace:
    """The user's line that led to the error; or else the step's first, or the call."""
    if place := getattr(error, "place", None):
        return place
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_users(frame)]
    if frames:
        return CodePlace(frames[-1][0].f_code.co_filename, frames[-1][1], frames[-1][0].f_globals)
    return place_of_step(step)


def place_of_step(step: Any) -> CodePlace:
    function = inspect.unwrap(getattr(step, "forward", step))
    if not hasattr(function, "__code__") or is_library(function.__globals__.get("__name__")):
        return caller()
    return CodePlace(function.__code__.co_filename, function.__code__.co_firstlineno, function.__globals__)


def _needs_real_arrays(package: str) -> str:
    return f"it calls a function{f' of {package}' * (package != 'pararnn_xp')} that takes only real arrays"


def attribute_use(name: str) -> str:
    """A clause about a step for which a stand-in's `__getattr__` was just called in vain, perhaps by a library."""
    if is_compiling() or _is_users(asking := sys._getframe(2)):  # noqa: SLF001
        return f"it uses `.{name}`"
    return _needs_real_arrays(_package_of(asking))


def reason_for(error: Exception) -> str:
    """A clause about the step. A library's own error would mostly speak of stand-ins, so its function is named."""
    if isinstance(error, Untraceable):
        return str(error)
    message = f"{type(error).__name__}: {error}".splitlines()[0]
    if is_compiling():
        return message
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = frames[max((at + 1 for at, frame in enumerate(frames) if _is_users(frame)), default=len(frames)) :]
    package = _package_of(inside[0]) if inside else "pararnn_xp"
    if package != "pararnn_xp" or "StandIn" in message:
        return _needs_real_arrays(package)
    return f"it fails on traced values ({message})"
