"""CUDA's kernels on torch's and JAX's memory, run on the CPU: what the host drives must allocate nothing of its own."""

import jax
import pytest
from cuda_on_cpu import LAUNCHES, CudaOnCpu
from pararnn_xp_conformance import parametrize_with_checks
from pararnn_xp_jax import _callback
from pararnn_xp_torch import _operator

CHECKS = [
    "methods.contract[newton-para_lstm]",
    "methods.lengths_and_resets[newton-para_lstm-reverse]",
    "methods.guess[newton]",
    "gradients.of_every_argument[newton-para_gru]",
    "gradients.of_every_argument[shooting-para_gru]",
    "operations.derivatives[activations]",
]


def forget_plans():
    _callback._planned.cache_clear()
    _callback.kernel_call.cache_clear()
    jax.clear_caches()


@pytest.fixture(autouse=True)
def borrowed_kernels(monkeypatch):
    for module in (_operator, _callback):
        monkeypatch.setattr(module, "kernels_for", lambda platform: CudaOnCpu)
    for name in ("empty", "view"):
        monkeypatch.setattr(CudaOnCpu, name, None)
    forget_plans()
    LAUNCHES.clear()
    yield
    forget_plans()
    assert LAUNCHES


@parametrize_with_checks("torch", *CHECKS)
def test_torch(check):
    check()


@parametrize_with_checks("jax", *CHECKS)
def test_jax(check):
    check()
