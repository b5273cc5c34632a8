"""All that this backend uses of JAX's private interfaces. `tests/test_private_interfaces.py` fails if one moves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

_CALLBACK_TARGETS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def lower_with_devices(primitive: Any) -> None:
    """`custom_partitioning` must know the devices. If JAX cannot be asked for them, a sharded batch is gathered."""
    with suppress(ImportError):
        from jax._src.dispatch import prim_requires_devices_during_lowering

        prim_requires_devices_during_lowering.add(primitive)


def has_several_devices(module: Any) -> bool:
    """Whether a module that is being lowered will be partitioned."""
    devices = getattr(module.axis_context, "device_assignment", None) or ()
    return len(devices) > 1 and module.axis_context.abstract_mesh is not None


def add_buffer_callback(module: Any, callback: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """Adds a callback to a module now, to be called later: the result takes the results' types, and the arrays."""
    index = np.uint64(len(module.host_callbacks))
    module.add_host_callback(callback)

    def call(types: Sequence[Any], *arrays: Any) -> Any:
        return jax.ffi.ffi_call(_CALLBACK_TARGETS[platform], types)(*arrays, index=index)

    return call


def is_jaxs_own(equation: Any) -> bool:
    """Of a `custom_jvp`. Those of JAX's own functions, such as `relu`, are the true derivatives."""
    sources = equation.params["jvp_jaxpr_fun"], equation.params["call_jaxpr"].jaxpr
    rule, function = (Path(each.debug_info.func_src_info.partition(" at ")[2]) for each in sources)
    # After `defjvps` any rule seems to be JAX's. Of its own functions, only those of these two packages use that.
    seems_own = not rule.name.startswith("custom_derivatives.py") or not {"nn", "scipy"}.isdisjoint(function.parts)
    return seems_own and all(path.is_relative_to(jax.__path__[0]) for path in (rule, function))
