"""The figure of a `Diagnosis`."""

from __future__ import annotations

from math import inf, log, log10
from typing import TYPE_CHECKING, Any

import numpy as np

from .stability import FORGOTTEN

if TYPE_CHECKING:
    from .diagnose import Diagnosis

DECADES = 8  # Shown on each side of 1. Past that, only the direction matters.
STYLES = {"newton": ("C0", "o"), "quasi": ("C1", "s"), "elk": ("C2", "^"), "shooting": ("C3", "D")}


def _forgetting(axes: Any, diagnosis: Diagnosis) -> None:
    spans, left = diagnosis.forgetting.T
    decades = np.clip(left / log(10), -4 * DECADES, 4 * DECADES)
    axes.loglog(spans, 10**decades, color="black")
    axes.axhline(FORGOTTEN, color="gray", linestyle=":", linewidth=1)
    memory = "longer than the sequence"
    if diagnosis.memory < inf:
        memory = f"{diagnosis.memory:,.0f} steps"
        axes.axvline(diagnosis.memory, color="gray", linestyle=":", linewidth=1)
    low, high = min(decades.min(), log10(FORGOTTEN)) - 1, max(decades.max(), 0) + 1
    axes.set_ylim(10 ** max(low, -DECADES), 10 ** min(high, DECADES))
    axes.set(xlabel="steps after a change in the state", ylabel="share of it left, at worst")
    axes.set_title(f"Memory: {memory}\nLyapunov exponent: {diagnosis.lyapunov:+.3g} a step", fontsize="medium")


def _residuals(axes: Any, diagnosis: Diagnosis) -> None:
    runs = {name: each for name, each in diagnosis.methods.items() if each.residuals}
    seen = [residual for each in runs.values() for residual in each.residuals if 0 < residual < inf] or [1.0]
    floor, ceiling = min(seen) / 10, min(max(seen), seen[0] * 10**DECADES) * 10
    for name, each in runs.items():
        color, marker = STYLES[name]
        label, line = (f"{name} (stalls)", "--") if each.fell_back else (name, "-")
        shown = np.clip(each.residuals, floor, ceiling)
        axes.semilogy(shown, line, color=color, marker=marker, markersize=3, linewidth=1.2, label=label)
    for level, text in ((floor, "zero"), (ceiling, "blown up")):
        if any(level in np.clip(each.residuals, floor, ceiling) for each in runs.values()):
            axes.axhline(level, color="gray", linestyle=":", linewidth=1)
            axes.text(0.99, level, text, color="gray", ha="right", va="bottom", transform=axes.get_yaxis_transform())
    axes.margins(y=0.1)
    axes.set(xlabel="updates", ylabel="largest residual")
    axes.set_title("Convergence", fontsize="medium")
    axes.locator_params(axis="x", integer=True)
    if runs:
        axes.legend(frameon=False, fontsize="small")


def plot_diagnosis(diagnosis: Diagnosis) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("A plot needs matplotlib. The extra `plot` installs it.") from error
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    _forgetting(left, diagnosis)
    _residuals(right, diagnosis)
    return figure
