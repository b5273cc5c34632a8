"""Prints the struct `Cell` of a dense cell: one block's view of a program."""

from pararnn_xp.plugin import Graph, Matrix, Product, Program, Run, Staged, Units, expand, render

from ._arrays import Arrays, Signature
from ._dense_block import Tiling, barriers, dense_threads, tilings
from ._target import TARGET, block, c_type


def _visitor(name: str, copies: list[Units]) -> str:
    """Calls `visit(its number, its place in the scratch vector)` for each unit, on the thread that copies it."""
    loops, count = [], 0
    for copy in copies:
        loops.append(f"FOR_UNITS(i, {copy.size}) visit({count} + i, {copy.stores[0].start} + i);")
        count += copy.size
    return f"template <class Visit> INLINE void {name}(Visit visit) {{\n  {block(loops, 2)}\n}}"


class DenseCell:
    def __init__(self, program: Program, staged: Staged, signature: Signature) -> None:
        self.staged, self.threads, self.operands = staged, dense_threads(staged), len(signature.storage)
        self.arrays, self.guessed = Arrays(program, signature), range(len(program.operands), self.operands)
        self.types = [c_type(dtype) for dtype in self.arrays.dtypes]
        self.inputs = {at: port.width for at, port in enumerate(program.operands) if port.role == "input"}
        # The first stages copy in the state's parts, and clear the totals.
        self.parts = [each for each in staged.begin if isinstance(each, Units) and each.loads]
        self.totals = [each for each in staged.begin if isinstance(each, Units) and not each.loads]
        sharing = [Units(width, Graph((), ()), (), (Run("operand", at, 0),)) for at, width in self.inputs.items()]
        self.waiting = barriers([*sharing, *staged.step], self.threads)

    def place(self, run: Run) -> str:
        at, array = f"{run.start} + {run.step} * i", run.array + self.operands * (run.space == "result")
        if run.space == "scratch":
            return f"scratch[{at}]"
        return f"input{array}[{at}]" if array in self.inputs else self.arrays.value(self.types[array], array, at)

    def stage(self, stage: Units | Product) -> list[str]:
        if isinstance(stage, Product):
            at = self.staged.matrices.index(stage.matrix)
            return [f"weights{at}.multiply(scratch + {stage.source}, scratch + {stage.target});"]
        graph = expand(stage.graph, TARGET)
        lines = [f"const auto v{at} = {self.place(run)};" for at, run in zip(graph.inputs, stage.loads, strict=True)]
        lines += render(graph, TARGET, range(len(graph.nodes)))
        for at, run in zip(graph.outputs, stage.stores, strict=True):
            lines.append(f"{'if (stores) ' * (run.space == 'result')}{self.place(run)} = v{at};")
        return [f"FOR_UNITS(i, {stage.size}) {{", *(f"  {line}" for line in lines), "}"]

    def with_barriers(self, parts: list[list[str]], first: int) -> list[str]:
        """`parts` are the code of the step's stages from the `first` on. Sharing an input counts as a stage."""
        return [
            line for at, part in enumerate(parts, first) for line in ["__syncthreads();"] * (at in self.waiting) + part
        ]

    def weights(self, at: int, matrix: Matrix, tiling: Tiling) -> str:
        kind, where = "float", "&ONE, 0, 0"
        if matrix.operand is not None:
            kind, stride = self.types[matrix.operand], self.arrays.strides(matrix.operand)[0]
            corner = self.arrays.address(matrix.operand, matrix.start)
            where = f"{corner}, {matrix.down} * {stride}, {matrix.across} * {stride}"
        sizes = f"{matrix.rows}, {matrix.columns}, {tiling.parts}, {int(tiling.held)}"
        return f"const Weights<{kind}, {sizes}> weights{at}{{{where}}};"

    def guess(self, part: Units, array: int) -> str:
        value, place = self.arrays.value(self.types[array], array, "i"), self.place(part.stores[0])
        return f"FOR_UNITS(i, {part.size}) if (const Real value = widened({value}); isfinite(value)) {place} = value;"

    def source(self) -> str:
        staged, arrays, types, inputs = self.staged, self.arrays, self.types, self.inputs
        tiled = enumerate(zip(staged.matrices, tilings(staged, self.threads), strict=True))

        def each(at: int, statement: str) -> str:
            return f"ahead{at}.each([&](int i, auto& value) {{ {statement}; }});"

        return f"""
constexpr int SLOTS = {sum(part.size for part in self.parts)}, TOTALS = {sum(total.size for total in self.totals)};
struct alignas(16) Scratch {{
  Real values[{staged.scratch}];
}};
{block((f"__shared__ {types[at]} input{at}[{width}];" for at, width in inputs.items()), 0)}
{_visitor("each_slot", self.parts)}
{_visitor("each_total", self.totals)}

struct Cell {{
  const Words& words;
  const Layout& layout;
  const Place place;
  const Index chunk = place.chunk;
  {block((f"char* const {line}" for line in arrays.located()), 2)}
  {block((self.weights(at, *both) for at, both in tiled), 2)}
  {block((f"Ahead<{types[at]}, {width}> ahead{at};" for at, width in inputs.items()), 2)}

  INLINE Cell(const Words& words, const Layout& layout, Place place) : words(words), layout(layout), place(place) {{}}
  INLINE void begin(Real* scratch) const {{
    {block(line for stage in staged.begin for line in self.stage(stage))}
  }}
  INLINE void guess(Real* scratch, Index t) const {{
    {block(map(self.guess, self.parts, self.guessed))}
  }}
  INLINE void look_ahead(Index t, Index stop) {{
    if (t >= stop) return;
    {block(each(at, f"value = {arrays.value(types[at], at, 'i')}") for at in inputs)}
    t += PREFETCHED;
    if (t + 1 >= stop) return;  // A lagged input may have no last step.
    {block(each(at, f"prefetch({arrays.address(at, 'i')})") for at in inputs)}
  }}
  INLINE void share_inputs(Index t, Index stop) {{
    {block(self.with_barriers([[each(at, f"input{at}[i] = value")] for at in inputs], 0))}
    look_ahead(t + 1, stop);
  }}
  INLINE void step(Real* scratch, Index t, bool stores) const {{
    {block(self.with_barriers([self.stage(stage) for stage in staged.step], len(inputs)))}
  }}
  INLINE void end(Real* scratch, bool stores = true) const {{
    {block(line for stage in staged.end for line in self.stage(stage))}
  }}
}};
"""
