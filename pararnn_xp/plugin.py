"""The public interface for authors of backends. `docs/writing-a-backend.md` explains each name."""

from ._arrays import Array, Shape, compile_time_constant
from ._codegen.addressing import Form, address
from ._codegen.dense import Matrix, Product, Run, Staged, Units, stage
from ._codegen.render import Target, expand, render
from ._codegen.scalar import unroll
from ._graph.dtypes import ITEMSIZE
from ._graph.graph import Graph
from ._graph.node import Node
from ._graph.tracer import Tracer
from ._program.program import Port, Program, derived
from ._program.spans import Span
from ._runtime.backend import Backend
from ._runtime.cache import cached_binary
from ._runtime.implicit import Implicit
from ._runtime.kernels import Buffer, KernelBackend
from ._runtime.launching import Borrower
from ._runtime.policy import Capabilities
from ._runtime.registry import kernels_for, load_backend
from ._runtime.semantics import Semantics
from ._runtime.transforms import jvp, vjp, vmap
from ._solvers.device_rules import DeviceRules
from ._solvers.job import Job
from ._solvers.options import Method, as_method

# In the order of the guide's sections: backends, programs, frameworks, kernels, and the code for them.
__all__ = [  # noqa: RUF022
    "Backend", "Capabilities", "Semantics", "Array", "Shape", "load_backend",
    "Job", "Method", "as_method", "Program", "Port", "Span", "Graph", "Node", "derived",
    "jvp", "vjp", "vmap", "Implicit", "Borrower", "kernels_for", "compile_time_constant",
    "KernelBackend", "Buffer", "Form", "ITEMSIZE", "address", "cached_binary", "DeviceRules",
    "unroll", "stage", "Staged", "Units", "Product", "Matrix", "Run", "Target", "Tracer", "expand", "render",
]  # fmt: skip
