"""Prints the struct `Cell`: one lane's view of a program, which every schedule for small cells is built on."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pararnn_xp.plugin import ITEMSIZE, DeviceRules, Program, derived, expand, render, unroll

from ._arrays import Arrays, Signature
from ._target import TARGET, block, c_type, fused

MAX_AHEAD = 16
AHEAD_BYTES = 192  # Of registers, for the inputs that are loaded ahead.
AHEAD_OPERATIONS = 1600  # In the unrolled loop, which should stay in the instruction cache.
MAX_KEPT = 128  # Values that follow from the parameters alone. More would spill, and be slow to compile.
# The most totals that a thread keeps in float64. The driver reserves its stack for every thread that the device could
# hold, so each kilobyte costs 280 MB on an H100.
MAX_WIDE_TOTALS = 32
LIGHT_NUMBERS = 20  # The most that a light cell's thread keeps from step to step, besides its inputs.


@derived
def steps_ahead(program: Program, linked: bool) -> int:
    """How many steps make a group, whose inputs are loaded together. A kernel that is `linked` has a Jacobian."""
    whole = DeviceRules(program).with_jacobian() if linked else program
    graph = expand(unroll(whole).graph, TARGET)
    size = sum(max(4, ITEMSIZE[graph.nodes[index].dtype]) for index in graph.with_role("input"))
    operations = 1 + graph.phases().operations + 4 * sum(port.width for port in program.outputs)
    most = min(MAX_AHEAD, AHEAD_BYTES // max(size, 1), AHEAD_OPERATIONS // operations)
    return 1 << max(most, 1).bit_length() - 1


class ScalarCell:
    def __init__(self, program: Program, signature: Signature) -> None:
        operands, linked = len(signature.storage), signature.kernel != "sweep"
        self.guessed = range(len(program.operands), operands)
        code = unroll(DeviceRules(program).with_jacobian(bool(self.guessed)) if linked else program, signature.storage)
        self.arrays = Arrays(program, signature)
        self.ports, self.ahead = self.arrays.ports, steps_ahead(program, linked)
        exact = sum(port.width for port in program.results)  # The Jacobian follows, whose last bits do not matter.
        self.graph = graph = fused(expand(code.graph, TARGET), exact)
        self.loads = dict(zip(graph.inputs, code.loads, strict=True))
        self.stores: dict[str, list[tuple[int, int, int]]] = {"state": [], "output": [], "total": [], "jacobian": []}
        for index, (result, column) in zip(graph.outputs, code.stores, strict=True):
            role = self.ports[operands + result].role if operands + result < len(self.ports) else "jacobian"
            self.stores[role].append((index, operands + result, column))

        self.phases = graph.phases()
        self.kept = self.phases.kept if len(self.phases.kept) <= MAX_KEPT else []
        self.counts: Counter[str] = Counter()
        self.slots = []  # The state's slots are kept in one array for each type.
        for index in graph.with_role("state"):
            dtype = graph.nodes[index].dtype
            self.slots.append(f"state.of_{dtype}[{self.counts[dtype]}]")
            self.counts[dtype] += 1

    def type(self, index: int) -> str:
        return c_type(self.graph.nodes[index].dtype)

    def read(self, index: int) -> str:
        return self.arrays.value(self.type(index), *self.loads[index], "may_be_edge")

    def write(self, store: tuple[int, int, int], value: str) -> str:
        index, array, column = store
        return f"{self.arrays.value(self.type(index), array, column)} = {value};"

    def add_term(self, at: int, store: tuple[int, int, int]) -> str:
        return self.write(store, f"terms.t{at} + (adds ? {self.arrays.value(self.type(store[0]), *store[1:])} : 0)")

    def guess(self, index: int, slot: str, array: int, column: int) -> str:
        value = self.arrays.value(self.type(index), array, column)
        return f"if (isfinite({value})) {slot} = {value};"

    def computed(self, indices: Sequence[int], outputs: Iterable[int]) -> list[str]:
        """Statements for these nodes. Each parameter among them is loaded where it is first needed."""
        lines, unloaded = [], set(self.graph.with_role("param")).intersection(indices)

        def load(needed: Iterable[int]) -> None:
            for index in sorted(unloaded.intersection(needed)):
                lines.append(f"const {self.type(index)} v{index} = {self.read(index)};")
                unloaded.remove(index)

        for index in indices:
            load(self.graph.nodes[index].args)
            lines += render(self.graph, TARGET, [index])
        load(outputs)
        return lines

    def blocks_each(self) -> int:
        """How many blocks a multiprocessor should hold at least, or zero to leave that to the compiler.

        A light cell gives up registers for threads, so that the loop takes a wide batch in one wave. In half precision,
        where a load takes a whole register for two bytes, shooting needs them too, to keep enough bytes in flight.
        """
        if len(self.stores["total"]) > MAX_WIDE_TOTALS:
            return 1  # Left to itself, the assembler would keep few registers, and put the rest on the stack.
        numbers = len(self.kept) + 2 * len(self.stores["total"]) + 3 * len(self.stores["jacobian"])
        if self.ahead < MAX_AHEAD or numbers > LIGHT_NUMBERS:
            return 0
        halves = any(ITEMSIZE[self.graph.nodes[index].dtype] == 2 for index in self.graph.with_role("input"))
        return 4 if not self.stores["jacobian"] else 3 if halves else 0

    def types(self) -> str:
        inputs, totals = self.graph.with_role("input"), self.stores["total"]
        real = next(iter(self.counts), "float32")
        return f"""
