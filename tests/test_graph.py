"""The table of operations, and the passes that read it. NumPy and finite differences are the oracles."""

import numpy as np
import pytest
from pararnn_xp_cupy._target import TARGET as CUDA
from pararnn_xp_numpy._target import TARGET as LLVM

import pararnn_xp as px
from pararnn_xp._graph.derivatives import pull_back, push_forward
from pararnn_xp._graph.evaluate import evaluate
from pararnn_xp._graph.index_maps import follow
from pararnn_xp._graph.operations import FUNCTIONS, OPERATIONS
from pararnn_xp._graph.tape import Tape
from pararnn_xp._program.elements import Scalars
from pararnn_xp._program.program import Draft, Port
from pararnn_xp._program.sequences import per_sequence
from pararnn_xp.plugin import Job, expand, render

ON_FLOATS = sorted(name for name in FUNCTIONS if OPERATIONS[name].types not in ("bitwise", "predicate"))
ARRANGEMENTS = {
    "broadcast": lambda xp, a: xp.broadcast_to(a[:, :1], (5, 2, 3, 4)),
    "reshape": lambda xp, a: xp.reshape(a, (4, 6)),
    "permute": lambda xp, a: xp.permute_dims(a, (2, 0, 1)),
    "slice": lambda xp, a: a[1:, ::-1, 3::-2],
    "concat": lambda xp, a: xp.concat([a[:, 2:], a, a[:, :2]], axis=1),
}
STRUCTURED = ARRANGEMENTS | {
    "sum": lambda xp, a: xp.sum(a, axis=(0, 2)),
    "matmul": lambda xp, a: a @ a[:1].mT,
    "where": lambda xp, a: xp.where(a > 0.5, a, a[0] * a),
}


def traced(function, *arrays, role="input"):
    tape = Tape()
    return tape.finish([function(tape.xp, *(tape.input(role, x.shape, x.dtype.name) for x in arrays))])


def run(graph, *arrays):
    return evaluate(graph, np, None, arrays)[0]


def check_derivatives(function, *arrays):
    graph, rng = traced(function, *arrays), np.random.default_rng(1)
    directions, weights = [rng.normal(size=x.shape) for x in arrays], rng.normal(size=graph.results[0].shape)

    def forward(xp, *values):
        (value,), (tangent,) = push_forward(graph, values[: len(arrays)], values[len(arrays) :])
        return xp.zeros_like(value) if tangent is None else tangent

    def backward(xp, seed, *values):
        shares = zip(pull_back(graph, values[: len(arrays)], [seed]), values[len(arrays) :], strict=True)
        return sum((xp.sum(share * each) for share, each in shares if share is not None), 0 * xp.sum(seed))

    ends = [run(graph, *(x + size * d for x, d in zip(arrays, directions, strict=True))) for size in (1e-6, -1e-6)]
    slope, both = (ends[0] - ends[1]) / 2e-6, (*arrays, *directions)
    np.testing.assert_allclose(run(traced(forward, *both), *both), slope, atol=1e-6)
    np.testing.assert_allclose(
        run(traced(backward, weights, *both), weights, *both), np.sum(slope * weights), atol=1e-5
    )


def operands(name):
    rng, shapes = np.random.default_rng(0), [(3, 4), (4,)][: OPERATIONS[name].arity]
    return [rng.uniform(0.1, 0.9, shape) + (name == "acosh") for shape in shapes]


@pytest.mark.parametrize("name", ON_FLOATS)
def test_the_derivative_of_a_function(name):
    check_derivatives(lambda xp, *args: getattr(xp, name)(*args), *operands(name))


@pytest.mark.parametrize("name", STRUCTURED)
def test_the_value_derivative_and_scalars_of_a_structured_operation(name):
    a = np.random.default_rng(0).random((2, 3, 4))
    graph, want = traced(STRUCTURED[name], a), STRUCTURED[name](np, a)
    np.testing.assert_allclose(run(graph, a), want)
    check_derivatives(STRUCTURED[name], a)

    tape, wanted = Tape(), [(graph.outputs[0], (at, 0)) for at in range(want.size)]
    flat, scalars = tape.input("input", (a.size,), "float64"), Scalars(graph, wanted, 1, (), 10**4)
    values = scalars.build(tape, {(0, element): flat[element[0]] for element in scalars.leaves[0]})
    np.testing.assert_allclose(run(tape.finish([tape.xp.stack([values[v] for v in wanted])]), a.ravel()), want.ravel())


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_an_index_map_finds_what_numpy_moves(name):
    a = np.arange(24.0).reshape(2, 3, 4)
    graph = traced(ARRANGEMENTS[name], a)
    (node,), want = graph.results, ARRANGEMENTS[name](np, a).ravel()
    args, found = [graph.nodes[arg] for arg in node.args], np.zeros(node.size)
    for at, arg, index_map in zip(node.args, args, OPERATIONS[name].index_maps(node, args), strict=True):
        reads, places = follow(index_map, node, arg, np.arange(node.size))
        found[reads] += run(type(graph)(graph.nodes, [at]), a).ravel()[places[reads]]
    np.testing.assert_array_equal(found, want)


