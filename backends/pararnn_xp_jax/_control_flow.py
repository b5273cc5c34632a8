"""The core's solvers on JAX's control flow, so that a trace does not grow with the length."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pararnn_xp.plugin import Array, Backend


class LaxBackend(Backend):
    eager = False

    def __init__(self, xp: Any = jnp, device: Any = None, platform: str | None = None) -> None:
        super().__init__(jnp, None)  # JAX places what is computed by itself.
        self.platform = platform or jax.default_backend()
        self.call_width = 0 if self.platform == "cpu" else 2**16  # On a CPU, `lax.scan` has no time to save.

    @staticmethod
    def product(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)  # On a GPU the default is TF32.

    def loop(self, body: Any, carry: Any, inputs: Sequence[Array], steps: int, reverse: bool) -> tuple[Any, Any]:
        return lax.scan(body, carry, inputs, steps, reverse)

    def while_loop(self, condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
        return lax.while_loop(condition, body, carry)

    def cond(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return lax.cond(condition, then, otherwise)
