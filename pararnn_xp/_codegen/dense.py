"""A dense cell as what a kernel can run: loops over its units, with products by fixed matrices between them.

Each lane has a scratch vector, which holds its state, its totals, and what goes into and comes out of a product.
"""

from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np

from .._graph.dtypes import ITEMSIZE
from .._graph.graph import Graph, ancestors
from .._graph.index_maps import follow
from .._graph.node import Node
from .._graph.operations import OPERATIONS
from .._graph.tape import Tape
from .._graph.tracer import Tracer
from .._program.elements import NotScalar, Scalars, is_bulky
from .._program.program import MAX_SPARSE_SLOTS, Program, derived
from .scalar import MAX_SCALAR_OPERATIONS, MAX_STORES, can_unroll

ALIGNMENT = 16  # Of the parts of the scratch vector. Each has as much room again after it, for a vector's overhang.
MAX_STAGES = 96
MAX_SCRATCH_BYTES = 44_000  # With a step's inputs: about a GPU's shared memory, or a CPU's nearest cache.
MAX_WEIGHTS = 2**19  # Beyond this they leave the cache, and the library's matrix products are faster.


class Run(NamedTuple):
    """For unit i, the element `start + step * i` of the scratch vector, or of an operand or result (`array`)."""

    space: Literal["scratch", "operand", "result"]
    array: int
    start: int
    step: int = 1


class Units(NamedTuple):
    """A loop that runs a graph of scalars for each of `size` units. No unit reads what another one stores."""

    size: int
    graph: Graph
    loads: tuple[Run, ...]
    stores: tuple[Run, ...]


class Matrix(NamedTuple):
    """Element (k, j) is at `start + k * down + j * across` in an operand; or, with none, it is 1."""

    operand: int | None
    rows: int
    columns: int
    start: int = 0
    down: int = 0
    across: int = 0


class Product(NamedTuple):
    """The vector at `source` in the scratch, times a matrix, to `target`. It may overhang the end."""

    source: int
    matrix: Matrix
    target: int


Stage = Units | Product
Destination = tuple[int, Run, bool]  # A node, where it goes, and whether it is added to what is there.


class Staged(NamedTuple):
    dtype: str
    scratch: int
    begin: tuple[Stage, ...]
    step: tuple[Stage, ...]
    end: tuple[Stage, ...]

    @property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys(stage.matrix for stage in self.step if isinstance(stage, Product)))


def _streamed(graph: Graph) -> set[Node]:
    """The products of a vector with a matrix that is an input. They are worked out unit by unit, as it goes by."""
    inputs, found = graph.with_role("input"), set()
    for node in graph.nodes:
        if node.op == "matmul" and is_bulky(graph, node) and 1 in node.shape[-2:]:
            matrix = node.args[node.shape[-1] > 1]
            found |= {node} if graph.viewed(matrix) in inputs and min(graph.nodes[matrix].shape[-2:]) > 1 else set()
    return found


def _normalized(graph: Graph) -> Graph:
    """Every large product has its fixed matrix on the right, and every sum runs along the last axis."""
    tape, fixed = Tape(), set(range(len(graph.nodes))) - graph.dependents(graph.with_role("state", "input"))
    xp = tape.xp

    def visit(node: Node, args: list[Tracer]) -> Tracer:
        if node.op == "sum":
            moved = xp.moveaxis(args[0], node.attr, range(-len(node.attr), 0))
            return xp.reshape(xp.sum(xp.reshape(moved, (node.size, -1)), axis=-1, keepdims=True), node.shape)
        if node.op == "matmul" and is_bulky(graph, node) and node.args[0] in fixed and node.args[1] not in fixed:
            return xp.matmul(args[1].mT, args[0].mT, node.attr).mT
        return tape.copy(node, args)

    values = graph.fold(tape.inputs_of(graph), visit)
    return tape.finish([values[index] for index in graph.outputs])