@pytest.mark.parametrize("name", ON_FLOATS)
def test_the_linearity_of_a_function(name):
    """Which arguments it is additive in, by trying it, and whether it has a jump, by looking along a fine grid."""
    args, row = operands(name), OPERATIONS[name]
    graph = traced(lambda xp, *args: getattr(xp, name)(*args), *args)

    def is_linear_in(*moved):
        def scaled(factor):
            return run(graph, *(x * factor if at in moved else x for at, x in enumerate(args)))

        return np.allclose(scaled(-2.5), -2.5 * scaled(1)) and np.allclose(scaled(0.3), 0.3 * scaled(1))

    each = [is_linear_in(at) for at in range(len(args))]
    found = "linear" if is_linear_in(0, 1) else "bilinear" if all(each) else "first" if each[0] else "nonlinear"
    assert row.linearity == found or row.linearity == "jumps" or name == "nextafter"
    if row.linearity != "jumps" and name not in ("divide", "pow", "tan"):  # These three have poles.
        grid = np.linspace(-3, 3, 6001)[:, None]
        for args in ([grid, np.array([-0.7, 0.7])], [np.array([-0.7, 0.7]), grid])[: row.arity]:
            values = run(traced(lambda xp, *args: getattr(xp, name)(*args), *args[: row.arity]), *args[: row.arity])
            gaps = abs(np.diff(np.where(abs(values) < 2, values, np.nan), axis=0))
            assert not np.any(gaps > 0.45)


@pytest.mark.parametrize("target", [LLVM, CUDA], ids=["llvm", "cuda"])
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_every_function_is_printed(name, target):
    zeros = [np.zeros((), "int32" if OPERATIONS[name].types == "bitwise" else "float32")] * OPERATIONS[name].arity
    graph = expand(traced(lambda xp, *args: getattr(xp, name)(*args), *zeros), target)
    assert len(render(graph, target, range(len(graph.nodes)))) == len(graph.nodes) - len(zeros)


def unknown(tape, x):
    return tape.add("erfinv", [x], None, x.shape, x.type)


def unknown_program():
    draft = Draft(1)
    draft.give("state", unknown(draft.tape, draft.take(Port("state", 1, "float32"))))
    return draft.finish()


PASSES = {
    "typing": lambda graph: Tape().elementwise("erfinv", 1.0),
    "evaluation": lambda graph: run(graph, np.ones(2, "float32")),
    "forward mode": lambda graph: push_forward(graph, seeds := Tape().inputs_of(graph), seeds),
    "reverse mode": lambda graph: pull_back(graph, seeds := Tape().inputs_of(graph), seeds),
    "sequences": per_sequence,
    "scalars": lambda graph: Scalars(graph, [(1, (0, 0))], 1, (), 100),
    "linearity": lambda graph: unknown_program().is_affine,
    "llvm": lambda graph: render(graph, LLVM, [1]),
    "cuda": lambda graph: render(graph, CUDA, [1]),
}


@pytest.mark.parametrize("name", PASSES)
def test_no_pass_guesses_at_an_unknown_operation(name):
    with pytest.raises(KeyError, match="erfinv"):
        PASSES[name](traced(lambda xp, x: unknown(xp.tape, x), np.ones(2, "float32"), role="state"))


def test_equal_work_is_one_node_and_unused_work_is_dropped():
    graph = traced(lambda xp, a: [xp.exp(a), xp.sin(a) + xp.sin(a)][1], np.ones(2))
    assert [node.op for node in graph.nodes] == ["input", "sin", "add"]


def test_subgraphs_tell_nodes_apart_and_survive_copying_and_encoding():
    def program(body):
        draft = Draft(1)
        x = draft.take(Port("state", 2, "float64"))
        draft.give("state", draft.tape.add("loop", [x], None, x.shape, x.type, (traced(body, np.ones(2)),)))
        return draft.finish()

    first, tape = program(lambda xp, a: xp.sin(a)), Tape()
    assert first == program(lambda xp, a: xp.sin(a)) != program(lambda xp, a: xp.cos(a))
    assert tape.finish(tape.inline(first.graph, tape.inputs_of(first.graph))) == first.graph
    assert Job.decode(Job(first, px.Auto(), (), 1).encode(), (), 1).program == first
    assert program(lambda xp, a: xp.tape.add("call", [a], print, a.shape, a.type)).graph.opaque
