"""Speeds up an existing torch model with `parallelize`, and then streams a recording through it in pieces.

python examples/lstm.py [folder for the plot]
"""

import copy

import torch
from common import best_times, figure, folder
from pararnn_xp_torch import parallelize
from torch import nn

RATE = 48_000


class Amplifier(nn.Module):
    """The usual model of a guitar amplifier. It is plain torch, and here it is untrained."""

    def __init__(self, width=32):
        super().__init__()
        self.lstm = nn.LSTM(1, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, sound, state=None):
        hidden, state = self.lstm(sound, state)
        return sound + self.head(hidden), state


def stream(model, sound, piece):
    """Each piece starts from the last one's final state, so memory grows with the piece and not the recording."""
    state = None
    for part in sound.split(piece, dim=1):
        output, state = model(part, state)
        yield output


def plucks(samples):
    """A rising scale, four notes a second, (1, samples, 1)."""
    time = torch.arange(samples) / RATE
    note, since = time // 0.25, time % 0.25
    return (torch.exp(-12 * since) * torch.sin(2 * torch.pi * 110 * 2 ** (note % 12 / 12) * since))[None, :, None]


@torch.no_grad()
def main(out, seconds=2, piece=16_384):
    torch.manual_seed(0)
    original, sound = Amplifier().eval(), plucks(int(seconds * RATE))
    fast = parallelize(copy.deepcopy(original))  # It works in place. The copy is only for the comparison.
    exact = copy.deepcopy(original).double()(sound.double())[0]

    calls = {
        "torch.nn.LSTM": lambda: original(sound)[0],
        "torch.nn.LSTM, streamed": lambda: torch.cat(list(stream(original, sound, piece)), dim=1),
        "parallelize": lambda: fast(sound)[0],
        "parallelize, streamed": lambda: torch.cat(list(stream(fast, sound, piece)), dim=1),
    }
    times = best_times(calls, rounds=2)
    errors = {name: (call() - exact).abs().flatten() for name, call in calls.items()}
    print(f"{sound.shape[1]:,} samples, whole and in pieces of {piece:,}. Errors are against torch in float64.")
    for name in calls:
        print(f"  {name:<24}{times[name]:8.1f} ms   error {errors[name].max():.1e}")

    with figure(out / "lstm.png", 1, 2) as (left, right):
        left.bar_label(left.barh(list(times), times.values(), color=["0.6", "0.6", "C0", "C0"]), fmt=" %.0f")
        left.set(xlabel="time (ms)", title=f"{seconds} seconds of sound")
        left.invert_yaxis()
        for name, color in (("torch.nn.LSTM", "0.6"), ("parallelize, streamed", "C0")):
            worst = nn.functional.max_pool1d(errors[name][None], RATE // 16)[0]
            right.plot(torch.arange(len(worst)) / 16, worst, color=color, linewidth=1, label=name)
        right.set(xlabel="time (s)", ylabel="largest error", ylim=(0, None), title="Against float64")
        right.legend(frameon=False, loc="lower center", ncols=2, fontsize=8)
    return {"errors": {name: float(error.max()) for name, error in errors.items()}, "model": fast}


if __name__ == "__main__":
    torch.set_num_threads(1)  # torch's LSTM is fastest so, on one long sequence. The kernels have their own threads.
    main(folder())
