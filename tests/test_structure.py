"""Rules for the source that `import-linter` cannot state."""

import ast
import pickle
import re
from collections import Counter

import pytest
from support import ROOT

import pararnn_xp as px
from pararnn_xp import plugin

SOURCES = [path for folder in ("pararnn_xp", "backends", "conformance") for path in (ROOT / folder).rglob("*.py")]


def test_the_guide_explains_the_whole_interface_for_plugins():
    guide = (ROOT / "docs/writing-a-backend.md").read_text("utf-8")
    names = [*plugin.__all__, *plugin.KernelBackend.__abstractmethods__, *plugin.Borrower.__abstractmethods__]
    assert len(plugin.__all__) <= 40
    assert [name for name in names if not re.search(rf"`{name}[`(]", guide)] == []


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text("utf-8")) for path in SOURCES]
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("value", [px.Newton(), px.Cell(px.cells.gru), px.Dense(1), px.sigmoid, px.InputError()])
def test_a_pickle_names_no_private_module(value):
    assert b"pararnn_xp._" not in pickle.dumps(value)
    assert type(pickle.loads(pickle.dumps(value))) is type(value)


@pytest.mark.parametrize(
    "path",
    "_activations.gelu _arrays.namespace _backend.registry.BackendInfo _diagnose.Diagnosis _errors.InputError "
    "_explain.Explanation _linear.Dense _methods.options.Elk _problem.Cell _solve.Solution".split(),
)
def test_the_names_in_the_first_releases_pickles_are_found(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"cpararnn_xp.{module}\n{name}\n.".encode()) is getattr(px, name)
