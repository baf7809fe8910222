"""Turns pytest-benchmark's JSON into rows, and rows into tables: all of them, or those of docs/speed.md."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from segrepro.markup import Markdown, escape_markdown
from segrepro.table import Table

Row = dict[str, Any]
"""A benchmark's `extra_info`, and whether it `passed`."""

NO_GPU = "Not measured on a GPU."

_HEADER = ("Work", "Ours", "Against the first peer", "Against the others", "Target", "Met", "Of peak", "On")
_FIRST_FILES = ("oa_seg", "training", "evaluation", "probe", "scoring", "crf", "upsampling")


def read_rows(path: Path) -> dict[str, Row]:
    """By test. One that failed before it measured anything has a row too, and a skipped one has none."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    results = json.loads(text) if text else {"benchmarks": [], "outcomes": {}}
    measured = {entry["fullname"]: entry["extra_info"] for entry in results["benchmarks"]}
    return {
        test: measured.get(test, {}) | {"passed": outcome == "passed"}
        for test, outcome in results["outcomes"].items()
        if outcome == "failed" or (outcome == "passed" and test in measured)
    }


def render(rows: dict[str, Row]) -> str:
    """Every row, with each of its peers and targets."""
    return _with_machines(_HEADER, rows, _cells)


def summary(rows: dict[str, Row]) -> str:
    """The headline rows, and a GPU's, against their fastest peers; and every missed target."""
    raced = {
        test: row
        for test, row in rows.items()
        if "peers" in row and (row.get("headline") or row["device"] == "cuda")
    }
    missed = {test: row for test, row in rows.items() if not row["passed"]}

    def against_the_fastest(test: str, row: Row) -> list[str]:
        peer = min(row["peers"], key=lambda peer: peer["ratio"]["median"])
        target = f"{peer['target']:g}×" if peer["target"] else ""
        return [_work(test, row), _duration(row["seconds"]), peer["name"], _ratio(peer["ratio"]), target]

    header = "Work", "Ours", "Fastest peer", "Speed-up", "Target", "On"
    parts = [_with_machines(header, raced, against_the_fastest)]
    if missed:
        parts += ["Missed targets:", "\n".join(_miss(test, row) for test, row in missed.items())]
    return "\n\n".join(parts)


def _miss(test: str, row: Row) -> str:
    work, ours, first_peer, other_peers, target, _, peak = _cells(test, row)
    facts = [ours or "failed", first_peer, other_peers, target and f"the target is {target}", peak]
    return f"- {work}: {'; '.join(filter(None, facts))}"


def _with_machines(
    header: Sequence[str], rows: dict[str, Row], cells: Callable[[str, Row], list[str]]
) -> str:
    ordered = sorted(rows.items(), key=_place)
    machines = list(dict.fromkeys(filter(None, (_machine(row) for _, row in ordered))))
    letters = dict(zip(machines, ascii_uppercase, strict=False))
    table = Table(header, [[*cells(test, row), letters.get(_machine(row))] for test, row in ordered])
    legend = "\n".join(f"- {letter}: {escape_markdown(machine)}" for machine, letter in letters.items())
    on_gpu = any(row.get("device") == "cuda" for row in rows.values())
    # Padding would stretch every line to the longest note.
    compact = re.sub(r"-{4,}", "---", re.sub(r" +", " ", table.markdown()))
    return "\n\n".join(filter(None, [compact, legend, "" if on_gpu else NO_GPU]))


def _file(test: str) -> str:
    return Path(test.partition("::")[0]).stem.removeprefix("test_")


def _place(entry: tuple[str, Row]) -> tuple[bool, int, str]:
    test, row = entry
    file = _file(test)
    return "peers" not in row, (*_FIRST_FILES, file).index(file), file


def _machine(row: Row) -> str:
    return "{hardware}; {precision}; torch {torch}".format(**row) if "torch" in row else ""


def _work(test: str, row: Row) -> str:
    work = escape_markdown(row.get("work") or test.partition("::test_")[2].replace("_", " "))
    return Markdown(f"{work}<br><sub>{escape_markdown(row['note'])}</sub>") if row.get("note") else work


def _cells(test: str, row: Row) -> list[str]:
    ours = [_duration(row["seconds"]) if "seconds" in row else None, row.get("measured")]
    peers = row.get("peers", [])
    ratios = [f"{_ratio(peer['ratio'])} {peer['name']}" for peer in peers]
    targets = [*(f"{peer['target']:g}×" for peer in peers if peer["target"]), row.get("limit")]
    met = "**no**" if not row["passed"] else "yes" if any(targets) or "work" not in row else ""
    if row["passed"] and row.get("rehearsal"):
        met = "not judged"
    return [
        _work(test, row),
        "; ".join(filter(None, ours)),
        "".join(ratios[:1]),
        "; ".join(ratios[1:]),
        "; ".join(filter(None, targets)),
        Markdown(met),
        _share_of_peak(row) if "flops" in row else "",
    ]


def _duration(seconds: dict[str, float]) -> str:
    scale, unit = (1, "s") if seconds["median"] >= 0.9995 else (1000, "ms")
    return f"{scale * seconds['median']:.3g} {unit}"


def _ratio(ratio: dict[str, float]) -> str:
    median, low, high = (
        f"{ratio[key]:.{2 if ratio['median'] < 10 else 0}f}" for key in ("median", "low", "high")
    )
    return f"{median}× ({'one round' if ratio['low'] == ratio['high'] else f'{low}–{high}'})"


def _share_of_peak(row: Row) -> str:
    """Where a target is missed, also the ratio that arithmetic at the peak would give."""
    peak = row["peak_flops_per_second"]
    least_seconds = row["flops"] / peak
    share = f"{least_seconds / row['seconds']['median']:.0%} of {peak / 1e9:,.0f} GFLOP/s"
    for peer in row.get("peers", []):
        if peer["ratio"]["median"] < (peer["target"] or 0):
            best = peer["seconds"]["median"] / least_seconds
            arithmetic = f"{row['flops'] / 1e9:,.0f} GFLOP at the peak take {least_seconds:.3g} s"
            return f"{share}; {arithmetic}, or {best:.2f}×"
    return share
