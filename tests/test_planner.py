"""From a step's graph to a program: its lanes, what is hoisted, its Jacobian, its derivatives and its lowering."""

import numpy as np
import pytest

import pararnn_xp as px
from pararnn_xp._api.problem import Problem
from pararnn_xp._errors import Untraceable
from pararnn_xp._graph.evaluate import evaluate
from pararnn_xp._graph.tape import Tape
from pararnn_xp._program.deferral import defer
from pararnn_xp._program.derivatives import adjoint, tangent
from pararnn_xp._program.jacobian_assembly import jacobian
from pararnn_xp._program.jacobian_diagonal import diagonal
from pararnn_xp._program.sequences import per_sequence
from pararnn_xp.plugin import Backend, Form, Job, Span, address, jvp, stage, unroll, vjp

D = 24
RNG = np.random.default_rng(0)
PARAMS = {"u": RNG.normal(size=(D, D)) / D, "w": RNG.normal(size=(D, D)), "a": RNG.random(D)}


def rotated(h, x, p):
    pairs = np.reshape(h, (*h.shape[:-1], D // 2, 2))
    return np.reshape(np.stack([pairs[..., 1], -pairs[..., 0]], axis=-1), h.shape) + x


# Each step, with its channels, its slots, whether it is affine, and whether it is continuous.
STEPS = {
    "linear": (lambda h, x, p: p["a"] * h + np.sin(x), D, 1, True, True),
    "divided": (lambda h, x, p: h / (2 + x * x), D, 1, True, True),
    "dividing": (lambda h, x, p: x / (2 + h * h), D, 1, False, True),
    "selected by the input": (lambda h, x, p: np.where(x > 0, h, x), D, 1, True, True),
    "selected by the state": (lambda h, x, p: np.where(h > 0, h, x), D, 1, False, False),
    "wrapped": (lambda h, x, p: (h + x) % 1.0, D, 1, False, False),
    "projected": (lambda h, x, p: np.tanh(h + x @ p["w"]), D, 1, False, True),
    "pairs": (rotated, D // 2, 2, True, True),
    "halves": (lambda h, x, p: np.concatenate([h[..., 12:], h[..., :12] * h[..., 12:]], -1) + x, 12, 2, False, True),
    "dense": (lambda h, x, p: np.tanh(h @ p["u"] + x), 1, D, False, True),
    "normalised": (lambda h, x, p: h / np.sqrt(np.sum(h * h, -1, keepdims=True)) + x, 1, D, False, True),
}


def planned(step, batch=(3,)):
    rng = np.random.default_rng(1)
    nested = rng.normal(size=(*batch, D)), rng.normal(size=(*batch, 5, D)), PARAMS, None, None, None
    problem = Problem(step, nested, "reference", False, None)
    return problem.plan("test"), problem.backend.operands(problem.plan("test"), problem.leaves)


@pytest.mark.parametrize("name", STEPS)
def test_the_structure_is_found_whatever_the_batchs_size(name):
    step, *want = STEPS[name]
    program = planned(step)[0].program
    assert [program.channels, program.slots, program.is_affine, program.is_continuous] == want
    assert planned(step, (7,))[0].program == program


def test_a_product_of_the_inputs_is_hoisted_and_the_rest_is_not():
    assert [node.op for node in planned(STEPS["projected"][0])[0].hoisted.nodes].count("matmul") == 1
    assert planned(STEPS["linear"][0])[0].direct_sources() is not None


@pytest.mark.parametrize(
    "mix", [lambda xp, h: h[::-1], lambda xp, h: xp.concat([h[1:], h[:1]]), lambda xp, h: xp.reshape(h.mT, h.shape)]
)
def test_a_step_that_mixes_sequences_is_refused(mix):
    tape = Tape()
    with pytest.raises(Untraceable, match="mixes"):
        per_sequence(tape.finish([mix(tape.xp, tape.input("state", (4, 6), "float32"))]))


@pytest.mark.parametrize("name", STEPS)
def test_a_lanes_jacobian_its_diagonal_and_its_scalar_code(name):
    program, tape, rng = planned(STEPS[name][0])[0].program, Tape(), np.random.default_rng(2)
    (h, *others), (state, *rest) = [rng.normal(size=p.width) for p in program.operands], tape.inputs_of(program.graph)

    def following(h):
        return evaluate(program.graph, np, None, [h, *others])[0]

    want = np.stack([(following(h + 1e-6 * e) - following(h - 1e-6 * e)) / 2e-6 for e in np.eye(len(h))], axis=1)
    graph = tape.finish([jacobian(program, state, rest), diagonal(program, state, rest)])
    for found, expected in zip(evaluate(graph, np, None, [h, *others]), (want, np.diag(want)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7)
    code = unroll(program)
    scalars = evaluate(code.graph, np, None, [np.asarray([h, *others][at][column]) for at, column in code.loads])
    np.testing.assert_allclose(scalars[: len(h)], following(h))


@pytest.mark.parametrize("name", STEPS)
def test_the_adjoint_is_the_transpose_of_the_tangent(name):
    (plan, operands), backend, rng = planned(STEPS[name][0]), Backend(np, "cpu"), np.random.default_rng(3)
    job, arrays = Job(plan.program, px.Sequential(), (3,), 5), [at for at, x in enumerate(operands) if np.ndim(x)]
    seeds = [rng.normal(size=x.shape) if np.ndim(x) else None for x in operands]
    weights = [rng.normal(size=shape) for shape, _ in job.result_types()[:-1]]
    forward = sum(map(np.vdot, jvp(backend, job, operands, [], seeds), weights))
    pulled = vjp(backend, job, operands, [], weights, arrays)
    assert forward == pytest.approx(sum(np.vdot(pulled[at], seeds[at]) for at in arrays))


def test_a_linear_programs_derivatives_read_no_states():
    program = planned(STEPS["pairs"][0])[0].program
    for derived in (tangent(program, (1,)), adjoint(program, (1,), (1,))):
        assert "states" not in dict(derived.sources)


def test_a_dense_cell_is_staged_and_its_weights_gradient_is_one_product():
    program = planned(STEPS["dense"][0])[0].program
    assert [(matrix.rows, matrix.columns) for matrix in stage(program).matrices] == [(D, D)]
    assert stage(planned(STEPS["linear"][0])[0].program) is None
    deferred = defer(adjoint(program, (2,), (1,)).program)
    assert len(deferred.factors) == 1 and not deferred.program.totals


def test_an_address_is_that_of_the_element():
    plan, operands = planned(STEPS["pairs"][0])
    arrays = [operands[0], operands[1][:, ::-1], np.empty((3, D)), np.empty((D, 5, 3)).T]
    lanes, accesses = address(plan.program, Span((3,), 5, 2, 3), [Form("float64", x.shape, x.strides) for x in arrays])
    assert lanes == (1, 3, D // 2)
    for array, (offset, column, time, strides, _) in zip(arrays[1::2], accesses[1::2], strict=True):
        found = offset + column + time + np.dot(strides, (0, 2, 7))  # Slot 1 of channel 7, a step into the span.
        assert found == np.dot(array.strides, (2, 3, 15))
