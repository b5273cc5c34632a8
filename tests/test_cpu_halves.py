"""Half precision in the CPU kernels, on processors that convert float16 themselves and on those that cannot."""

import ml_dtypes
import numpy as np
import pytest
from support import ROOT, python

import pararnn_xp as px

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN.


def one_step(step, values):
    args = step, np.zeros(1, "float32"), values[:, None, None]
    assert px.explain(*args, backend="numpy").kernel
    return px.solve(*args, backend="numpy").final[:, 0]


def assert_same(found, want):
    np.testing.assert_array_equal(found, want)
    np.testing.assert_array_equal(np.signbit(found)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_value_and_every_tie(dtype):
    halves = np.arange(2**16, dtype="uint16").view(dtype)
    exact = halves.astype("float32")
    assert_same(one_step(lambda h, x: x.astype("float32"), halves), exact)
    ties = exact[:-1] / 2 + exact[1:] / 2
    near = np.concat([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), np.float32([65520, 1e30])])
    assert_same(one_step(lambda h, x: x.astype(dtype).astype("float32"), near), near.astype(dtype).astype("float32"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_state_that_is_a_constant(dtype):
    states = px.solve(lambda h, x: np.full_like(h, 1.5), np.zeros(3, dtype), np.ones((4, 3), dtype)).states
    np.testing.assert_array_equal(states, np.full((4, 3), 1.5, dtype), strict=True)


def test_on_a_processor_without_f16c(tmp_path):
    code = """
import numpy as np, pararnn_xp_numpy._halves as halves, test_cpu_halves
halves._converts_float16 = lambda: False
test_cpu_halves.test_every_value_and_every_tie(np.float16)
"""
    python("-c", code, path=[ROOT / "tests"], PARARNN_XP_CACHE=str(tmp_path))
