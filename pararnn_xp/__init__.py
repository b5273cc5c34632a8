"""Nonlinear recurrences in parallel over time. Write a cell once, and run it as a fused kernel."""

import sys

from . import cells
from ._activations import gelu, relu, sigmoid, silu, softplus
from ._api.cell import Cell
from ._api.diagnose import Convergence, Diagnosis, diagnose
from ._api.explain import Explanation, explain, explained
from ._api.linear import BlockDiagonal, Dense, forward_substitution, parallel_scan
from ._api.linearize import Linearization, linearize
from ._api.scan import scan
from ._api.scan_vjp import scan_vjp
from ._api.solve import Solution, solve
from ._arrays import namespace
from ._errors import BackendError, Error, InputError, LimitError, NoKernelWarning, TraceError
from ._runtime.registry import BackendInfo, backends, use_backend
from ._solvers.options import Auto, Elk, Newton, Quasi, Sequential, Shooting

__all__ = [  # noqa: RUF022
    "scan", "scan_vjp", "solve", "Solution", "Cell", "cells",
    "namespace", "gelu", "relu", "sigmoid", "silu", "softplus",
    "Auto", "Sequential", "Shooting", "Newton", "Quasi", "Elk",
    "forward_substitution", "parallel_scan", "BlockDiagonal", "Dense", "linearize", "Linearization",
    "explain", "explained", "Explanation", "diagnose", "Diagnosis", "Convergence",
    "backends", "BackendInfo", "use_backend",
    "Error", "BackendError", "InputError", "LimitError", "TraceError", "NoKernelWarning",
]  # fmt: skip

# Pickles name the public module, so that the private ones are free to move. Those of 0.1.0 name these.
for _name in set(__all__) - {"cells"}:
    globals()[_name].__module__ = __name__
for _name in "_backend.registry _diagnose _explain _linear _methods.options _problem _solve".split():
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
