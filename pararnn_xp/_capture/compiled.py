"""Capture under a compiler that reads the caller's Python, as `torch.compile` does. It sees the step's effects."""

import inspect
from typing import Any

from .._arrays import Function, compile_time_constant
from .._runtime.registry import semantics_of
from .blame import reason_for
from .bytecode import usage
from .calling import Call
from .reach import is_library
from .trace import Traced

_UNCUT: list[Any] = []


def uncut(function: Function) -> Function:
    """Marks a function that a compiler must not cut into pieces, since a piece would repeat the step's effects."""
    _UNCUT.append(function)
    return function


@compile_time_constant
def _begin_step(library: str) -> bool:
    semantics_of(library).begin_step(_UNCUT)
    return True


@compile_time_constant
def _end_step(library: str) -> tuple[str | None, str | None]:
    """Why the step can have no kernel, and what changes its gradient."""
    obstacle, control, codes = semantics_of(library).end_step()
    own = [code for code in codes if not is_library(getattr(inspect.getmodule(code), "__name__", None))]
    tests = (f"{code.co_qualname} tests the type of an array" for code in own if usage(code).tests_for_arrays)
    return obstacle or next(tests, None), control


def capture_compiled(call: Call) -> Traced:
    """Only a pure step stays in the compiler."""
    _begin_step(call.arguments.library)
    try:
        traced, reason = call.convention.trace(call, call.arguments.params), None
    except Exception as error:
        reason = reason_for(error)
    obstacle, control = _end_step(call.arguments.library)
    if obstacle or reason:
        call.arguments.home.semantics.leave_compiler(f"The step gets no kernel: {obstacle or reason}.")
    return traced._replace(gradient_control=control or traced.gradient_control)
