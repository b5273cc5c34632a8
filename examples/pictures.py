"""Draws the pictures in docs/how-it-works.md from what the library computes.

python examples/pictures.py [folder for the plots]
"""

import numpy as np
from common import figure, folder

import pararnn_xp as px
from pararnn_xp._solvers.parallel_scan import _prefixes  # Not public. It is run here so that the tree is the real one.


def jacobians(steps=6, width=4):
    """The Jacobian of the residuals, for three cells with four numbers of state."""
    rng = np.random.default_rng(0)

    def weights(names, size):
        return {name: rng.uniform(0.5, 1, size) for name in names.split()}

    half = width // 2
    cells = {
        "para_gru: diagonal": (px.cells.para_gru, np.zeros(width), 3 * width, weights("a_z a_r a_n", width)),
        "para_lstm: 2 × 2 blocks": (
            px.cells.para_lstm,
            (np.zeros(half), np.zeros(half)),
            3 * half,
            weights("a_f a_g a_o p_f p_o", half),
        ),
        "elman: dense": (px.cells.elman, np.zeros(width), width, {"u": rng.uniform(-0.8, 0.8, (width, width))}),
    }
    matrices = {}
    for title, (step, h0, features, params) in cells.items():
        problem = step, h0, 0.5 * rng.normal(size=(steps, features)), params
        matrices[title] = px.linearize(*problem, px.solve(*problem).states).to_dense()
    return matrices


def leaky(h, x, p):
    return h + 0.1 * (px.namespace(h).tanh(0.95 * h + x) - h)


def iterates(steps=400, updates=7):
    """The loop's trajectory, and Newton's iterates, from the first guess on."""
    t = np.arange(steps)[:, None]
    problem = leaky, np.zeros(1), 0.3 * np.sin(t / 25) + 0.25 * np.sin(t / 7)
    later = [px.solve(*problem, method=px.Newton(max_iters=k, finish=False)).states for k in range(1, updates + 1)]
    return px.solve(*problem, method="sequential").states, np.stack([np.zeros(t.shape), *later])


def scan_tree(steps=16):
    """For each round of the scan, the pairs that it joins. A stretch of time is (first step, last step)."""
    rounds = []

    def join(earlier, later):
        rounds.append(list(zip(earlier.tolist(), later.tolist(), strict=True)))
        return np.stack([earlier[:, 0], later[:, 1]], axis=-1)

    _prefixes(np, join, np.arange(1, steps + 1)[:, None].repeat(2, axis=-1))
    return rounds


def draw_jacobians(path, matrices, width=4):
    with figure(path, 1, len(matrices), size=(9, 3.5)) as row:
        for axes, (title, matrix) in zip(row, matrices.items(), strict=True):
            axes.imshow(np.sign(matrix) * abs(matrix) ** 0.4, cmap="bwr_r", vmin=-1, vmax=1, alpha=0.75)
            middles, labels = np.arange(0, len(matrix), width) + (width - 1) / 2, range(1, len(matrix) // width + 1)
            for edge in middles + width / 2:
                axes.axhline(edge, color="0.8", linewidth=0.5)
                axes.axvline(edge, color="0.8", linewidth=0.5)
            axes.set(title=title, xticks=middles, yticks=middles, xticklabels=labels, yticklabels=labels)
            axes.set_xlabel("state at step")
        row[0].set_ylabel("residual at step")


def draw_iterates(path, trajectory, guesses):
    colors = [f"C{k}" for k in range(len(guesses))]
    errors = abs(guesses - trajectory).max((1, 2))
    with figure(path, 1, 2, width_ratios=(2.5, 1), size=(9, 3.2)) as (left, right):
        left.plot(trajectory, color="0.8", linewidth=5, label="the loop")
        for k in range(4):
            left.plot(guesses[k], color=colors[k], linewidth=1.2, label=f"update {k}" if k else "first guess")
        left.set(xlabel="step", ylabel="state")
        left.legend(frameon=False, ncols=5, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1)
        right.semilogy(errors, color="0.6", zorder=0)
        right.scatter(range(len(errors)), errors, color=colors)
        right.set(xlabel="update", ylabel="largest error", xticks=range(len(errors)))


def draw_scan(path, rounds):
    steps = range(1, 2 * len(rounds[0]) + 1)
    with figure(path, size=(9, 3.6)) as axes:
        axes.vlines(steps, 0, len(rounds) + 0.4, color="0.85", linewidth=1)
        for depth, pairs in enumerate(rounds, 1):
            for (first, middle), (_, last) in pairs:
                color = "C0" if first == 1 else "C1"
                axes.plot([middle, last], [depth - 1, depth], color=color, linewidth=1)
                box = {"boxstyle": "round", "facecolor": "white", "edgecolor": color}
                axes.text(last, depth, f"{first}–{last}", ha="center", va="center", fontsize=8, bbox=box)
        axes.set(xlabel="step", ylabel="round", xticks=steps, yticks=range(1, len(rounds) + 1))
        axes.set_ylim(len(rounds) + 0.5, 0)


def main(out):
    matrices, (trajectory, guesses), rounds = jacobians(), iterates(), scan_tree()
    draw_jacobians(out / "jacobian.png", matrices)
    draw_iterates(out / "iterates.png", trajectory, guesses)
    draw_scan(out / "scan.png", rounds)
    return {"matrices": matrices, "errors": abs(guesses - trajectory).max((1, 2)), "rounds": rounds}


if __name__ == "__main__":
    main(folder())
