"""The conformance suite itself: that it finds faults, and what it reports."""

import json

import pararnn_xp_conformance as suite
import pytest
from pararnn_xp_conformance import _check
from support import ROOT, declare_backends, install, python

import pararnn_xp as px
from pararnn_xp._api.cli import main
from pararnn_xp._runtime import registry

FAULTS = {
    "IgnoresInitialState": "methods.initial_state[sequential]",
    "SwapsBlockProduct": "linear.order_of_products[parallel_scan-blocks-float32]",
    "IgnoresStrides": "shapes.strides[sequential-19]",
    "StopsAfterThreeSteps": "methods.newton_iterates_to_convergence",
    "CarriesHalfPrecision": "dtypes.half_precision_carries_float32[sequential-float16]",
    "DropsAGradient": "gradients.of_every_argument[sequential-para_gru]",
}
BYSTANDER = "linear.reversal[forward_substitution]"


@pytest.fixture
def broken(tmp_path, monkeypatch):
    declare_backends(tmp_path, **{name: f"broken_backends:{name}" for name in FAULTS})
    monkeypatch.syspath_prepend(tmp_path)
    registry._entry_points.cache_clear()
    yield
    registry._entry_points.cache_clear()


@pytest.mark.parametrize(("backend", "name"), FAULTS.items())
def test_a_fault_fails_the_check_named_for_it(broken, backend, name):
    outcomes = suite.run([backend], [name, BYSTANDER]).outcomes
    assert outcomes[name][backend].status == "failed"
    assert outcomes[name][backend].reason.startswith("Failure")
    assert outcomes[BYSTANDER][backend].status == "passed"


def test_the_command_reports_and_exits_with_the_verdict(broken, tmp_path, capsys):
    name, files = FAULTS["IgnoresInitialState"], ["--json", f"{tmp_path}/r.json", "--markdown", f"{tmp_path}/r.md"]
    assert main(["conformance", "--backend", "numpy", "--backend", "IgnoresInitialState", "-k", name, *files]) == 1
    assert (tmp_path / "r.md").read_text() == capsys.readouterr().out
    row = json.loads((tmp_path / "r.json").read_text())[name]
    assert [row[key]["status"] for key in row] == ["passed", "failed", "skipped"]
    assert main(["conformance", "--backend", "numpy", "-k", name]) == 0


def test_with_no_backend_named_all_are_compared():
    report = suite.run(patterns=["methods.contract[auto-para_gru]", "of_captured_arrays"])
    values, gradients = (report.outcomes[name] for name in sorted(report.outcomes, reverse=True))
    assert {"reference", "reference:array_api_strict", "numpy", "torch", "jax"} < set(values)
    assert values["across"].status == gradients["across"].status == "passed"
    assert gradients["numpy"] == suite.Outcome("skipped", None, "the backend does not declare gradients")
    assert px.backends()["cupy"].available or values["cupy"].status == "skipped"


def test_backends_that_disagree_fail_together(monkeypatch):
    def disagrees(s):
        s.agree("a value", s.normal(3) + (s.backend == "numpy"), 0.1)

    monkeypatch.setitem(_check._CHECKS, "made.up", suite.Check("made.up", disagrees, {}, (), False))
    report = suite.run(["numpy", "reference"], ["made.up"])
    assert not report.ok
    assert report.outcomes["made.up"]["across"].reason == "numpy and reference differ in a value"


def test_expected_failures_are_strict(broken, tmp_path):
    backend, file = "IgnoresInitialState", tmp_path / "expected.toml"
    file.write_text(f'[{backend}]\r\n"{FAULTS[backend]}" = "h0 is not supported"\r\n', "utf-8-sig")
    report = suite.run([backend], [FAULTS[backend]], expected_failures=file)
    assert report.ok and report.having("expected failure")[0][2].reason == "h0 is not supported"
    file.write_text(f'[{backend}]\n"{BYSTANDER}" = "it once failed"\n')
    assert not suite.run([backend], [BYSTANDER], expected_failures=file).ok


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'[numpy]\n"{BYSTANDER}" = ""', "needs the reason"),
        ('[numpy]\n"no.such" = "x"', "not the name of a check"),
        (f'"{BYSTANDER}" = "x"', "heading"),
        ("[numpy", "Cannot read"),
    ],
)
def test_a_bad_file_of_expected_failures_is_refused(tmp_path, text, cause):
    (tmp_path / "expected.toml").write_text(text)
    with pytest.raises(px.InputError, match=cause):
        suite.run(["numpy"], [BYSTANDER], expected_failures=tmp_path / "expected.toml")


@pytest.mark.parametrize(("args", "cause"), [(["--backend", "nope"], "no such backend"), (["-k", "nope"], "--list")])
def test_a_mistyped_name_is_an_error(args, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["conformance", *args])
    assert stop.value.code == 2 and cause in capsys.readouterr().err


def test_the_seed_decides_the_inputs():
    def error(seed):
        return suite.run(["numpy"], ["methods.contract[auto-para_gru]"], seed=seed).having("passed")[0][2].error

    assert error(1) == error(1) != error(2)


def test_a_third_party_backend_is_discovered_and_passes(tmp_path):
    install(ROOT / "examples/backend", tmp_path)
    found = python("-c", "from pararnn_xp._api.cli import main; main(['info'])", path=[tmp_path], cwd=tmp_path)
    assert "frugal     cpu (NumPy" in found.stdout
    (tmp_path / "test_frugal.py").write_text((ROOT / "examples/backend/test_frugal.py").read_text())
    summary = python("-m", "pytest", "-q", "test_frugal.py", path=[tmp_path], cwd=tmp_path).stdout.splitlines()[-1]
    assert int(summary.split()[0]) > 200 and "passed" in summary
