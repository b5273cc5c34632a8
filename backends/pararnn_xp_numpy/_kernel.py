"""Generates a program's inner loops, which the sweep calls for a tile of vectors at a time.

Each vector of lanes has a frame, which holds its state, its totals, its parameters and what follows from
those alone. Inputs and outputs are reached through cursors: an address, and a stride for each step.
"""

from functools import cache
from typing import NamedTuple

from pararnn_xp.plugin import ITEMSIZE, Graph, expand, render

from . import _jit
from ._target import LANES, TARGET, module, vector

AHEAD = 8  # Steps to prefetch. The processor foresees neither reversed time nor a part of each row.
LIGHT_OPERATIONS = 48  # Below this many operations, a lone vector's trip through its frame is most of a step's time.
MAX_LONE_OPERATIONS = 3000  # A single lane gains at any size, but a second loop of more would be slow to compile.


class InnerLoops(NamedTuple):
    begin: int  # These four are the addresses of functions.
    steps: int
    lone: int  # `steps`, for a single vector.
    end: int
    frame: int  # Its size in bytes.
    places: tuple[int, ...]  # For each load and then each store: its place in the frame, or its cursor's number.


class _LoopWriter:
    def __init__(self, graph: Graph, stored: tuple[str, ...], prefetches: bool) -> None:
        self.graph, self.stored, self.prefetches = graph, stored, prefetches
        self.frame, self.cursors, self.count = 0, 0, 0
        self.phases = graph.phases()
        self.place = {index: self._place(graph.nodes[index].attr, graph.nodes[index].dtype) for index in graph.inputs}
        state = [self.place[index] for index in graph.with_role("state")]
        rest = list(zip(stored, graph.results, strict=True))[len(state) :]
        self.targets = state + [self._place(role, node.dtype) for role, node in rest]
        # Totals are summed in float64, where a million terms lose nothing.
        self.sums = {at: self._place("param", "float64") for at, role in enumerate(stored) if role == "total"}
        self.place |= {i: self._place("param", graph.nodes[i].dtype) for i in self.phases.kept if i not in self.place}

    def _place(self, role: str, dtype: str) -> int:
        if role in ("input", "output"):
            self.cursors += 1
            return self.cursors - 1
        self.frame += max(64, LANES * ITEMSIZE[dtype])
        return self.frame - max(64, LANES * ITEMSIZE[dtype])

    def _name(self) -> str:
        self.count += 1
        return f"%a{self.count}"

    def _address(self, place: int, cursor: bool) -> tuple[str, str]:
        a = self._name()
        if not cursor:
            return f"{a} = getelementptr i8, ptr %frame, i64 {place}", a
        code = (
            f"{a}.c = getelementptr i64, ptr %row, i64 {2 * place}\n{a}.p = load ptr, ptr {a}.c\n"
            f"{a}.d = getelementptr i64, ptr {a}.c, i64 1\n{a}.s = load i64, ptr {a}.d\n"
            f"{a}.o = mul i64 {a}.s, %t\n{a} = getelementptr i8, ptr {a}.p, i64 {a}.o\n"
        )
        if self.prefetches:
            code += f"{a}.l = mul i64 {a}.s, {AHEAD}\n{a}.n = getelementptr i8, ptr {a}, i64 {a}.l\n"
            code += f"call void @llvm.prefetch.p0(ptr {a}.n, i32 0, i32 2, i32 1)"
        return code, a

    def load(self, name: str, dtype: str, place: int, cursor: bool = False) -> str:
        if dtype == "bool":
            raw = self.load(f"{name}.m", "uint8", place, cursor)
            return f"{raw}\n{name} = icmp ne {vector('uint8')} {name}.m, zeroinitializer"
        (code, address), kind = self._address(place, cursor), vector(dtype)
        return f"{code}\n{name} = load {kind}, ptr {address}, align 1"

    def store(self, name: str, dtype: str, place: int, cursor: bool = False) -> str:
        if dtype == "bool":
            wide = self._name()
            code = f"{wide} = zext {vector(dtype)} {name} to {vector('uint8')}"
            return f"{code}\n{self.store(wide, 'uint8', place, cursor)}"
        (code, address), kind = self._address(place, cursor), vector(dtype)
        return f"{code}\nstore {kind} {name}, ptr {address}, align 1"

    def _loads(self, indices: list[int]) -> list[str]:
        nodes = self.graph.nodes
        return [self.load(f"%v{i}", nodes[i].dtype, self.place[i], nodes[i].attr == "input") for i in indices]

    def _converted(self, name: str, source: str, to: str) -> tuple[str, str]:
        out = self._name()
        instruction = "bitcast" if source == to else "fpext" if to == "float64" else "fptrunc"
        return f"{out} = {instruction} {vector(source)} {name} to {vector(to)}", out

    def begin(self) -> list[str]:
        graph = self.graph
        lines = self._loads(graph.with_role("param"))
        lines += render(graph, TARGET, self.phases.before, "%v")
        lines += [
            self.store(f"%v{i}", graph.nodes[i].dtype, self.place[i]) for i in self.phases.kept if i not in graph.inputs
        ]
        return lines + [self.store("zeroinitializer", "float64", place) for place in self.sums.values()]

    def step(self) -> list[str]:
        graph = self.graph
        lines = self._loads(graph.with_role("state", "input") + self.phases.kept)
        lines += render(graph, TARGET, self.phases.each_step, "%v")
        for at, (index, role) in enumerate(zip(graph.outputs, self.stored, strict=True)):
            if role == "total":
                code, term = self._converted(f"%v{index}", graph.nodes[index].dtype, "float64")
                lines += [code, self.load(f"{term}.old", "float64", self.sums[at])]
                lines += [f"{term}.new = fadd {vector('float64')} {term}.old, {term}"]
                lines += [self.store(f"{term}.new", "float64", self.sums[at])]
            else:
                lines.append(self.store(f"%v{index}", graph.nodes[index].dtype, self.targets[at], role == "output"))
        return lines

    def end(self) -> list[str]:
        lines = []
        for at, place in self.sums.items():
            dtype = self.graph.results[at].dtype
            code, total = self._converted(f"%sum{at}", "float64", dtype)
            lines += [self.load(f"%sum{at}", "float64", place), code, self.store(total, dtype, self.targets[at])]
        return lines

    def function(self, name: str, lines: list[str], vectors: str = "%vectors") -> str:
        """Time is the outer loop, so that memory streams and the vectors' chains of operations overlap."""
        body = "\n".join(lines)
        return f"""
define void @{name}(ptr noalias %frames, ptr noalias %cursors, i64 %vectors, i64 %steps, i64 %live) #0 {{
entry:
  br label %time
time:
  %t = phi i64 [0, %entry], [%later, %stepped]
  br label %vector
vector:
  %k = phi i64 [0, %time], [%next, %vector]
  %frame = getelementptr [{self.frame} x i8], ptr %frames, i64 %k
  %row = getelementptr [{2 * self.cursors} x i64], ptr %cursors, i64 %k
{body}
  %next = add i64 %k, 1
  %vectors.left = icmp ult i64 %next, {vectors}
  br i1 %vectors.left, label %vector, label %stepped
stepped:
  %later = add i64 %t, 1
  %steps.left = icmp ult i64 %later, %steps
  br i1 %steps.left, label %time, label %done
done:
  ret void
}}"""


@cache
def compile_kernel(graph: Graph, stored: tuple[str, ...], lanes: int) -> InnerLoops:
    """`stored` gives the role of each of the graph's outputs, and `lanes` the width of a vector."""
    writer = _LoopWriter(expand(graph, TARGET), stored, prefetches=lanes == LANES)
    functions = {"begin": writer.begin(), "steps": writer.step(), "end": writer.end()}
    text = "".join(writer.function(name, lines) for name, lines in functions.items())
    lone = "lone" if writer.phases.operations < (MAX_LONE_OPERATIONS if lanes == 1 else LIGHT_OPERATIONS) else "steps"
    if lone not in functions:  # With one vector, the state stays in registers.
        text += writer.function(lone, writer.step(), "1")
    text = module(text, lanes)
    find = _jit.load(text, lambda: text)
    loads = [writer.place[index] for index in writer.graph.inputs]
    return InnerLoops(find("begin"), find("steps"), find(lone), find("end"), writer.frame, (*loads, *writer.targets))
