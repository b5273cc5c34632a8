"""Every way to install, into an empty environment. They download a lot, so they run only with `PARARNN_XP_FULL=1`."""

import os
import shutil
import subprocess
import tomllib
import venv

import pytest
from support import ROOT, python
from test_docs import code_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = sorted(set(PROJECT["optional-dependencies"]) - {"dev", "emulator", "gpu", "peers", "test"})
# What each extra is for, besides the README's example.
USES = {
    "cpu": "assert px.explain(step, np.zeros(16), xs, {'a': 0, 'b': 0}).kernel",
    "cuda12": "import pararnn_xp_cupy._device as d; assert d.compile_source('__global__ void f() {}', 90)",
    "torch": "import torch; assert px.explain(step, torch.zeros(16), torch.ones(99, 16), {'a': 0, 'b': 0}).kernel",
    "jax": "import jax.numpy as j; assert px.explain(step, j.zeros(16), j.ones((9999, 16)), {'a': 0, 'b': 0}).kernel",
    "rbm": "from pararnn_xp.rbm import RBM; RBM(2, n_iter=1).fit(np.eye(4))",
    "plot": "px.diagnose(step, np.zeros(16), xs[0, :200], {'a': 0, 'b': 0}).plot()",
    "conformance": "import pararnn_xp_conformance as c; assert c.parametrize_with_checks('reference')",
}
USES["cuda13"] = USES["cuda12"]

pytestmark = pytest.mark.skipif(not os.environ.get("PARARNN_XP_FULL"), reason="it needs PARARNN_XP_FULL=1")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+file://localhost{ROOT.as_posix()}"}


@pytest.mark.parametrize("extra", ["", *EXTRAS])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs(source, extra, sources, tmp_path):
    venv.create(tmp_path / "env")
    interpreter = tmp_path / "env/bin/python"
    try:
        python(
            "-m", "pip", "--python", interpreter, "install", "--no-compile", f"pararnn-xp[{extra}] @ {sources[source]}"
        )
        script = f"{code_of(ROOT / 'README.md')}\n{USES.get(extra, '')}\nprint(px.__file__)"
        output = subprocess.check_output([interpreter, "-I", "-c", script], cwd=tmp_path, text=True)
        assert "(2, 100000, 16) (2, 16)" in output and str(tmp_path / "env") in output
    finally:
        shutil.rmtree(tmp_path / "env")
