"""The last result of a job, from which a `Solution` reads its diagnostics."""

from typing import Any

from .._arrays import Array

LOOP_STATUS = (0.0, 0.0, 1.0, 0.0)  # Iterations, residual, converged, fell back.


def status(xp: Any, iterations: Array, residual: Array, converged: Array) -> Array:
    """Of an iteration whose own result stands."""
    return xp.stack([iterations, residual, xp.astype(converged, xp.float32), xp.zeros_like(residual)])


def loop_status(xp: Any, device: Any, fell_back: bool = False) -> Array:
    """It is computed on the device, since a copy from the host could not be captured in a CUDA graph."""
    fields = xp.arange(len(LOOP_STATUS), device=device)
    return xp.astype(fields >= 2 if fell_back else fields == 2, xp.float32)


def counting(xp: Any, iterations: Array, results: list[Array]) -> list[Array]:
    """A job's results, with some earlier iterations added to their status."""
    return [*results[:-1], xp.concat([results[-1][:1] + iterations, results[-1][1:]])]
