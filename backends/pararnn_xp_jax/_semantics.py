"""What a step means in JAX: its kinks, its settings, and the ways in which it can change a gradient."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from pararnn_xp.plugin import Array, Semantics

from ._private import is_jaxs_own

_CUSTOM = "it uses a custom derivative"


@contextmanager
def permissive() -> Iterator[None]:
    """The library's own code broadcasts across ranks and mixes types, which JAX can be set to refuse."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _control_in(jaxpr: Any) -> str | None:
    for equation in jaxpr.eqns:
        name, found = equation.primitive.name, None
        if name == "stop_gradient":
            found = "it stops a gradient"
        elif name.startswith("custom_vjp") or (name.startswith("custom_jvp") and not is_jaxs_own(equation)):
            found = _CUSTOM
        elif not name.startswith("custom_jvp"):
            found = next(filter(None, map(_control_in, jaxprs_in_params(equation.params))), None)
        if found:
            return found
    return None


class JaxSemantics(Semantics):
    writes_in_place = False

    @staticmethod
    def working_on(device: Any) -> AbstractContextManager[Any]:
        return permissive()

    @staticmethod
    def kinks() -> Any:
        return Semantics.kinks()._replace(abs_at_zero=1, even_ties=True)

    @staticmethod
    def mode() -> tuple[bool, Any]:
        return False, (jax.enable_x64.value, jax.default_matmul_precision.value)

    @staticmethod
    def is_unreadable(value: Any) -> bool:
        return isinstance(value, jax.Ref)

    @staticmethod
    def gradient_control(value: Any) -> str | None:
        return _CUSTOM if isinstance(value, jax.custom_vjp) else None

    @staticmethod
    def inspect(step: Callable[[list[Array]], list[Array]], state: list[Array]) -> tuple[str | None, list[set[int]]]:
        jaxpr, parts = jax.make_jaxpr(step)(state).jaxpr, range(len(state))
        used = [dce_jaxpr(jaxpr, [at == part for at in parts])[1] for part in parts]
        return _control_in(jaxpr), [{at for at in parts if flags[at]} for flags in used]
