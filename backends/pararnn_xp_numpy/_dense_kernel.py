"""Kernels for dense cells. A vector holds neighbouring units, and a few lanes share each pass over the weights.

A lane's row of the table has, for each array, `FIELDS` words: its address, its strides for a column and
for a step, and for a lagged input the step at which it reads its edge.
"""

import ctypes
from functools import cache
from itertools import accumulate
from typing import Any

from pararnn_xp.plugin import ITEMSIZE, Matrix, Product, Program, Run, Staged, Units, expand, render, stage

from . import _jit
from ._ir import constants, loop, splat
from ._target import LANES, TARGET, element, mangled, module, vector

FIELDS = 4
AHEAD = 4  # Steps.
_MASK, _WORDS = vector("bool"), vector("int64")
_IOTA = constants("i64", range(LANES))


@cache
def tile() -> tuple[int, int]:
    """The lanes and the vectors of columns whose sums fit in the registers together."""
    return (4, 6) if "+avx512f" in _jit.host()[1] else (2, 3)


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


def _fetch(dtype: str) -> str:
    """Loads a vector with any stride. A constant stride leaves only its own branch."""
    kind, scalar = vector(dtype), element(dtype)

    def lane(at: int) -> str:
        """Several times as fast as the processor's own gather. Spare lanes repeat the last."""
        return (
            f"%x{at} = load {scalar}, ptr %p{at}, align 1\n"
            f"%c{at + 1} = insertelement {kind} %c{at}, {scalar} %x{at}, i64 {at}\n"
            f"%more{at} = icmp ugt i64 %count, {at + 1}\n%by{at} = select i1 %more{at}, i64 %stride, i64 0\n"
            f"%p{at + 1} = getelementptr i8, ptr %p{at}, i64 %by{at}\n"
        )

    return f"""
define internal {kind} @fetch.{dtype}(ptr %at, i64 %stride, {_MASK} %mask) alwaysinline #0 {{
switch i64 %stride, label %apart [i64 {ITEMSIZE[dtype]}, label %together i64 0, label %same]
together:
%a = call {kind} @llvm.masked.load.{mangled(dtype)}.p0(ptr %at, i32 1, {_MASK} %mask, {kind} zeroinitializer)
ret {kind} %a
same:
%one = load {scalar}, ptr %at, align 1
{splat("%b", LANES, scalar, "%one")}ret {kind} %b
apart:
%c = call {kind} @gather.{dtype}(ptr %at, i64 %stride, {_MASK} %mask)
ret {kind} %c
}}
define internal {kind} @gather.{dtype}(ptr %at, i64 %stride, {_MASK} %mask) noinline #0 {{
%flags = bitcast {_MASK} %mask to i{LANES}
%set = call i{LANES} @llvm.ctpop.i{LANES}(i{LANES} %flags)
%count = zext i{LANES} %set to i64
%p0 = getelementptr i8, ptr %at, i64 0
%c0 = bitcast {kind} zeroinitializer to {kind}
{"".join(map(lane, range(LANES)))}ret {kind} %c{LANES}
}}"""


