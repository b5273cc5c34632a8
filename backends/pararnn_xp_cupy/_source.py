"""A kernel's source: what is generated from its program, between the prelude and a schedule."""

from importlib.resources import files

from pararnn_xp.plugin import (
    ITEMSIZE,
    PROGRESS,
    SHOOTING_SLACK,
    Link,
    Program,
    derived,
    expand,
    is_affine,
    render,
    rule,
    slack,
    stage,
    unroll,
)

from ._arrays import Arrays, Signature
from ._cell import Cell
from ._dense_source import DenseCell
from ._target import TARGET, block, c_type

SHARED_BYTES = 40_000


def block_threads(program: Program, shooting: bool) -> int:
    """As many as can share their links, up to four warps."""
    link = Link.width(program.slots) * ITEMSIZE[program.state[0].dtype] if shooting else 0
    return next(threads for threads in (128, 64, 32) if threads * link <= SHARED_BYTES)


def _function(name: str, program: Program) -> str:
    """One of the rule's functions. It reads all of its arguments before it writes, so they may overlap."""
    code = unroll(program, tuple(port.dtype for port in program.operands))
    graph = expand(code.graph, TARGET)
    arguments = [f"const Real* in{at}" for at in range(len(program.operands))]
    arguments += [f"Real* out{at}" for at in range(len(program.results))]
    lines = [
        f"const Real v{index} = in{at}[{column}];" for index, (at, column) in zip(graph.inputs, code.loads, strict=True)
    ]
    lines += render(graph, TARGET, range(len(graph.nodes)))
    lines += [f"out{at}[{column}] = v{index};" for index, (at, column) in zip(graph.outputs, code.stores, strict=True)]
    return f"INLINE void {name}({', '.join(arguments)}) {{\n  {block(lines, 2)}\n}}\n"


def _rule(program: Program, guessed: bool) -> str:
    dtype = program.state[0].dtype
    return (
        f"using Real = {c_type(dtype)};\nconstexpr int SLOTS = {program.slots}, LINK = {Link.width(program.slots)};\n"
        f"constexpr float SLACK = {slack(program, SHOOTING_SLACK)}, PROGRESS = {PROGRESS};\n"
        f"constexpr bool STARTS_WELL = {int(guessed or is_affine(program))};\n"
    ) + "".join(_function(name, function) for name, function in rule(program.slots, dtype).items())


def _read(*names: str) -> str:
    return "".join(files(__package__).joinpath(f"{name}.cuh").read_text("utf-8") for name in names)


def _header(arrays: Arrays, threads: int) -> str:
    return f"constexpr int {arrays.sizes()}, THREADS = {threads};\n{_read('prelude')}"


@derived
def source(program: Program, signature: Signature) -> str:
    """The kernel that the signature names."""
    if staged := stage(program, signature.storage):
        dense = DenseCell(program, staged, signature)
        real = f"using Real = {c_type(staged.dtype)};\n"
        return _header(dense.arrays, dense.threads) + real + _read("dense") + dense.source()
    cell, linked = Cell(program, signature), signature.kernel != "sweep"
    schedule = _rule(program, bool(cell.guessed)) + _read("links", signature.kernel) if linked else _read("sweep")
    return _header(cell.arrays, block_threads(program, linked)) + cell.source() + _read("loop") + schedule
