"""Jacobian assembly."""

from typing import Any

import numpy as np

import pararnn_xp as px

from .._check import check
from .._oracle import leaves, on_arrays, slope, tree_map
from .._subject import FINITE_DIFFERENCES, Subject
from ._cells import CHANNELWISE, problem
from .linear import SOLVERS

_STRUCTURES = {"para_gru": None, "pendulum": px.Dense, "elman": px.Dense}


def _linearized(s: Subject, cell: str) -> tuple[px.Linearization, Any, Any]:
    """At random states; with those states, packed, and the residuals as a function of them."""
    step, h0, xs, params = problem(s, cell, 4, "float64", batch=(2,))
    states = tree_map(lambda h: s.uniform(2, 4, h.shape[-1], dtype="float64"), h0)
    linear = px.linearize(step, *s.arrays((h0, xs, params, states)))

    def residuals(packed: np.ndarray) -> np.ndarray:
        after = s.call(linear.unpack, packed)
        before = tree_map(lambda h, rest: np.concatenate([h[:, None], rest[:, :-1]], 1), h0, after)
        rows = [step(on_arrays(lambda h, t=t: h[:, t], before), xs[:, t], params) for t in range(4)]  # type: ignore[misc]
        return packed - s.call(linear.pack, tree_map(lambda *row: np.stack(row, 1), *rows))

    s.expect("unpacked", leaves(s.numpy(linear.unpack(linear.pack(s.arrays(states)))))[-1], leaves(states)[-1])
    return linear, s.call(linear.pack, states), residuals


@check(cell=(*CHANNELWISE, "elman"))
def finite_differences(s: Subject, cell: str) -> None:
    linear, states, residuals = _linearized(s, cell)
    kind = _STRUCTURES.get(cell, px.BlockDiagonal)
    s.confirm(
        isinstance(linear.jacobians, kind) if kind else not isinstance(linear.jacobians, tuple),
        f"the structure is {kind}",
    )
    s.expect("residuals", s.numpy(linear.residuals), residuals(states), 1e-14)
    units = np.eye(states[0].size).reshape(-1, *states.shape[1:])
    columns = [slope(lambda size, unit=unit: residuals(states + size * unit)).reshape(2, -1) for unit in units]  # type: ignore[misc]
    s.expect("to_dense()", s.numpy(linear.to_dense()), np.stack(columns, -1), FINITE_DIFFERENCES)


@check(solver=SOLVERS, cell=("para_gru", "para_lstm", "pendulum"))
def newton_step(s: Subject, solver: str, cell: str) -> None:
    linear, states, _ = _linearized(s, cell)
    want = np.linalg.solve(s.numpy(linear.to_dense()), -s.numpy(linear.residuals).reshape(2, -1, 1))
    s.expect(
        "the step", s.numpy(getattr(px, solver)(linear.jacobians, -linear.residuals)), want.reshape(states.shape), 1e-13
    )


@check("gradients", cell=("para_gru", "para_lstm", "elman"))
def gradients_at_zero(s: Subject, cell: str) -> None:
    """A zero annihilates NaN in the chain rule's products, which must not take their own derivative away."""
    step, h0, xs, params = problem(s, cell, 5, "float64", batch=(2,))
    h0, states = tree_map(np.zeros_like, h0), tree_map(lambda h: np.zeros((2, 5, h.shape[-1])), h0)
    named = {f"argument {at}": array for at, array in enumerate(leaves((h0, xs, params, states)))}

    def assembled(*values: Any) -> list[Any]:
        given = iter(values)
        linear = px.linearize(step, *on_arrays(lambda _: next(given), (h0, xs, params, states)))
        return [getattr(linear.jacobians, "a", linear.jacobians), linear.residuals]

    s.differentiates(assembled, lambda *values: s.call(assembled, *values), **named)
