"""The library takes what people have."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import pararnn_xp as px

XS = np.arange(6.0, dtype="float32").reshape(3, 2)


@px.Cell
def decayed(h, x, p):
    return p * h + x


def summed(h, x, p):
    return (p * h + x,) * 2


@pytest.mark.parametrize("kind", [pd.DataFrame, xr.DataArray])
def test_labelled_arrays_convert(kind):
    h0, p = pd.Series(XS[0]), xr.DataArray(np.float32([1, 2]))
    for states in (px.solve(decayed, h0, kind(XS), p).states, px.scan(summed, h0, kind(XS), params=p)[1]):
        assert type(states) is np.ndarray and states.tolist() == [[0, 3], [2, 9], [6, 23]]
    assert px.parallel_scan(1.0, kind(XS), h0).tolist() == [[0, 2], [2, 5], [6, 10]]
    with pytest.raises(px.InputError, match="xs must hold numbers of one type, but NumPy reads it as object"):
        px.scan(summed, h0, pd.DataFrame({"a": [1.0], "b": ["text"]}), params=p)


def test_a_plain_step_of_solve_can_still_read_params_by_label():
    assert px.solve(lambda h, x, p: p["rate"] * h + x, XS[0], XS, pd.Series({"rate": 0.0})).final.tolist() == [4, 5]


def test_a_numpy_scalar_keeps_its_type():
    final, _ = px.scan(summed, np.float32(1), XS[:, 0], params=0.5)
    assert final == 5.125 and final.dtype == "float32"
    with pytest.raises(px.InputError, match="type of init from float32 into float64"):
        px.scan(summed, np.float32(1), XS[:, 0].astype(float), params=0.5)


@pytest.mark.parametrize("traced", [True, False])
def test_numpys_arrays_go_with_a_frameworks_inputs(traced):
    h0, p = XS[0, ::-1], np.broadcast_to(np.float32(2), (2,))

    def loss(xs):
        def step(h, x, p):
            return p * h + (x if traced else x.flatten())

        return px.solve(step, h0, xs, p).final.sum() + px.scan(lambda *a: (step(*a), None), h0, xs, params=p)[0].sum()

    for convert, grad in ((torch.tensor, torch.func.grad), (jnp.asarray, jax.grad)):
        assert loss(convert(XS)) == 62 and grad(loss)(convert(XS)).tolist() == [[8, 8], [4, 4], [2, 2]]
    with pytest.raises(px.InputError, match="xs is an array of jax, but init is one of torch"):
        px.scan(summed, torch.ones(2), jnp.asarray(XS), params=p)


def test_a_decorated_cell_pickles():
    assert pickle.loads(pickle.dumps(decayed)) is decayed
    assert pickle.loads(pickle.dumps(px.Cell(summed))).step is summed


def test_solve_points_a_scans_step_to_scan():
    with pytest.raises(px.InputError, match=r"returns `\(carry, y\)`, use `px\.scan`"):
        px.solve(summed, XS[0], XS, 0.5)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
def test_a_result_that_cannot_fit_is_refused(convert):
    h0 = convert(np.ones(2**10, "float32"))
    with pytest.raises(px.LimitError, match=r"The states would take 4,194,304\.0 GiB.*px\.scan"):
        px.solve(lambda h, x: h / 2, h0, None, steps=2**40)
    with pytest.raises(px.LimitError, match=r"ys would take 4,194,304\.0 GiB.*carry"):
        px.scan(lambda h, x: (h / 2, h), h0, length=2**40)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_never_multiplied_by_element():
    matrix, ones = np.matrix([[0.5, 0.2], [0.1, 0.3]]), np.ones((2, 2))
    np.testing.assert_allclose(px.scan(lambda c, _: (matrix * c, None), ones, None, 1)[0], matrix @ ones)
    with pytest.raises(px.InputError, match=r"params is an np\.matrix"):
        px.scan(lambda c, _, p: (p * c, None), ones, None, 1, params=matrix)