constexpr int AHEAD = {self.ahead}, TOTALS = {len(totals)}, BLOCKS_EACH = {self.blocks_each()};
constexpr bool MANY_TOTALS = {int(len(totals) > MAX_WIDE_TOTALS)};
struct State {{
  {block((f"{c_type(dtype)} of_{dtype}[{count}];" for dtype, count in self.counts.items()), 2)}
  {f"INLINE {c_type(real)}* slots() {{ return of_{real}; }}" if self.counts else ""}
}};
struct Inputs {{
  {block((f"{self.type(index)} v{index};" for index in inputs), 2)}
}};
// Totals are summed over a group of steps in their own type, and from there on in float64.
struct Terms {{
  {block((f"{self.type(index)} t{at};" for at, (index, _, _) in enumerate(totals)), 2)}
}};
struct Totals {{
  {f"double values[{len(totals)}];" if totals else "static constexpr double* values = nullptr;"}
  INLINE void add(const Totals& other) {{ EACH(i, TOTALS) values[i] += other.values[i]; }}
  INLINE void absorb(Terms& terms) {{
    {block(f"values[{at}] += terms.t{at};" for at in range(len(totals)))}
    terms = {{}};
  }}
}};"""

    def source(self) -> str:
        graph, stores = self.graph, self.stores
        state, inputs = list(zip(graph.with_role("state"), self.slots, strict=True)), graph.with_role("input")
        finals = list(zip(stores["state"], self.slots, strict=True))
        columns = [(array, column) for array in self.guessed for column in range(self.ports[array].width)]
        guesses = [self.guess(*part, *column) for part, column in zip(state, columns, strict=False)]
        return f"""{self.types()}
struct Cell {{
  const Words& words;
  const Layout& layout;
  const Index chunk;
  {block((f"char* at{array};" for array in self.arrays.in_memory), 2)}
  {block((f"{self.type(index)} fixed{index};" for index in self.kept), 2)}

  INLINE Cell(const Words& words, const Layout& layout, const Place& place)
      : words(words), layout(layout), chunk(place.chunk) {{
    {block(self.arrays.located())}
    {block(self.computed(self.phases.before if self.kept else [], self.kept))}
    {block(f"fixed{index} = v{index};" for index in self.kept)}
  }}
  INLINE State first() const {{
    State state;
    {block(f"{slot} = {self.read(index)};" for index, slot in state)}
    return state;
  }}
  INLINE void guess(State& state, Index t) const {{
    {block(guesses)}
  }}
  INLINE Inputs load(Index t, bool may_be_edge = true) const {{
    Inputs inputs;
    {block(f"inputs.v{index} = {self.read(index)};" for index in inputs)}
    return inputs;
  }}
  template <class T = float>
  INLINE void step(State& state, const Inputs& inputs, Index t, Terms& terms,
                   bool stores = true, T* jacobian = nullptr) const {{
    {block(f"const auto v{index} = {slot};" for index, slot in state)}
    {block(f"const auto v{index} = inputs.v{index};" for index in inputs)}
    {block(f"const auto v{index} = fixed{index};" for index in self.kept)}
    {block(self.computed(self.phases.each_step if self.kept else range(len(graph.nodes)), graph.outputs))}
    {block(f"{slot} = v{index};" for (index, _, _), slot in finals)}
    {block("if (stores) " + self.write(store, f"v{store[0]}") for store in stores["output"])}
    {block(f"terms.t{at} += v{index};" for at, (index, _, _) in enumerate(stores["total"]))}
    {block(f"if (jacobian) jacobian[{column}] = v{index};" for index, _, column in stores["jacobian"])}
  }}
  INLINE void store_state(const State& state) const {{
    {block(self.write(store, slot) for store, slot in finals)}
  }}
  INLINE void store_totals(const Totals& totals) const {{
    {block(self.write(store, f"totals.values[{at}]") for at, store in enumerate(stores["total"]))}
  }}
  INLINE void store_terms(Terms& terms, bool adds) const {{
    {block(self.add_term(at, store) for at, store in enumerate(stores["total"]))}
    terms = {{}};
  }}
}};
"""