class _Stager:
    def __init__(self, program: Program, storage: tuple[str, ...]) -> None:
        self.program, self.storage, self.graph = program, storage, _normalized(program.graph)
        self.dtype, self.size = program.state[0].dtype, 0
        graph, streamed = self.graph, _streamed(self.graph)
        self.products = [at for at, node in enumerate(graph.nodes) if is_bulky(graph, node) and node not in streamed]
        self.kept = {
            index: self.allocate(graph.nodes[index].size) for index in (*graph.with_role("state"), *self.products)
        }
        self.homes = {index: Run("operand", at, 0) for at, index in enumerate(graph.inputs)} | self.kept

    def allocate(self, size: int) -> Run:
        start, self.size = self.size, self.size + (size + 2 * ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        return Run("scratch", 0, start)

    def view(self, index: int) -> tuple[int, np.ndarray]:
        """The node that this one is a view of, and where in that each element lies."""
        root, nodes = self.graph.viewed(index), self.graph.nodes
        places = np.arange(nodes[index].size).reshape(nodes[index].shape)
        while index != root:
            node, (index,) = nodes[index], nodes[index].args
            (index_map,) = OPERATIONS[node.op].index_maps(node, [nodes[index]])
            places = follow(index_map, node, nodes[index], places)[1]
        return root, places

    def matrices(self, node: Node) -> list[Matrix]:
        """For each row of a product's result, the matrix that makes it."""
        rows, columns = self.graph.nodes[node.args[0]].shape[-1], node.shape[-1]
        if node.op == "sum":
            return [Matrix(None, rows, 1)] * node.size
        root, places = self.view(node.args[1])
        if self.graph.nodes[root].op != "input" or self.graph.nodes[root].attr != "param":
            raise NotScalar
        found = []
        for place in np.broadcast_to(places, (*node.shape[:-2], rows, columns)).reshape(-1, rows, columns):
            start = int(place[0, 0])
            down, across = int(place[min(1, rows - 1), 0]) - start, int(place[0, min(1, columns - 1)]) - start
            if not np.array_equal(place, start + down * np.arange(rows)[:, None] + across * np.arange(columns)):
                raise NotScalar
            found += [Matrix(self.graph.inputs.index(root), rows, columns, start, down, across)] * node.shape[-2]
        return found

    def scalars(self, pieces: list[tuple[int, int]], count: int) -> Scalars:
        wanted = [(index, (start, int(count > 1))) for index, start in pieces]
        return Scalars(self.graph, wanted, count, (), MAX_SCALAR_OPERATIONS, self.products)

    def longest_run(self, index: int, start: int) -> int:
        """How many elements from `start` on follow from the same scalars."""
        good, bad = 1, self.graph.nodes[index].size - start + 1
        count = bad - 1
        while good < count:
            try:
                self.scalars([(index, start)], count)
                good = count
            except NotScalar:
                bad = count
            count = (good + bad) // 2
        return good

    def units(self, targets: list[Destination]) -> list[Stage]:
        """Computes whole nodes into their runs, adding to what is there if asked. Equal lengths share a loop."""
        by_count = defaultdict(list)
        for index, run, adds in targets:
            start = 0
            while start < self.graph.nodes[index].size:
                count = self.longest_run(index, start)
                by_count[count].append((index, start, run._replace(start=run.start + start), adds))
                start += count
                if len(by_count[count]) > MAX_STAGES:
                    raise NotScalar
        stages: list[Stage] = []
        for count, pieces in by_count.items():
            scalars, tape, loads, leaves = self.scalars([piece[:2] for piece in pieces], count), Tape(), [], {}
            for index, elements in sorted(scalars.leaves.items()):
                home = self.homes[index]
                for start, step in elements:
                    loads.append(home._replace(start=home.start + start, step=step))
                    stored = self.storage[home.array] if home.space == "operand" else self.dtype
                    loaded = tape.input("input", (), stored)
                    leaves[index, (start, step)] = tape.cast(loaded, self.graph.nodes[index].dtype)
            values, outputs = scalars.build(tape, leaves), []
            for index, start, run, adds in pieces:
                value = values[index, (start, int(count > 1))]
                loads += [run] * adds
                outputs.append(tape.input("input", (), self.dtype) + value if adds else value)
            stages.append(Units(count, tape.finish(outputs), tuple(loads), tuple(piece[2] for piece in pieces)))
        return stages

    def copy(self, count: int, source: Run | None, target: Run) -> Units:
        tape = Tape()
        if source is None:
            return Units(count, tape.finish([tape.constant(0, self.dtype)]), (), (target,))
        stored = self.storage[source.array] if source.space == "operand" else self.dtype
        return Units(count, tape.finish([tape.cast(tape.input("input", (), stored), self.dtype)]), (source,), (target,))

    def multiply(self, level: list[int]) -> tuple[list[Destination], list[Stage]]:
        """The vectors that these products need to be computed first, and the products."""
        targets: dict[int, Run] = {}
        products: list[Stage] = []
        for index in level:
            node = self.graph.nodes[index]
            left = self.graph.nodes[node.args[0]]
            if node.dtype != self.dtype or node.size > MAX_STAGES * node.shape[-1]:
                raise NotScalar
            root, places = self.view(node.args[0])
            if (
                root in self.kept
                and left.dtype == self.graph.nodes[root].dtype
                and np.array_equal(places.ravel(), np.arange(places.size))
            ):
                source = self.kept[root]
            else:
                source = targets.setdefault(node.args[0], self.allocate(left.size))
            rows = np.broadcast_to(np.arange(left.size).reshape(left.shape)[..., 0], node.shape[:-1]).ravel()
            for at, (row, matrix) in enumerate(zip(rows.tolist(), self.matrices(node), strict=True)):
                products.append(Product(source.start + row, matrix, self.kept[index].start + at * matrix.columns))
        return [(index, run, False) for index, run in targets.items()], products

    def staged(self) -> Staged:
        graph, program = self.graph, self.program
        begin: list[Stage] = []
        step: list[Stage] = []
        end: list[Stage] = []
        targets, advances = [], []
        for at, (index, port) in enumerate(zip(graph.outputs, program.results, strict=True)):
            run = Run("result", at, 0) if port.role == "output" else self.allocate(port.width)
            targets.append((index, run, port.role == "total"))
            if port.role == "state":
                state = self.kept[graph.inputs[at]]
                begin.append(self.copy(port.width, Run("operand", at, 0), state))
                advances.append(self.copy(port.width, run, state))
                end.append(self.copy(port.width, state, Run("result", at, 0)))
            elif port.role == "total":
                begin.append(self.copy(port.width, None, run))
                end.append(self.copy(port.width, run, Run("result", at, 0)))
        waiting = list(self.products)
        while waiting:
            level = [index for index in waiting if ancestors(graph.nodes, graph.nodes[index].args).isdisjoint(waiting)]
            vectors, products = self.multiply(level)
            # Two loops cannot share a value, so a result is computed in the first loop that has all it needs.
            ready = [each for each in targets if vectors and ancestors(graph.nodes, each[:1]).isdisjoint(waiting)]
            step += [*self.units(vectors + ready), *products]
            targets = [each for each in targets if each not in ready]
            waiting = [index for index in waiting if index not in level]
        step += [*self.units(targets), *advances]
        return Staged(self.dtype, self.size, tuple(begin), tuple(step), tuple(end))


@derived
def _staged(program: Program, storage: tuple[str, ...] | None) -> Staged | str:
    """Or a clause that says why not."""
    carried = {port.dtype for port in program.results if port.role != "output"}
    if program.channels > 1 or not program.state or program.graph.opaque:
        return "it is not one dense recurrence"
    if carried not in ({"float32"}, {"float64"}):
        return "its state is not of one floating type"
    if (weights := sum(port.width for port in program.operands if port.role == "param")) > MAX_WEIGHTS:
        return f"its {weights:,} weights are over the limit of {MAX_WEIGHTS:,}"
    if max(port.width for port in program.state) <= MAX_SPARSE_SLOTS and can_unroll(program):
        return "it is small"
    try:
        staged = _Stager(program, storage or tuple(port.dtype for port in program.operands)).staged()
    except NotScalar:
        return "it is more than loops over units and products by fixed matrices"
    inputs = sum(port.width * max(4, ITEMSIZE[port.dtype]) for port in program.operands if port.role == "input")
    if (size := staged.scratch * ITEMSIZE[staged.dtype] + inputs) > MAX_SCRATCH_BYTES:
        return f"its vectors take {size:,} bytes, over the limit of {MAX_SCRATCH_BYTES:,}"
    if sum(matrix.rows * matrix.columns for matrix in staged.matrices) > MAX_WEIGHTS or len(staged.step) > MAX_STAGES:
        return f"it has over {MAX_WEIGHTS:,} weights or {MAX_STAGES} loops and products, the limits"
    # With no product of any size, unrolled code does as well, and fills a vector with lanes however narrow the cell is.
    large = [each for each in staged.matrices if each.operand is None or each.rows * each.columns > MAX_SPARSE_SLOTS**2]
    worthwhile = large or (program.slots > ALIGNMENT and _streamed(program.graph)) or not can_unroll(program)
    return staged if worthwhile else "it is small"


def stage(program: Program, storage: tuple[str, ...] | None = None) -> Staged | None:
    """None unless the program is a dense cell whose only large products are with matrices of moderate size."""
    staged = _staged(program, storage)
    return staged if isinstance(staged, Staged) else None


@derived
def has_kernel(program: Program) -> bool:
    return stage(program) is not None or can_unroll(program)


def why_no_kernel(program: Program) -> str:
    stores = sum(port.width for port in program.results)
    size = f"gives {stores:,} numbers, over the limit of {MAX_STORES}" if stores > MAX_STORES else ""
    size = size or f"has more than {MAX_SCALAR_OPERATIONS:,} operations on single numbers, the limit"
    return f"a step of one lane {size} for scalar code; and as for a dense kernel, {_staged(program, None)}"
