"""Turns what `reproduce`, `score`, `evaluate` and `profile` write into entries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from segrepro.catalog.papers import SIZE_MEASURES, Measure
from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.gate.entries import NOT_REACHED, Entry, Kind, Results
from segrepro.gate.sheet import Numbers, half_unit
from segrepro.metrics.scores import METRICS
from segrepro.profiling.rows import place
from segrepro.reporting.paper.measures import TIME_MEASURES
from segrepro.sheets import Line, read_sheet
from segrepro.store.results import Protocol

_TABLES, _SCORES, _PROFILE = "a report's cells", "one evaluation's scores", "a profile"
_CELL_HEADINGS = ("paper", "table", "dataset", "row", "column", "measured", "status")
_PROFILE_HEADINGS = ("model", "parameters", "size_mib")
_WITH_A_VALUE = ("measured", "stand-in")
_SPEEDS = {
    "latency_ms": "forward",
    "forward_images_per_second": "forward",
    "file_to_mask_images_per_second": "file_to_mask",
    "train_images_per_second": "train",
}
"""The samples behind each column."""
_EXPECTED = "Give a results.csv or profile.csv, or what score, evaluate or profile prints with --json."


def read_results(path: Path) -> Results:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Run the command that writes it again.")
    source, entries = _from_json(text, path) if text.lstrip()[0] in "[{" else _from_csv(text, path)
    by_key: dict[tuple[str, ...], Entry] = {}
    for entry in entries:
        # Compared as text, because NaN equals nothing.
        if repr(by_key.setdefault(entry.key, entry)) != repr(entry):
            raise InputError(f"{path} gives {entry.name} twice, with different results. Keep one.")
    if not by_key:
        raise InputError(f"{path} is empty of results. Run the command that writes it again.")
    return Results(path, source, by_key)


def _from_csv(text: str, path: Path) -> tuple[str, Iterable[Entry]]:
    if (lines := read_sheet(text, path, _CELL_HEADINGS)) is not None:
        return _TABLES, _cells(lines)
    if (lines := read_sheet(text, path, _PROFILE_HEADINGS)) is not None:
        return _PROFILE, _profile(lines)
    raise InputError(
        f"{path} has neither the columns {', '.join(_CELL_HEADINGS)} nor {', '.join(_PROFILE_HEADINGS)}. "
        + _EXPECTED
    )


def _from_json(text: str, path: Path) -> tuple[str, Iterable[Entry]]:
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Save the command's stdout alone.") from error
    if _are_rows(found, _PROFILE_HEADINGS):
        return _PROFILE, _profile(_as_lines(found, path))
    if isinstance(found, dict) and _are_rows(found.get("cells"), _CELL_HEADINGS):
        return _TABLES, _cells(_as_lines(found["cells"], path))
    if _are_rows([found], ["protocol"]):
        return _SCORES, _scores(_as_lines([found], path)[0][1], path)
    raise InputError(f"{path} holds no results. {_EXPECTED}")


def _are_rows(value: Any, keys: Sequence[str]) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) and row.keys() >= set(keys) for row in value)


def _as_lines(rows: list[dict[str, Any]], path: Path) -> list[Line]:
    """JSON rows as their CSV form holds them, so that one reader serves both."""

    def cell(value: Any) -> str:
        return (
            "" if value is None else " ".join(value.split()) if isinstance(value, str) else json.dumps(value)
        )

    return [
        (f"{path}, row {number}", {name: cell(value) for name, value in row.items()})
        for number, row in enumerate(rows, 1)
    ]


def _cells(lines: list[Line]) -> list[Entry]:
    numbers = Numbers()
    read = [_cell(fields, numbers, where) for where, fields in lines]
    scores = [printed for entry, printed in read if printed is not None and entry.kind == "score"]
    # The most decimals and the most digits show how the file was rounded.
    finest = [
        max(finite, key=fineness)
        for fineness in (
            lambda each: -int(each.as_tuple().exponent),
            lambda each: len(each.as_tuple().digits),
        )
        if (finite := [score for score in scores if score.is_finite()])
    ]
    return [
        entry
        if printed is None
        else replace(entry, rounding=half_unit(printed, () if entry.kind == "size" else finest))
        for entry, printed in read
    ]


def _cell(fields: dict[str, str], numbers: Numbers, where: str) -> tuple[Entry, Decimal | None]:
    """The entry, and its value as printed."""
    status, measured = fields["status"].casefold(), fields["measured"]
    if status not in (*_WITH_A_VALUE, "quoted", "missing", "failed", "awaiting-server"):
        raise InputError(f'{where}: "{fields["status"]}" is no status. Restore the line, or delete it.')
    measure = _measure(fields["column"])
    entry = Entry(
        place=tuple(fields[name] for name in _CELL_HEADINGS[:4]),
        column=fields["column"],
        kind=_kind(measure),
        lower_is_better=measure in (*TIME_MEASURES, "break_even"),
        point=0.01 if measure == "break_even" else 1.0,
        device=fields.get("device", ""),
        arithmetic=fields.get("arithmetic", ""),
        run=fields.get("run", ""),
        weights=_listed(fields, "weights"),
    )
    if status not in _WITH_A_VALUE:
        gap = ": ".join(filter(None, [status, fields.get("note")]))
        return replace(entry, gap=gap, broken=status == "failed"), None
    conditions = [fields.get("protocol"), fields.get("profile") and f"{fields['profile']} profile", status]
    entry = replace(entry, protocol="; ".join(filter(None, conditions)))
    if not measured:
        return replace(entry, gap=f"its status is {status}, but its value is empty", broken=True), None
    if measured.casefold() == NOT_REACHED:
        return replace(entry, gap=NOT_REACHED), None
    printed = numbers.read(measured, f"{where}, measured")
    entry = replace(entry, value=float(printed))
    if printed.is_finite() and fields.get("seeds"):
        entry = replace(entry, seeds=max(1, int(_finite(numbers, fields["seeds"], f"{where}, seeds"))))
    if printed.is_finite() and fields.get("seed_sd"):
        # A list is text to a spreadsheet, so it keeps its decimal points when the other cells lose them.
        values = (
            _finite(Numbers(), each, f"{where}, seed_values") for each in _listed(fields, "seed_values")
        )
        seed_sd = _finite(numbers, fields["seed_sd"], f"{where}, seed_sd")
        entry = replace(entry, seed_sd=seed_sd, seed_values=tuple(values))
    return entry, printed


def _measure(column: str) -> str | None:
    """None for a class's name."""
    try:
        return Measure.named(column).kind
    except ValueError:
        return None


