"""A benchmark's rows as a picture: the speed-up for each shape, and a roofline."""

import io
import statistics
from pathlib import Path
from typing import Any

from opengemm.cli.results import Row
from opengemm.files.writing import write_atomically

_FORMATS = (".png", ".svg", ".pdf")
_FASTER, _SLOWER, _GREY = "#2b7bba", "#d95f02", "#666666"
_INCHES_A_BAR, _WIDEST_INCHES, _MOST_LABELS = 0.2, 40, 200
_SLANTED = {"rotation": 20, "ha": "right"}


def refuse_undrawable(path: Path) -> None:
    """For use before the benchmark, not after it."""
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise ValueError(f"a picture's name must end in {', '.join(_FORMATS)}; got {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise RuntimeError(f"pictures need `pip install matplotlib`, which is the `plot` extra: {error}") from None


def draw(rows: list[Row], gpu_name: str, path: Path) -> None:
    refuse_undrawable(path)
    picture = io.BytesIO()
    figure_of(rows, gpu_name).savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, picture.getvalue())


def figure_of(rows: list[Row], gpu_name: str) -> Any:
    from matplotlib.figure import Figure  # not pyplot, which wants a display

    timed = [row for row in rows if row["kernel_us"]]
    if not timed:
        raise ValueError(f"there is nothing to draw: none of the {len(rows)} rows was timed")
    labels, shared = _labels([row["problem"] for row in rows])
    width = min(max(9, 1.5 + _INCHES_A_BAR * len(rows)), _WIDEST_INCHES)
    figure = Figure(figsize=(width, 8 + 0.04 * max(map(len, labels))), layout="constrained")
    figure.suptitle(f"{shared} on {gpu_name}".strip(), fontweight="bold")
    above, below = figure.subplots(2)
    _speed_ups(above, rows, labels)
    _roofline(below, timed)
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure


def _labels(problems: list[str]) -> tuple[list[str], str]:
    """What tells each problem from the others, and the words that they share."""
    words = [problem.split() for problem in problems]
    head = _shared_start(words)
    tail = _shared_start([each[head:][::-1] for each in words])
    shared = words[0][:head] + words[0][len(words[0]) - tail :]
    return [" ".join(each[head : len(each) - tail]).rstrip(",") for each in words], " ".join(shared)


def _shared_start(lists: list[list[str]]) -> int:
    columns = list(zip(*lists, strict=False))
    return next((place for place, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def _speed_ups(axes: Any, rows: list[Row], labels: list[str]) -> None:
    compared = {place: row["speedup"] for place, row in enumerate(rows) if row["speedup"]}
    colours = [_FASTER if speedup >= 1 else _SLOWER for speedup in compared.values()]
    bars = axes.bar(list(compared), [speedup - 1 for speedup in compared.values()], bottom=1, color=colours)
    axes.axhline(1, color="black", linewidth=0.8)
    step = -(-len(rows) // _MOST_LABELS)
    upright = {"rotation": 90 if len(rows) > 5 else 0, "fontsize": 8}
    if step == 1:
        axes.bar_label(bars, [f"{speedup:.2f}" for speedup in compared.values()], padding=2, **upright)
    for place, row in enumerate(rows):
        if place not in compared:
            axes.text(place, 1, f" {row['status'].replace('_', ' ')}", ha="center", va="bottom", color=_GREY, **upright)
    axes.set_xticks(
        range(0, len(rows), step), labels[::step], fontsize=8, **({"rotation": 90} if len(rows) > 5 else _SLANTED)
    )
    slack = max(0.7, (6 - len(rows)) / 2 + 0.5)
    low, high = min([1, *compared.values()]), max([1.05, *compared.values()])
    axes.set(xlim=(-slack, len(rows) - 1 + slack), ylim=(low - 0.18 * (high - low), high + 0.18 * (high - low)))
    geomean = f"; geomean {statistics.geometric_mean(compared.values()):.2f}" if compared else ""
    axes.set(title=f"Speed-up: the peer's time over ours{geomean}", ylabel="Speed-up")
    axes.grid(axis="y", alpha=0.3)


def _roofline(axes: Any, rows: list[Row]) -> None:
    """The roofs are the best rates among these rows, since a data sheet's peaks were not measured."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    intensities = [row["tflops"] / row["tbps"] for row in rows]
    left, right = min(intensities) / 2, max(intensities) * 2
    bandwidth = max(row["tbps"] * _peer_gain(row) for row in rows)
    dtypes = list(dict.fromkeys(row["dtype"] for row in rows))
    for number, dtype in enumerate(dtypes):
        own = [row for row in rows if row["dtype"] == dtype]
        peak, colour = max(row["tflops"] * _peer_gain(row) for row in own), f"C{number}"
        # Rows that all lie by the slope say nothing of the flat roof.
        is_reached = max(row["tflops"] / row["tbps"] for row in own) > 2 * peak / bandwidth
        peak, label = (peak, f"{dtype}: roof at {peak:.4g} TFLOP/s") if is_reached else (right * bandwidth, dtype)
        corners = [left, min(max(peak / bandwidth, left), right), right]
        axes.plot(corners, [min(peak, each * bandwidth) for each in corners], color=colour, linewidth=1, alpha=0.7)
        points = [row["tflops"] / row["tbps"] for row in own], [row["tflops"] for row in own]
        marker = "os^D"[number // 10 % 4]  # there are ten colours
        axes.scatter(*points, s=28, c=colour, marker=marker, zorder=3, label=label)
    if peers := [row for row in rows if _has_like_peer(row)]:
        points = [row["tflops"] / row["tbps"] for row in peers], [row["tflops"] / row["speedup"] for row in peers]
        axes.scatter(*points, s=28, c=_GREY, marker="x", linewidths=1, zorder=4, label="the peer")
    axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOP per byte", ylabel="TFLOP/s")
    axes.set_title(f"Roofline: the roofs are the best rates measured here; the slope is {bandwidth:.2f} TB/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_minor_formatter(NullFormatter())
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=8, ncols=1 + len(dtypes) // 8)


def _has_like_peer(row: Row) -> bool:
    """One in another format moves other bytes, and has another roof."""
    return bool(row["speedup"]) and not row["problem"].endswith("against bf16")


def _peer_gain(row: Row) -> float:
    """By how much the faster side beats ours."""
    return max(1.0, 1 / row["speedup"]) if _has_like_peer(row) else 1.0