def _multiply(name: str, staged: Staged, matrix: Matrix, lanes: int) -> str:
    """Sums in order of rows, so a lane gets the same bits whichever lanes it is with."""
    kind, scalar = vector(staged.dtype), element(staged.dtype)
    vectors = padded(matrix.columns) // LANES
    most = tile()[1] * min(2, tile()[0] // lanes) * 4 // ITEMSIZE[staged.dtype]  # Vectors whose sums fit in registers.
    width = -(-vectors // -(-vectors // max(most, 1)))
    text = f"define internal void @{name}(ptr noalias %x, ptr noalias %w, ptr noalias %y) noinline #0 {{\n"
    for first in range(0, vectors, width):
        k, sums = f"k{first}", [(lane, j) for lane in range(lanes) for j in range(first, min(first + width, vectors))]
        body = "".join(
            f"%s{r}.{j} = phi {kind} [zeroinitializer, %{k}.before], [%n{r}.{j}, %{k}.latch]\n" for r, j in sums
        )
        for j in sorted({j for _, j in sums}):
            body += f"%w{j}.p = getelementptr [{vectors} x {kind}], ptr %w, i64 %{k}, i64 {j}\n"
            body += f"%w{j} = load {kind}, ptr %w{j}.p, align 64\n"
        for r in range(lanes):
            x = f"%x{r}.{k}"
            body += f"{x}.p = getelementptr [{staged.scratch} x {scalar}], ptr %x, i64 {r}, i64 %{k}\n"
            body += f"{x}.s = load {scalar}, ptr {x}.p\n"
            body += splat(x, LANES, scalar, f"{x}.s")
            for j in (j for lane, j in sums if lane == r):
                args = f"{kind} {x}, {kind} %w{j}, {kind} %s{r}.{j}"
                body += f"%n{r}.{j} = call {kind} @llvm.fmuladd.{mangled(staged.dtype)}({args})\n"
        text += loop(k, matrix.rows, body)
        for r, j in sums:
            text += f"%y{r}.{j} = getelementptr [{staged.scratch} x {scalar}], ptr %y, i64 {r}, i64 {j * LANES}\n"
            text += f"store {kind} %n{r}.{j}, ptr %y{r}.{j}, align 1\n"
    return text + "ret void\n}\n"


class _DenseWriter:
    def __init__(self, staged: Staged, operands: int, arrays: int, edges: tuple[int | None, ...]) -> None:
        self.staged, self.operands, self.arrays, self.edges = staged, operands, arrays, edges
        self.scalar, self.count = element(staged.dtype), 0
        sizes = [matrix.rows * padded(matrix.columns) for matrix in staged.matrices]
        *starts, self.packed_size = accumulate(sizes, initial=0)
        self.packed = dict(zip(staged.matrices, starts, strict=True))
        self.helpers: dict[str, str] = {}

    def _place(self, a: str, run: Run, n: str, dtype: str) -> str:
        """Defines `a`, the address for the first unit of a vector, and `{a}.stride`."""
        if run.space == "scratch":
            code = f"{a}.base = getelementptr [{self.staged.scratch} x {self.scalar}], ptr %scratch, i64 %{n}r\n"
            code += f"{a}.column = add i64 0, {ITEMSIZE[dtype]}\n"
        else:
            array = run.array + self.operands * (run.space == "result")
            edge = self.edges[array] if run.space == "operand" else None

            def field(name: str, row: Any, at: int) -> str:
                kind = f"[{self.arrays} x [{FIELDS} x i64]]"
                place = f"getelementptr {kind}, ptr %table, i64 %{n}r, i64 {row}, i64 {at}"
                return f"{name}.f = {place}\n{name} = load i64, ptr {name}.f\n"

            code, row = "", str(array)
            if edge is not None:
                code = field(f"{a}.edge", array, 3) + f"{a}.now = icmp eq i64 {a}.edge, %t\n"
                code, row = code + f"{a}.row = select i1 {a}.now, i64 {edge}, i64 {array}\n", f"{a}.row"
            code += field(f"{a}.first", row, 0) + field(f"{a}.column", row, 1) + field(f"{a}.time", row, 2)
            code += f"{a}.gone = mul i64 {a}.time, %t\n{a}.word = add i64 {a}.first, {a}.gone\n"
            code += f"{a}.base = inttoptr i64 {a}.word to ptr\n"
        code += (
            f"{a}.units = mul i64 %{n}i, {run.step}\n{a}.index = add i64 {a}.units, {run.start}\n"
            f"{a}.bytes = mul i64 {a}.index, {a}.column\n{a} = getelementptr i8, ptr {a}.base, i64 {a}.bytes\n"
            f"{a}.stride = mul i64 {a}.column, {run.step}\n"
        )
        if run.space != "scratch":  # A step's accesses come in bursts, which the processor does not foresee.
            code += f"{a}.lead = mul i64 {a}.time, {AHEAD}\n{a}.soon = getelementptr i8, ptr {a}, i64 {a}.lead\n"
            code += f"call void @llvm.prefetch.p0(ptr {a}.soon, i32 0, i32 3, i32 1)\n"
        return code

    def units(self, units: Units, n: str) -> str:
        graph, mask = expand(units.graph, TARGET), "splat (i1 true)"
        body = ""
        if units.size % LANES:
            mask = f"%{n}mask"
            body = f"%{n}left = sub i64 {units.size}, %{n}i\n" + splat(f"%{n}lefts", LANES, "i64", f"%{n}left")
            body += f"{mask} = icmp ult {_WORDS} {_IOTA}, %{n}lefts\n"
        for index, run in zip(graph.inputs, units.loads, strict=True):
            value, dtype = f"%{n}v{index}", graph.nodes[index].dtype
            stored = "uint8" if dtype == "bool" else dtype
            self.helpers[stored] = _fetch(stored)
            body += self._place(f"{value}.a", run, n, stored)
            fetched = f"call {vector(stored)} @fetch.{stored}(ptr {value}.a, i64 {value}.a.stride, {_MASK} {mask})\n"
            as_flags = f"{value}.m = {fetched}{value} = icmp ne {vector(stored)} {value}.m, zeroinitializer\n"
            body += as_flags if dtype == "bool" else f"{value} = {fetched}"
        body += "\n".join(render(graph, TARGET, range(len(graph.nodes)), f"%{n}v")) + "\n"
        for at, (index, run) in enumerate(zip(graph.outputs, units.stores, strict=True)):
            dtype = graph.nodes[index].dtype
            body += self._place(f"%{n}o{at}", run, n, dtype)
            args = f"{vector(dtype)} %{n}v{index}, ptr %{n}o{at}, i32 1, {_MASK} {mask}"
            body += f"call void @llvm.masked.store.{mangled(dtype)}.p0({args})\n"
        return loop(f"{n}r", "%lanes", loop(f"{n}i", units.size, body, LANES))

    def product(self, product: Product, n: str) -> str:
        places = {
            "x": ("%scratch", product.source),
            "w": ("%weights", self.packed[product.matrix]),
            "y": ("%scratch", product.target),
        }
        text = "".join(
            f"%{n}{name} = getelementptr {self.scalar}, ptr {base}, i64 {at}\n" for name, (base, at) in places.items()
        )
        names = [f"multiply.{product.matrix.rows}.{product.matrix.columns}.{lanes}" for lanes in (1, tile()[0])]
        for name, lanes in zip(names, (1, tile()[0]), strict=True):
            self.helpers[name] = _multiply(name, self.staged, product.matrix, lanes)
        text += f"%{n}f = select i1 %alone, ptr @{names[0]}, ptr @{names[1]}\n"
        return text + f"call void %{n}f(ptr %{n}x, ptr %{n}w, ptr %{n}y)\n"

    def stages(self, stages: tuple[Units | Product, ...]) -> str:
        text = ""
        for each in stages:
            self.count += 1
            name = f"s{self.count}"
            text += self.units(each, name) if isinstance(each, Units) else self.product(each, name)
        return text

    def source(self) -> str:
        """`begin` and `end` read and write arrays that have no axis of time, so any `%t` will do for them."""
        staged = self.staged
        common = "ptr noalias %table, ptr noalias %scratch, ptr noalias %weights, i64 %lanes, i64 %t) #0 {\n"
        common += f"%alone = icmp eq i64 %lanes, 1\n%live = add i64 0, {LANES}\n"
        parts = {"begin": staged.begin, "step": staged.step, "end": staged.end}
        text = "".join(
            f"define internal void @{name}({common}{self.stages(stages)}ret void\n}}\n"
            for name, stages in parts.items()
        )
        args = "ptr %rows, ptr %scratch, ptr %weights, i64 %lanes"
        step = f"%t = add i64 %start, %k\ncall void @step({args}, i64 %t)"
        body = f"""%rows = getelementptr [{self.arrays * FIELDS} x i64], ptr %table, i64 %first
%left = sub i64 %count, %first
%lanes = call i64 @llvm.umin.i64(i64 %left, i64 {tile()[0]})
%begins = icmp eq i64 %start, 0
br i1 %begins, label %begin, label %begun
begin:
call void @begin({args}, i64 0)
br label %begun
begun:
%steps = sub i64 %stop, %start
%any = icmp ne i64 %steps, 0
br i1 %any, label %run, label %ran
run:
{loop("k", "%steps", step)}br label %ran
ran:
%ends = icmp eq i64 %stop, %length
br i1 %ends, label %end, label %ended
end:
call void @end({args}, i64 0)
br label %ended
ended:"""
        # A call that stops early must be for one tile of lanes, whose state stays in the scratch memory.
        sizes = "i64 %count, i64 %start, i64 %stop, i64 %length"
        entry = f"define void @sweep(ptr %table, ptr %scratch, ptr %weights, {sizes}) #0 {{\n"
        return module(
            f"{text}{entry}{loop('first', '%count', body, tile()[0])}ret void\n}}\n{''.join(self.helpers.values())}"
        )


@cache
def _compiled(staged: Staged, operands: int, arrays: int, edges: tuple[int | None, ...]) -> Any:
    """The kernel, each matrix's place among the packed weights, and the size of those."""
    writer = _DenseWriter(staged, operands, arrays, edges)
    text = writer.source()
    sweep = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(_jit.load(text, lambda: text)("sweep"))
    return sweep, writer.packed, writer.packed_size


def dense_kernel(program: Program, storage: tuple[str, ...]) -> Any:
    edges = tuple(port.edge if port.lag else None for port in program.operands)
    return _compiled(stage(program, storage), len(edges), len(edges) + len(program.results), edges)
