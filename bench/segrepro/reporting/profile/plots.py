"""Draws speed, size and convergence. matplotlib is slow to import, so this module loads only to draw."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, product

from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from segrepro.profiling.rows import OK, Row
from segrepro.reporting.convergence import convergence
from segrepro.reporting.paper.plots import STYLE
from segrepro.reporting.profile.accuracy import Score, by_protocol
from segrepro.reporting.profile.curves import Family
from segrepro.reporting.profile.tables import figure, label, setting

_COLOURS = [colormaps["tab10"](number) for number in range(10)]
_THROUGHPUTS = {
    "forward_images_per_second": ("Forward only", "o", _COLOURS[0]),
    "file_to_mask_images_per_second": ("File to mask", "|", "black"),
    "train_images_per_second": ("Training", "s", _COLOURS[1]),
}
_BARS = {"size_mib": "Parameters, MiB", "gflops": "GFLOPs an image", "forward_peak_mib": "Forward peak, MiB"}
_TALLEST_INCHES = 200


@contextmanager
def _drawing(title: str, width: float, height: float, png: io.BytesIO) -> Iterator[Figure]:
    with style.context(["default", STYLE]):
        page = Figure((width, min(height + 0.5, _TALLEST_INCHES)), layout="constrained")
        page.suptitle(
            "\n".join(textwrap.fill(line, int(width * 10.5)) for line in title.splitlines()),
            fontweight="bold",
        )
        yield page
        page.savefig(png, format="png", dpi=110, metadata={"Software": None})


def profile_plot(rows: Sequence[Row]) -> bytes:
    bars = {key: title for key, title in _BARS.items() if any(getattr(row, key) for row in rows)}
    timed = any(row.batch_size for row in rows) or not bars
    widths, png = [4.0] * timed + [2.0] * len(bars), io.BytesIO()
    with _drawing(setting(rows).rstrip("."), max(7, 2.5 + sum(widths)), 1.2 + 0.27 * len(rows), png) as page:
        panels = page.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
        panels[0].set_yticks(range(len(rows)), [label(row, rows) for row in rows])
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        if timed:
            _throughputs(panels[0], rows)
        for axes, (key, title) in zip(panels[timed:], bars.items(), strict=True):
            values = [getattr(row, key) for row in rows]
            drawn = axes.barh(range(len(rows)), [value or 0 for value in values], color="#9db7cf", height=0.7)
            axes.bar_label(drawn, [figure(value) or "" for value in values], padding=2, fontsize=8)
            axes.margins(x=0.25)
            axes.set_xlabel(title)
    return png.getvalue()


def _throughputs(axes: Axes, rows: Sequence[Row]) -> None:
    for key, (name, marker, colour) in _THROUGHPUTS.items():
        if points := [(value, place) for place, row in enumerate(rows) if (value := getattr(row, key))]:
            size = 11 if marker == "|" else 6
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=size, label=name)
    for place, row in enumerate(rows):
        if row.status != OK:
            text = row.status.partition(":")[0]
            axes.text(0.01, place, text, transform=axes.get_yaxis_transform(), va="center", color="firebrick")
    axes.set_xlabel("Images a second")
    axes.grid(color="#e8e8e8")
    if axes.lines:
        axes.set_xscale("log")
        _plain_ticks(axes.xaxis)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, columnspacing=1)


def accuracy_plot(scores: Sequence[Score]) -> bytes:
    """A pair of panels for each protocol, so that no axis holds scores that do not compare."""
    groups, png = by_protocol(scores), io.BytesIO()
    title = f"Accuracy against speed and size\n{setting([score.row for score in scores])}"
    heights = [max(3.2, 0.6 + 0.2 * len(group)) for group in groups]
    with _drawing(title.rstrip("."), 11, sum(heights), png) as page:
        areas = page.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
        for area, group in zip(areas, groups, strict=True):
            area.suptitle(str(group[0].protocol))
            speed, size = area.subplots(1, 2, sharey=True)
            for score, (marker, colour) in zip(group, cycle(product("osD^v", _COLOURS)), strict=False):
                row = score.row
                for axes, x in ((speed, row.forward_images_per_second), (size, row.size_mib)):
                    axes.plot([x, x], [score.low, score.high], color=colour, linewidth=1, alpha=0.6)
                    axes.plot([x], [score.miou], marker, color=colour)
            speed.set(xlabel="Images a second, forward only", ylabel="mIU, with its 95% interval")
            size.set_xlabel("Parameters, MiB")
            for axes in (speed, size):
                axes.set_xscale("log")
                _plain_ticks(axes.xaxis)
            _legend(size, size.lines[1::2], [score.row.model for score in group])
    return png.getvalue()


def curves_plot(runs: Sequence[Family], target: float | None) -> bytes:
    """A panel for each dataset and device. A run's seeds share its colour."""
    groups: dict[str, list[Family]] = {}
    for run in runs:
        groups.setdefault(f"{run.data}, on {run.device}", []).append(run)
    heights, png = [max(3.4, 0.6 + 0.2 * len(group)) for group in groups.values()], io.BytesIO()
    with _drawing(
        "Held-out score against training time. A ring marks convergence", 10, sum(heights), png
    ) as page:
        panels = page.subplots(len(groups), squeeze=False, height_ratios=heights).flat
        for axes, (title, group) in zip(panels, groups.items(), strict=True):
            end = max(seed.start + seed.curve[-1].train_seconds for run in group for seed in run.seeds)
            unit, length = (
                ("hours", 3600) if end >= 5400 else ("minutes", 60) if end >= 180 else ("seconds", 1)
            )
            looks = cycle(product(("-", "--", ":", "-."), _COLOURS))
            lines = [
                _seeds(axes, run, target, length, *look) for run, look in zip(group, looks, strict=False)
            ]
            if target is not None:
                axes.axhline(target, color="grey", linewidth=0.8)
            axes.set(
                xlabel=f"Training {unit}",
                ylabel="mIU, or a proposer's recall",
                xlim=(0, None),
                ylim=(0, None),
            )
            axes.set_title(textwrap.fill(title, 90), fontsize=9)
            _legend(axes, lines, [run.name for run in group])
    return png.getvalue()


def _seeds(
    axes: Axes, run: Family, target: float | None, unit: float, dashes: str, colour: tuple[float, ...]
) -> Line2D:
    for seed in run.seeds:
        scored = {point.train_seconds: point.score for point in seed.curve if point.score is not None}
        times = [(seed.start + seconds) / unit for seconds in scored]
        (line,) = axes.plot(
            times, list(scored.values()), marker=".", linestyle=dashes, color=colour, linewidth=1.2
        )
        seconds = convergence(seed.stages[-1].training, target).seconds
        if seconds is not None and seed.convergence(target).state == "converged":
            axes.plot(
                (seed.start + seconds) / unit, scored[seconds], "o", color=colour, fillstyle="none", ms=10
            )
    return line


def _legend(axes: Axes, lines: Sequence[Line2D], names: Sequence[str]) -> None:
    legend = axes.legend(
        lines, ["-"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
    )
    # matplotlib would drop a name that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _plain_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    if high / low >= 10:
        axis.set_major_locator(LogLocator(subs=(1,) if high / low > 300 else (1, 2, 5)))
    else:
        axis.axes.set_xscale("linear")
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
