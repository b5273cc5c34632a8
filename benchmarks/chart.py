"""Draws the README's chart from the tables of `docs/performance.md`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SHOWN = r"`(para_gru` \(\d+, \d+, \d+\)(, gradient)?|LSTM` \(1, 65536, \d+\)(, gradient)?|GRU` \(1, 65536, \d+\))"


def draw():
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if re.match(rf"\| {SHOWN} \|", line)][::-1]
    speedups = [float(row[-2].rstrip("×")) for row in rows]
    figure = Figure((8, 0.32 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#e08a3c" if "gradient" in row[0] else "#3b75af" for row in rows]
    bars = axes.barh([row[0].replace("`", "") for row in rows], speedups, color=colours)
    axes.bar_label(
        bars,
        [f"{size:.{int(size < 10)}f}× {row[-4].strip('`')}" for size, row in zip(speedups, rows, strict=True)],
        padding=4,
    )
    axes.set(xscale="log", xlim=(1, 4 * max(speedups)), xlabel="Speed-up on two CPU cores, for (batch, length, width)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/speed.png", dpi=110)


if __name__ == "__main__":
    draw()
