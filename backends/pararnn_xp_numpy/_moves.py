"""Movers: functions that copy one column of a vector's lanes between an array and a buffer with a row for each step.

Each takes `(buffer, place, time, steps, count)`, where `time` is the array's stride for a step. There are two kinds:

- A mover of runs takes the address of `count` lanes that lie `spacing` items apart.
- A mover of lanes takes a list of every lane's address. Where steps lie `spacing` items apart, it transposes squares.
  Spare lanes repeat the first one's address, so the first is always written last.
"""

from functools import cache
from typing import NamedTuple

from . import _jit
from ._ir import constants, loop, splat
from ._table import STAGED_STEPS
from ._target import LANES, module

MAX_SPACING = 4  # Wider apart, copying items one by one is as fast as picking them out of vectors.
AHEAD = 2 * STAGED_STEPS  # To prefetch, since the processor follows only a few streams by itself.
_DOWNWARDS = range(LANES - 1, -1, -1)


class Movers(NamedTuple):
    """Addresses of functions, each as a pair: to the buffer, and from it."""

    runs: tuple[int, int]
    lanes: tuple[int, int]


def _function(name: str, body: str) -> str:
    return (
        f"define void @{name}(ptr %buffer, ptr %place, i64 %time, i64 %steps, i64 %count) #0 {{\n{body}ret void\n}}\n"
    )


def _address(out: str, base: str, offset: object) -> str:
    return f"{out} = getelementptr i8, ptr {base}, i64 {offset}\n"


