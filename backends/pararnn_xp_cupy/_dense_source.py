"""Generates the CUDA source of a dense cell's sweep."""

from pararnn_xp.plugin import Graph, Matrix, Product, Program, Run, Stage, Staged, Units, expand, render

from ._arrays import Arrays, Signature
from ._dense_block import Tiling, barriers, blocks_each, dense_threads, tilings
from ._target import TARGET, block, c_type


class DenseCell:
    def __init__(self, program: Program, staged: Staged, signature: Signature) -> None:
        self.staged, self.operands, self.threads = staged, len(program.operands), dense_threads(staged)
        self.arrays = Arrays(program, signature)
        self.types = [c_type(dtype) for dtype in self.arrays.dtypes]
        self.inputs = {at: port.width for at, port in enumerate(program.operands) if port.role == "input"}

    def place(self, run: Run) -> str:
        at, array = f"{run.start} + {run.step} * i", run.array + self.operands * (run.space == "result")
        if run.space == "scratch":
            return f"scratch[{at}]"
        return f"input{array}[{at}]" if array in self.inputs else self.arrays.value(self.types[array], array, at)

    def units(self, units: Units) -> list[str]:
        graph = expand(units.graph, TARGET)
        lines = [
            f"const auto v{index} = {self.place(run)};" for index, run in zip(graph.inputs, units.loads, strict=True)
        ]
        lines += render(graph, TARGET, range(len(graph.nodes)))
        lines += [f"{self.place(run)} = v{index};" for index, run in zip(graph.outputs, units.stores, strict=True)]
        return [f"FOR_UNITS(i, {units.size}) {{", *(f"  {line}" for line in lines), "}"]

    def stage(self, stage: Stage) -> list[str]:
        if not isinstance(stage, Product):
            return self.units(stage)
        at = self.staged.matrices.index(stage.matrix)
        return [f"weights{at}.multiply(scratch + {stage.source}, scratch + {stage.target});"]

    def step(self) -> list[str]:
        """Shares the inputs that were loaded ahead, loads the next, and runs the stages."""
        sharing = [Units(width, Graph((), ()), (), (Run("operand", at, 0),)) for at, width in self.inputs.items()]
        waiting = barriers([*sharing, *self.staged.step], self.threads)
        parts = [[f"ahead{at}.each([&](int i, auto& value) {{ input{at}[i] = value; }});"] for at in self.inputs]
        for last in parts[-1:]:  # Before any barrier, which the loads cannot be moved past.
            last.append("look_ahead(t + 1);")
        parts += map(self.stage, self.staged.step)
        return [line for at, lines in enumerate(parts) for line in ["__syncthreads();"] * (at in waiting) + lines]

    def weights(self, at: int, matrix: Matrix, tiling: Tiling) -> str:
        kind, where = "float", "&ONE, 0, 0"
        if matrix.operand is not None:
            kind, stride = self.types[matrix.operand], self.arrays.strides(matrix.operand)[0]
            corner = self.arrays.address(matrix.operand, matrix.start)
            where = f"{corner}, {matrix.down} * {stride}, {matrix.across} * {stride}"
        sizes = f"{matrix.rows}, {matrix.columns}, {tiling.parts}, {int(tiling.held)}"
        return f"const Weights<{kind}, {sizes}> weights{at}({where});"

    def source(self) -> str:
        staged, arrays, types, inputs = self.staged, self.arrays, self.types, self.inputs
        tiled = enumerate(zip(staged.matrices, tilings(staged, self.threads), strict=True))
        loads = [
            f"ahead{at}.each([&](int i, auto& value) {{ value = {arrays.value(types[at], at, 'i')}; }});"
            for at in inputs
        ]
        prefetches = [f"ahead{at}.each([&](int i, auto&) {{ prefetch({arrays.address(at, 'i')}); }});" for at in inputs]
        return f"""
extern "C" __global__ void __launch_bounds__(THREADS, {blocks_each(self.threads)})
    sweep(const Words words, const Layout layout, float* status) {{
  alignas(16) __shared__ Real scratch[{staged.scratch}];
  {block((f"__shared__ {types[at]} input{at}[{width}];" for at, width in inputs.items()), 2)}
  {block((f"Ahead<{types[at]}, {width}> ahead{at};" for at, width in inputs.items()), 2)}
  if (blockIdx.x == 0 && threadIdx.x == 0 && status) EACH(i, 4) status[i] = i == 2;
  const Place place(layout, blockIdx.x % layout.lanes, blockIdx.x / layout.lanes);
  const Index chunk = place.chunk;
  {block((f"char* const {line}" for line in arrays.located()), 2)}
  {block((self.weights(at, *each) for at, each in tiled), 2)}
  const auto look_ahead = [&](Index t) {{
    if (t >= layout.steps) return;
    {block(loads)}
    t += PREFETCHED;
    if (t + 1 >= layout.steps) return;  // A lagged input may have no last step.
    {block(prefetches)}
  }};
  {block((line for stage in staged.begin for line in self.stage(stage)), 2)}
  look_ahead(0);
  __syncthreads();
  for (Index t = 0; t < layout.steps; ++t) {{
    {block(self.step())}
  }}
  __syncthreads();
  {block((line for stage in staged.end for line in self.stage(stage)), 2)}
}}
"""
