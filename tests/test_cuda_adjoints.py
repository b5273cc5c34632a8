"""The CUDA kernels of derivatives, run on the CPU: torch's buffers go to them as they would on a GPU."""

import pytest
from cuda_on_cpu import CudaOnCpu
from pararnn_xp_conformance import parametrize_with_checks
from pararnn_xp_torch import _operator

CHECKS = [
    "gradients.of_every_argument[s*-p",
    "gradients.lengths_and_resets[shooting-reverse-para_gru]",
    "gradients.of_a_long_sequence",
    "gradients.overflow_meets_zero[s",
    "gradients.precise_and_repeatable[shooting",
    "transforms.forward_mode[shooting-para_lstm]",
    "gradients.of_every_argument[s*-gru]",
]


@pytest.fixture(autouse=True)
def cuda_kernels(monkeypatch):
    monkeypatch.setattr(_operator, "kernels_for", lambda platform: CudaOnCpu)


@parametrize_with_checks("torch", *CHECKS)
def test_adjoint(check):
    check()