class _MoverWriter:
    def __init__(self, size: int, spacing: int) -> None:
        self.size, self.spacing, self.item, self.row = size, spacing, f"i{8 * size}", f"<{LANES} x i{8 * size}>"
        self.step = f"%gone = mul i64 %t, %time\n%row = getelementptr {self.row}, ptr %buffer, i64 %t\n"
        self.places = "".join(
            _address(f"%p{lane}.a", "%place", 8 * lane) + f"%p{lane} = load ptr, ptr %p{lane}.a\n"
            for lane in _DOWNWARDS
        )

    def mask(self, out: str, spacing: int, count: str) -> str:
        """True for the first `count` of the items that lie `spacing` apart."""
        span = LANES * spacing
        ranks = constants("i32", (LANES if at % spacing else at // spacing for at in range(span)))
        text = f"{out}.c = trunc i64 {count} to i32\n" + splat(f"{out}.s", span, "i32", f"{out}.c")
        return text + f"{out} = icmp ult <{span} x i32> {ranks}, {out}.s\n"

    def load(self, out: str, address: str, spacing: int, mask: str) -> str:
        span, picked = LANES * spacing, constants("i32", range(0, LANES * spacing, spacing))
        kind, args = f"<{span} x {self.item}>", f"ptr {address}, i32 1, <{span} x i1> {mask}"
        text = f"{out}.w = call {kind} @llvm.masked.load.v{span}{self.item}.p0({args}, {kind} zeroinitializer)\n"
        return text + f"{out} = shufflevector {kind} {out}.w, {kind} poison, <{LANES} x i32> {picked}\n"

    def store(self, value: str, address: str, spacing: int, mask: str) -> str:
        span = LANES * spacing
        spread = f"<{span} x i32> {constants('i32', (at // spacing for at in range(span)))}"
        args = f"<{span} x {self.item}> {value}.s, ptr {address}, i32 1, <{span} x i1> {mask}"
        text = f"{value}.s = shufflevector {self.row} {value}, {self.row} poison, {spread}\n"
        return text + f"call void @llvm.masked.store.v{span}{self.item}.p0({args})\n"

    def runs(self, loading: bool) -> str:
        """With no spacing, all the lanes read one item."""
        ours, theirs = ("%row", 1, "%few"), ("%at", self.spacing or 1, "%spaced")
        body = self.load("%v", *(theirs if loading else ours))
        if loading and not self.spacing:
            body = f"%one = load {self.item}, ptr %at, align 1\n" + splat("%v", LANES, self.item, "%one")
        body = self.step + _address("%at", "%place", "%gone") + body + self.store("%v", *(ours if loading else theirs))
        return self.mask("%few", 1, "%count") + self.mask("%spaced", theirs[1], "%count") + loop("t", "%steps", body)

    def items(self, loading: bool) -> str:
        """A mover of lanes, for any strides."""
        body, row = self.step + f"%v{LANES} = load {self.row}, ptr %row, align 1\n", self.row
        for lane in _DOWNWARDS:
            body += _address(f"%at{lane}", f"%p{lane}", "%gone")
            if loading:
                body += f"%x{lane} = load {self.item}, ptr %at{lane}, align 1\n"
                body += f"%v{lane} = insertelement {row} %v{lane + 1}, {self.item} %x{lane}, i64 {lane}\n"
            else:
                body += f"%x{lane} = extractelement {row} %v{LANES}, i64 {lane}\n"
                body += f"store {self.item} %x{lane}, ptr %at{lane}, align 1\n"
        return self.places + loop("t", "%steps", body + f"store {row} %v0, ptr %row, align 1\n" * loading)

    def transposed(self) -> tuple[str, list[str]]:
        """The square `%v0`, `%v1` and so on, by zipping its rows' halves."""
        text, square, half = "", [f"%v{at}" for at in range(LANES)], LANES // 2
        zips = [constants("i32", (start + at // 2 + at % 2 * LANES for at in range(LANES))) for start in (0, half)]
        for turn in range(LANES.bit_length() - 1):
            for at in range(LANES):
                pair = f"{self.row} {square[at // 2]}, {self.row} {square[at // 2 + half]}"
                text += f"%z{turn}.{at} = shufflevector {pair}, <{LANES} x i32> {zips[at % 2]}\n"
            square = [f"%z{turn}.{at}" for at in range(LANES)]
        return text, square

    def squares(self, loading: bool) -> str:
        """A mover of lanes. It reads each lane's steps upwards in memory, whichever way time runs."""
        body = f"%edge = add i64 %t, %lowest\n%gone = mul i64 %edge, %time\n%lead = mul i64 %time, {AHEAD}\n"
        shuffles, square = self.transposed()
        loads = stores = ""
        for at in _DOWNWARDS:
            body += _address(f"%at{at}", f"%p{at}", "%gone") + _address(f"%soon{at}", f"%at{at}", "%lead")
            body += f"call void @llvm.prefetch.p0(ptr %soon{at}, i32 0, i32 2, i32 1)\n"
            body += f"%by{at} = mul i64 %way, {at}\n%t{at} = add i64 %edge, %by{at}\n"
            body += f"%row{at} = getelementptr {self.row}, ptr %buffer, i64 %t{at}\n"
            ours, theirs = (f"%row{at}", 1, "splat (i1 true)"), (f"%at{at}", self.spacing, "%spaced")
            loads += self.load(f"%v{at}", *(theirs if loading else ours))
            stores += self.store(square[at], *(ours if loading else theirs))
        return f"""{self.places}{self.mask("%spaced", self.spacing, str(LANES))}%back = icmp slt i64 %time, 0
%way = select i1 %back, i64 -1, i64 1
%lowest = select i1 %back, i64 {LANES - 1}, i64 0
%whole = and i64 %steps, {-LANES}
%any = icmp ne i64 %whole, 0
br i1 %any, label %squares, label %rest
squares:
{loop("t", "%whole", body + loads + shuffles + stores, LANES)}br label %rest
rest:
%left = sub i64 %steps, %whole
%some = icmp ne i64 %left, 0
br i1 %some, label %items, label %done
items:
%skipped = mul i64 %whole, %time
%moved = alloca [{LANES} x ptr]
%old = load <{LANES} x ptr>, ptr %place, align 8
%new = getelementptr i8, <{LANES} x ptr> %old, i64 %skipped
store <{LANES} x ptr> %new, ptr %moved, align 8
%rows = getelementptr {self.row}, ptr %buffer, i64 %whole
call void @items{loading}(ptr %rows, ptr %moved, i64 %time, i64 %left, i64 %count)
br label %done
done:
"""


@cache
def movers(size: int, spacing: int) -> Movers:
    """For items of `size` bytes. With no spacing, the movers of lanes take any strides."""
    writer, text = _MoverWriter(size, spacing), ""
    for loading in (True, False):
        text += _function(f"runs{loading}", writer.runs(loading)) + _function(f"items{loading}", writer.items(loading))
        text += _function(f"squares{loading}", writer.squares(loading)) if spacing else ""
    find = _jit.load(text, lambda: module(text))
    return Movers(
        *((find(f"{name}True"), find(f"{name}False")) for name in ("runs", "squares" if spacing else "items"))
    )
