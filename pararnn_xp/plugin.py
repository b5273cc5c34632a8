"""The public interface for authors of backends. `docs/backends.md` is the guide."""

from ._arrays import COMPILED_WHOLE, Array, Shape, compile_time_constant, dtype_name, namespace
from ._backend.addressing import Access, Addressing, Form, address, edge_of
from ._backend.base import Backend, Capabilities, Job
from ._backend.cache import cached_binary
from ._backend.driver import Driver
from ._backend.implicit import Implicit
from ._backend.kernels import Buffer, KernelBackend, Launcher, contiguous, result_types
from ._backend.registry import kernels_for, load_backend
from ._backend.render import Stages, Target, expand, render
from ._backend.semantics import Kinks, Mode, Semantics
from ._backend.serial import decode, encode
from ._backend.transforms import jvp, stored_states, vjp, vmap
from ._capture.bytecode import usage
from ._capture.reach import is_library
from ._capture.stand_in import StandIn
from ._graph.dtypes import FLOATS, ITEMSIZE
from ._graph.ir import Graph, Node
from ._graph.tape import Tape
from ._graph.tracer import Tracer
from ._methods.links import PROGRESS, SHOOTING_SLACK, Link
from ._methods.options import Method, as_method
from ._methods.programs import iteration_programs, rule, slack, with_jacobian
from ._methods.scan import chunked_scan
from ._methods.spans import Chunks, Span
from ._methods.status import LOOP_STATUS
from ._methods.twins import twin_rule
from ._plan.affine import is_affine
from ._plan.derivatives import with_results
from ._plan.jacobian import is_continuous
from ._plan.plan import plan_trace
from ._plan.program import SMALL_SLOTS, Port, Program, derived
from ._plan.stages import Matrix, Product, Run, Stage, Staged, Units, has_kernel, stage
from ._plan.unroll import Unrolled, can_unroll, unroll

__all__ = [
    "COMPILED_WHOLE",
    "FLOATS",
    "ITEMSIZE",
    "LOOP_STATUS",
    "PROGRESS",
    "SHOOTING_SLACK",
    "SMALL_SLOTS",
    "Access",
    "Addressing",
    "Array",
    "Backend",
    "Buffer",
    "Capabilities",
    "Chunks",
    "Driver",
    "Form",
    "Graph",
    "Implicit",
    "Job",
    "KernelBackend",
    "Kinks",
    "Launcher",
    "Link",
    "Matrix",
    "Method",
    "Mode",
    "Node",
    "Port",
    "Product",
    "Program",
    "Run",
    "Semantics",
    "Shape",
    "Span",
    "Stage",
    "Staged",
    "Stages",
    "StandIn",
    "Tape",
    "Target",
    "Tracer",
    "Units",
    "Unrolled",
    "address",
    "as_method",
    "cached_binary",
    "can_unroll",
    "chunked_scan",
    "compile_time_constant",
    "contiguous",
    "decode",
    "derived",
    "dtype_name",
    "edge_of",
    "encode",
    "expand",
    "has_kernel",
    "is_affine",
    "is_continuous",
    "is_library",
    "iteration_programs",
    "jvp",
    "kernels_for",
    "load_backend",
    "namespace",
    "plan_trace",
    "render",
    "result_types",
    "rule",
    "slack",
    "stage",
    "stored_states",
    "twin_rule",
    "unroll",
    "usage",
    "vjp",
    "vmap",
    "with_jacobian",
    "with_results",
]
