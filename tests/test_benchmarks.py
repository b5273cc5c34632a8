"""The benchmarks' own code. They set JAX's precision for the whole process, so they run in another."""

from support import ROOT, python

SCRIPT = """
import pytest, gpu_targets, harness, run
from table import table

harness.fastest = lambda calls, rounds: {name: 1.0 + (name == "torch") for name in calls}
gpu_targets.SHAPES[:] = [(2, 9, 3)] * 6
gpu_targets.DENSE[:] = [("GRU", (2, 70, 12), 1, 1, 2)]
settings = run.settings("--device cpu --draws 1 --skip compiled --skip JAX".split())
for group in (*run.ON_A_GPU, run.drawn.drawn_scans):
    print(table(list(run.measured(group, settings))))

ones = gpu_targets.torch.ones(3)
with pytest.raises(AssertionError, match="wrong: torch is off by 0.001"):
    harness.measure(harness.Case("wrong", {"torch": lambda: ones + 1e-3}, {}, lambda: ones), 1)
"""


def test_the_gpus_groups_run_on_a_cpu_and_a_wrong_result_is_not_timed():
    output = python("-c", SCRIPT, cwd=ROOT / "benchmarks").stdout
    assert "| `para_gru`, geometric mean | 2 |" in output and "5×: **missed**" in output
    assert "Where the slowest interface spent its time" in output


PARTS = """
import sys, types, gpu
real = gpu.parts(None)
assert {"cupy methods", "torch:cuda gradients", "jax:cuda rbm", "tests", "gpu_dense"} < set(real)
gpu.select(*gpu.SANITIZED)
gpu.px.backends = lambda: {"cupy": types.SimpleNamespace(available=True)}
scripts = {"crash": "import os; os.abort()", "hang": "print('so far', flush=True); import time; time.sleep(99)"}
gpu.parts = lambda models: {name: [sys.executable, "-c", code] for name, code in scripts.items()} | {
    "last": gpu.conformance("reference", "methods.initial_state[sequential]")
}
attempt = gpu.attempt
def impatiently(command):
    gpu.LIMIT_SECONDS = 3 if "sleep" in command[-1] else 470
    return attempt(command)
gpu.attempt = impatiently
assert gpu.main(["--report", sys.argv[1]]) == 1
"""


def test_the_gpus_report_goes_on_past_a_crash_and_a_hang(tmp_path):
    python("-c", PARTS, tmp_path / "report.md", cwd=ROOT / "benchmarks")
    report = (tmp_path / "report.md").read_text()
    assert "| crash | **failed** |" in report and "| hang | **out of time** |" in report and "so far" in report
    assert "| last | ok |" in report and "1 passed" in report
