"""Draws speed, size and convergence. matplotlib is slow to import, so this module loads only to draw."""

from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from segrepro.formatting import significant
from segrepro.profiling.rows import OK, Row
from segrepro.reporting.profile.accuracy import Score
from segrepro.reporting.profile.curves import Family
from segrepro.reporting.profile.tables import label, setting
from segrepro.reporting.render.figure import as_png, styled, titled

_COLOURS = [colormaps["tab10"](number) for number in range(10)]
_THROUGHPUTS = {
    "forward_images_per_second": ("Forward only", "o", _COLOURS[0]),
    "file_to_mask_images_per_second": ("File to mask", "|", "black"),
    "train_images_per_second": ("Training", "s", _COLOURS[1]),
}
_BARS = {"size_mib": "Parameters, MiB", "gflops": "GFLOPs an image", "forward_peak_mib": "Forward peak, MiB"}


@styled
def profile_plot(rows: Sequence[Row]) -> bytes:
    bars = {key: title for key, title in _BARS.items() if any(getattr(row, key) for row in rows)}
    timed = any(row.batch_size for row in rows) or not bars
    widths = [4.0] * timed + [2.0] * len(bars)
    page = titled(setting(rows).rstrip("."), max(7, 2.5 + sum(widths)), 1.3 + 0.27 * len(rows))
    panels = page.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    panels[0].set_yticks(range(len(rows)), [label(row, rows) for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    if timed:
        _throughputs(panels[0], rows)
    for axes, (key, title) in zip(panels[timed:], bars.items(), strict=True):
        values = [getattr(row, key) for row in rows]
        drawn = axes.barh(range(len(rows)), [value or 0 for value in values], color="#9db7cf", height=0.7)
        axes.bar_label(drawn, list(map(significant, values)), padding=2, fontsize=8)
        axes.margins(x=0.25)
        axes.set_xlabel(title)
    return as_png(page)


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
        _scale_x(axes)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, columnspacing=1)


@styled
def accuracy_plot(groups: Sequence[Sequence[Score]]) -> bytes:
    """A pair of panels for each protocol, so that no axis holds scores that do not compare."""
    title = f"Accuracy against speed and size\n{setting([score.row for group in groups for score in group])}"
    page, areas = _stacked(title.rstrip("."), [len(group) for group in groups])
    for area, group in zip(areas, groups, strict=True):
        area.suptitle(str(group[0].protocol))
        speed, size = area.subplots(1, 2, sharey=True)
        for score, (marker, colour) in zip(group, cycle(product("osD^v", _COLOURS)), strict=False):
            for axes, x in ((speed, score.row.forward_images_per_second), (size, score.row.size_mib)):
                axes.plot([x, x], [score.low, score.high], color=colour, linewidth=1, alpha=0.6)
                axes.plot([x], [score.miou], marker, color=colour)
        speed.set(xlabel="Images a second, forward only", ylabel="mIU, with its 95% interval")
        size.set_xlabel("Parameters, MiB")
        _scale_x(speed)
        _scale_x(size)
        _legend(size, size.lines[1::2], [score.row.model for score in group])
    return as_png(page)


@styled
def curves_plot(runs: Sequence[Family], target: float | None, stamp: str | None = None) -> bytes:
    """A pair of panels for each dataset and device. A run's seeds share its colour."""
    groups: dict[str, list[Family]] = {}
    for run in runs:
        groups.setdefault(f"{run.data}, on {run.device}", []).append(run)
    ringed = ". A ring marks convergence" if target or any(run.shared_score for run in runs) else ""
    title = f"Held-out score and loss against training time{ringed}"
    page, areas = _stacked(title, [len(group) for group in groups.values()])
    for area, (where, group) in zip(areas, groups.items(), strict=True):
        area.suptitle(where)
        scores, losses = area.subplots(1, 2, sharex=True)
        end = max(seed.start + seed.curve[-1].train_seconds for run in group for seed in run.seeds)
        unit, length = ("hours", 3600) if end >= 5400 else ("minutes", 60) if end >= 180 else ("seconds", 1)
        goal, lines = target or group[0].shared_score, []
        for run, (dashes, colour) in zip(
            group, cycle(product(("-", "--", ":", "-."), _COLOURS)), strict=False
        ):
            look = {"marker": ".", "linestyle": dashes, "color": colour, "linewidth": 1.2}
            for seed in run.seeds:
                times = [(seed.start + point.train_seconds) / length for point in seed.curve]
                scores.plot(times, [point.score for point in seed.curve], **look)
                losses.plot(times, [point.loss for point in seed.curve], **look)
                if cost := seed.convergence(goal).cost:
                    scores.plot(
                        cost.seconds / length, goal, "o", color=colour, fillstyle="none", markersize=10
                    )
            lines.append(losses.lines[-1])
        if goal is not None:
            scores.axhline(goal, color="grey", linewidth=0.8)
        for axes, name in ((scores, "mIU, or a proposer's recall"), (losses, "Training loss")):
            axes.set(xlabel=f"Training {unit}", ylabel=name, xlim=(0, None), ylim=(0, None))
        _legend(losses, lines, [run.name for run in group])
    return as_png(page, stamp)


def _stacked(title: str, legend_lines: Sequence[int]) -> tuple[Figure, Any]:
    """A figure, and its areas from top to bottom, each tall enough for its legend."""
    heights = [max(3.3, 0.8 + 0.2 * count) for count in legend_lines]
    page = titled(title, 11, sum(heights))
    return page, page.subfigures(len(heights), squeeze=False, height_ratios=heights).flat


def _legend(axes: Axes, lines: Sequence[Line2D], names: Sequence[str]) -> None:
    legend = axes.legend(
        lines, ["-"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
    )
    # matplotlib would drop a name that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _scale_x(axes: Axes) -> None:
    """Logarithmic, with plain numbers, unless the values span less than a factor of ten."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high / low >= 10:
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high / low > 300 else (1, 2, 5)))
    else:
        axes.set_xscale("linear")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
