"""Draws claims.png. matplotlib is slow to import, so this module loads only when the picture has changed."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator

from segrepro.formatting import counted
from segrepro.reporting.paper.claims import Verdict
from segrepro.reporting.paper.comparisons import POINTS
from segrepro.reporting.render.figure import as_png, styled

MOST_ROWS = 120

_FOR, _AGAINST, _OPEN = "#16703a", "#b3261e", "#6e7781"
_PAPERS = {"marker": "D", "markersize": 5, "color": "#d9730d", "linestyle": ""}
_ROW_INCHES, _PANEL_INCHES = 0.34, 0.6
_LINEAR_POINTS, _WIDE_POINTS = 5, 25


@styled
def draw_claims(verdicts: Sequence[Verdict], stamp: str) -> bytes:
    """A panel for each unit, and a row for each claim, with the decided ones first."""
    panels: dict[str, list[Verdict]] = {}
    for verdict in sorted(verdicts, key=lambda each: not each.decided)[:MOST_ROWS]:
        panels.setdefault(verdict.shown.unit, []).append(verdict)
    heights = [_ROW_INCHES * len(rows) for rows in panels.values()]
    figure = Figure((11, sum(heights) + _PANEL_INCHES * len(panels) + 0.8), layout="constrained")
    omitted = f" (the first {MOST_ROWS} of {len(verdicts)})" if len(verdicts) > MOST_ROWS else ""
    figure.suptitle(f"Effects: each claim predicts one above 0{omitted}", fontweight="bold")
    every = figure.subplots(len(panels), squeeze=False, height_ratios=heights).flat
    for axes, (unit, rows) in zip(every, panels.items(), strict=True):
        _panel(axes, rows, unit)
    key = {
        "Ours, with its 95% interval": Line2D([], [], marker="o", color="black"),
        "Inconclusive": Line2D([], [], marker="o", color=_OPEN, markerfacecolor="white"),
    }
    if any(each.shown.published_effect is not None for each in verdicts):
        key["The paper's"] = Line2D([], [], **_PAPERS)  # type: ignore[arg-type]
    figure.legend(key.values(), key, loc="outside lower center", ncols=3, frameon=False)
    return as_png(figure, stamp)


def _panel(axes: Axes, rows: Sequence[Verdict], unit: str) -> None:
    axes.axvline(0, color="black", linewidth=0.8)
    colours = [_FOR if each.in_favour else _AGAINST if each.decided else _OPEN for each in rows]
    for place, (verdict, colour) in enumerate(zip(rows, colours, strict=True)):
        if effect := verdict.shown.effect:
            fill = colour if verdict.decided else "white"
            axes.plot(effect.value, place, "o", color=colour, markerfacecolor=fill, zorder=3)
        if verdict.shown.published_effect is not None:
            axes.plot(verdict.shown.published_effect, place + 0.22, **_PAPERS)  # type: ignore[arg-type]
        if place % 2 == 0:
            axes.axhspan(place - 0.5, place + 0.5, color="#f2f4f6", zorder=0)
    intervals = np.array([each.shown.effect.interval for each in rows if each.shown.effect])
    axes.update_datalim([(end, 0) for end in intervals[np.isfinite(intervals)]])
    # One huge effect would otherwise shrink the other intervals to dots.
    squeezed = unit == POINTS and axes.dataLim.width > _WIDE_POINTS
    if squeezed:
        axes.set_xscale("symlog", linthresh=_LINEAR_POINTS, linscale=1.5)
        ticks = [sign * points for points in (2, 5, 10, 20, 50) for sign in (-1, 1)] + [0]
        axes.xaxis.set(major_locator=FixedLocator(ticks), major_formatter="{x:g}")
    axes.autoscale_view()
    # An interval with an open end runs to the edge.
    limits = axes.get_xlim()
    lows, highs = intervals.clip(*limits).T
    axes.hlines(range(len(rows)), lows, highs, colors=colours, linewidth=1.6)

    scaled = any(each.claim.ratio != 1 for each in rows)
    label = f"Difference in {'percentage points' if unit == POINTS else unit}"
    label += f", on a log scale beyond ±{_LINEAR_POINTS}" if squeezed else ""
    axes.set(xlabel=label + (" (beyond the claimed ratio, if any)" if scaled else ""), xlim=limits)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    names = [textwrap.fill(each.claim.text, 72, max_lines=2, placeholder=" …") for each in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    margin = axes.secondary_yaxis("right")
    margin.set_yticks(range(len(rows)), [_standing(each) for each in rows], fontsize=8)
    for text, colour in zip(margin.get_yticklabels(), colours, strict=True):
        text.set_color(colour)
    for side in (axes, margin):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)


def _standing(verdict: Verdict) -> str:
    seeds = verdict.shown.seeds
    return verdict.finding + (f"\n{counted(seeds, 'seed')}" if seeds else "")
