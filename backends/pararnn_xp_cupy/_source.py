"""A kernel's source: what is generated from its program, between the prelude and a schedule."""

from importlib.resources import files

from pararnn_xp.plugin import DeviceRules, Program, Staged, derived, expand, render, stage, unroll

from ._arrays import Arrays, Signature
from ._cell import ScalarCell
from ._dense_block import blocks_each
from ._dense_source import DenseCell
from ._grid import block_threads, marks
from ._target import TARGET, block, c_type


def _function(name: str, program: Program) -> str:
    """One of the rule's functions. It reads all of its arguments before it writes, so they may overlap."""
    code = unroll(program)
    graph = expand(code.graph, TARGET)
    arguments = [f"const Real* in{at}" for at in range(len(program.operands))]
    arguments += [f"Real* out{at}" for at in range(len(program.results))]
    lines = [
        f"const Real v{index} = in{at}[{column}];" for index, (at, column) in zip(graph.inputs, code.loads, strict=True)
    ]
    lines += render(graph, TARGET, range(len(graph.nodes)))
    lines += [f"out{at}[{column}] = v{index};" for index, (at, column) in zip(graph.outputs, code.stores, strict=True)]
    return f"INLINE void {name}({', '.join(arguments)}) {{\n  {block(lines, 2)}\n}}\n"


def _read(*names: str) -> str:
    return "".join(files(__package__).joinpath(f"{name}.cuh").read_text("utf-8") for name in names)


def _header(arrays: Arrays, threads: int) -> str:
    return f"constexpr int {arrays.sizes()}, THREADS = {threads};\n{_read('prelude')}"


def _iteration(program: Program, functions: dict[str, Program]) -> str:
    """What a kernel needs to iterate by a rule."""
    constants = f"constexpr int MARKS = {marks(program)};\nconstexpr float PROGRESS = {DeviceRules.progress};\n"
    return constants + "".join(_function(*each) for each in functions.items()) + _read("teams")


def _scalar(program: Program, signature: Signature) -> list[str]:
    cell = ScalarCell(program, signature)
    parts = [_header(cell.arrays, block_threads(program, signature.kernel)), cell.source(), _read("loop")]
    if signature.kernel == "sweep":
        return [*parts, _read("sweep")]
    dtype, rules = program.state[0].dtype, DeviceRules(program)
    constants = (
        f"using Real = {c_type(dtype)};\nconstexpr int SLOTS = {program.slots}, LINK = {rules.link_width};\n"
        f"constexpr float SLACK = {rules.slack};\n"
        f"constexpr bool STARTS_WELL = {int(bool(cell.guessed) or program.is_affine)};\n"
    )
    return [*parts, constants, _iteration(program, rules.on_links()), _read("links", signature.kernel)]


def _dense(program: Program, staged: Staged, signature: Signature) -> list[str]:
    cell = DenseCell(program, staged, signature)
    constants = f"using Real = {c_type(staged.dtype)};\nconstexpr int BLOCKS_EACH = {blocks_each(cell.threads)};\n"
    parts = [_header(cell.arrays, cell.threads), constants, _read("dense"), cell.source(), _read("dense_loop")]
    if signature.kernel == "sweep":
        return [*parts, _read("dense_sweep")]
    return [*parts, _iteration(program, DeviceRules(program).on_twins()), _read("relaxation")]


@derived
def source(program: Program, signature: Signature) -> str:
    """The kernel that the signature names."""
    staged = stage(program, signature.storage[: len(program.operands)])
    return "".join(_dense(program, staged, signature) if staged else _scalar(program, signature))
