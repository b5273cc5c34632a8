"""Pieces of LLVM IR that every generated function is built from."""

from typing import Any


def splat(out: str, count: int, scalar: str, value: str) -> str:
    """Defines `out` as a vector of `count` copies of a value."""
    kind = f"<{count} x {scalar}>"
    return (
        f"{out}.e = insertelement {kind} poison, {scalar} {value}, i64 0\n"
        f"{out} = shufflevector {kind} {out}.e, {kind} poison, <{count} x i32> zeroinitializer\n"
    )


def constants(scalar: str, values: Any) -> str:
    return f"<{', '.join(f'{scalar} {value}' for value in values)}>"


def loop(name: str, count: Any, body: str, step: int = 1) -> str:
    """Runs at least once, with the index `%{name}`."""
    return (
        f"br label %{name}.before\n{name}.before:\nbr label %{name}.body\n{name}.body:\n"
        f"%{name} = phi i64 [0, %{name}.before], [%{name}.next, %{name}.latch]\n{body}\n"
        f"br label %{name}.latch\n{name}.latch:\n%{name}.next = add i64 %{name}, {step}\n"
        f"%{name}.more = icmp ult i64 %{name}.next, {count}\n"
        f"br i1 %{name}.more, label %{name}.body, label %{name}.after\n{name}.after:\n"
    )