def _kind(measure: str | None) -> Kind:
    if measure in SIZE_MEASURES:
        return "size"
    return "convergence" if measure in TIME_MEASURES else "score" if measure else "class score"


def _listed(fields: dict[str, str], name: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in fields.get(name, "").split("|") if part.strip())


def _finite(numbers: Numbers, text: str, where: str) -> float:
    number = numbers.read(text, where)
    if not (number.is_finite() and 0 <= number < 1e18):
        raise InputError(f'{where}: "{text}" is out of range. Write the file again.')
    return float(number)


def _scores(fields: dict[str, str], path: Path) -> Iterator[Entry]:
    try:
        protocol = Protocol.model_validate_json(fields["protocol"])
    except ValueError as error:
        raise InputError(f"{path}: its protocol is not one that segrepro wrote. {_EXPECTED}") from error
    numbers = Numbers()
    for metric in (*METRICS, *(["boundary_iou"] if "boundary_iou" in fields else [])):
        text = fields.get(metric)
        yield Entry(
            place=(),
            column=metric,
            kind="score",
            value=float(numbers.read(text, f"{path}, {metric}")) if text else None,
            gap="" if text else "its value is empty",
            broken=not text,
            protocol=f"{protocol}; truth {protocol.fingerprint}",
            device=fields.get("device", ""),
            arithmetic=fields.get("precision", ""),
            weights=_listed(fields, "weights"),
        )


def _profile(lines: list[Line]) -> Iterator[Entry]:
    numbers = Numbers()
    counted: dict[tuple[str, ...], Entry] = {}
    for where, fields in lines:
        for entry in _profile_row(fields, numbers, where):
            if entry.kind != "size":
                yield entry
            # Rows repeat a model's size, and count its FLOPs again in each precision and mode.
            elif entry.fault or entry.key not in counted:
                counted[entry.key] = entry
    yield from counted.values()


def _profile_row(fields: dict[str, str], numbers: Numbers, where: str) -> Iterator[Entry]:
    def count(name: str) -> int | None:
        return int(_finite(numbers, fields[name], where)) if fields.get(name) else None

    model, size, status = fields["model"], fields.get("size", ""), fields.get("status") or "ok"
    case = place(model, count("batch_size"), size, fields.get("precision", ""), fields.get("mode", ""))
    classes, form = count("classes"), fields.get("profile")
    conditions = [f"{classes} classes" if classes else "", f"{form} profile" if form else ""]
    protocol = "; ".join(filter(None, conditions))
    sizes = {"parameters": (model,), "size_mib": (model,), "gflops": (model, size)}
    entries = [Entry(names, column, "size", protocol=protocol) for column, names in sizes.items()]
    samples, means, rounds, references = (
        _seconds(fields, name, where) for name in ("samples", "mean_seconds", "rounds", "reference")
    )
    for column, measure in _SPEEDS.items():
        entries.append(
            Entry(
                case,
                column,
                "speed",
                lower_is_better=column == "latency_ms",
                protocol=protocol,
                device=fields.get("device", ""),
                measure=measure,
                batch_size=count("batch_size") or 1,
                samples=samples.get(measure, ()),
                mean_seconds=next(iter(means.get(measure, ())), None),
                rounds=rounds.get(measure, ()),
                reference=references.get(measure, ()),
                overhead=references.get(f"{measure}/overhead", ()),
                cache=references.get(f"{measure}/cache", ()),
            )
        )
    for entry in entries:
        if fields.get(entry.column):
            printed = numbers.read(fields[entry.column], f"{where}, {entry.column}")
            yield replace(entry, value=float(printed), rounding=half_unit(printed))
        elif entry.kind == "speed" and status != "ok":
            yield replace(entry, gap=status, broken=status.startswith("failed"))


def _seconds(fields: dict[str, str], name: str, where: str) -> dict[str, tuple[float, ...]]:
    try:
        seconds = {
            measure: tuple(map(float, found if isinstance(found, list) else [found]))
            for measure, found in json.loads(fields.get(name) or "{}").items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{where}: its {name} are cut short or changed, as a spreadsheet does to long cells. "
            "Use the profile.json that was written beside it."
        ) from error
    # A stage is never gated, and may be too brief for the clock.
    gated = (found for measure, found in seconds.items() if name != "samples" or "/" not in measure)
    if not all(0 < each < float("inf") for found in gated for each in found):
        raise InputError(f"{where}: its {name} hold a time that is not a positive number. Profile again.")
    return seconds
