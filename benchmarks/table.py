"""Rows as a Markdown table."""

from collections.abc import Sequence

from harness import Row


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(row: Row, columns: Sequence[str], peers: bool = True) -> str:
    goal = (
        "" if row.goal is None else f"{_figure(row.goal)}{'×' * bool(row.peer)}: {'met' if row.met else '**missed**'}"
    )
    cells = [row.name, *(_figure(row.ours.get(column)) for column in columns)]
    if peers:
        speedup = f"{_figure(row.peer_time / max(row.ours.values()))}×" if row.peer else ""
        size = "" if row.megabytes is None else f"{row.megabytes:.0f}"
        cells += [size, row.peer, _figure(row.peer_time or None), speedup]
    return f"| {' | '.join([*cells, goal])} |"


def table(rows: Sequence[Row]) -> str:
    """With the profile of each row that missed its goal."""
    order = ["NumPy", "CuPy", "torch", "compiled", "JAX", "Factor"]
    columns, peers = [name for name in order if any(name in row.ours for row in rows)], any(row.peer for row in rows)
    heads = ["Work", *columns, *["MB", "Peer", "Its ms", "Speed-up"] * peers, "Goal"]
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *(line(row, columns, peers) for row in rows)]
    profiles = [f"- {row.name}: {row.profile}" for row in rows if row.profile]
    return "\n".join(lines + ["", "Where the slowest interface spent its time:", "", *profiles] * bool(profiles))
