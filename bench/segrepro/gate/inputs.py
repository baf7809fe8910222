"""Turns what `reproduce`, `score`, `evaluate` and `profile` write into entries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from statistics import fmean, median
from typing import Any

from pydantic import ValidationError

from segrepro.catalog.papers import LOWER_IS_BETTER, SIZE_MEASURES, TIME_MEASURES, Measure
from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.gate.entries import NOT_REACHED, Entry, Kind
from segrepro.gate.records import CellRecord, ProfileRecord, ScoresRecord
from segrepro.metrics.scores import METRICS
from segrepro.profiling.rows import OK, quick
from segrepro.sheets import read_sheet
from segrepro.store.results import Record

_CELL_HEADINGS = ("paper", "table", "dataset", "row", "column", "measured", "status")
_PROFILE_HEADINGS = ("model", "parameters", "size_mib")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((*SIZE_MEASURES, "gflops"), "size"),
    **dict.fromkeys(TIME_MEASURES, "convergence"),
    **dict.fromkeys(("latency_ms", "images_per_second"), "speed"),
}
_COPIED = {"device", "arithmetic", "run", "weights", "seeds", "seed_sd", "seed_values"}
_SPEEDS = {
    "latency_ms": "forward",
    "forward_images_per_second": "forward",
    "file_to_mask_images_per_second": "file_to_mask",
    "train_images_per_second": "train",
}
"""The measure behind each column."""

Rows = Sequence[tuple[str, dict[str, Any]]]
"""Where each is, for messages, and its fields."""


@dataclass(frozen=True)
class Results:
    path: Path
    source: str
    """What wrote it, in words. Only results from one kind of source can be compared."""
    entries: dict[tuple[str, ...], Entry]


def read_results(path: Path) -> Results:
    source, entries = _read(path)
    by_key: dict[tuple[str, ...], Entry] = {}
    for entry in entries:
        # Compared as text, because NaN equals nothing.
        if repr(by_key.setdefault(entry.key, entry)) != repr(entry):
            raise InputError(f"{path} gives {entry.name} twice, with different results. Keep one.")
    if not by_key:
        raise InputError(f"{path} is empty. Run the command that writes it again.")
    return Results(path, source, by_key)


def _read(path: Path) -> tuple[str, Iterable[Entry]]:
    text = read_text(path)
    if not text.strip():
        return "nothing", []
    try:
        found = json.loads(text, parse_float=Decimal) if text.lstrip()[0] in "[{" else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Save the command's stdout alone.") from error

    def rows(listed: Any, headings: Sequence[str]) -> Rows | None:
        if found is None:
            return read_sheet(text, path, headings)
        if isinstance(listed, list) and all(isinstance(row, dict) and headings[0] in row for row in listed):
            return [(f"{path}, row {number}", row) for number, row in enumerate(listed, 1)]
        return None

    if isinstance(found, dict) and "protocol" in found:
        return "one evaluation's scores", _scores(*_records(ScoresRecord, [(str(path), json.loads(text))]))
    if (cells := rows(isinstance(found, dict) and found.get("cells"), _CELL_HEADINGS)) is not None:
        return "a report's cells", _cells(cells)
    if (profile := rows(found, _PROFILE_HEADINGS)) is not None:
        return "a profile", _profile(_records(ProfileRecord, profile))
    raise InputError(
        f"{path} holds no results. Give a results.csv (with the columns {', '.join(_CELL_HEADINGS)}), "
        "a profile.csv, or what score, evaluate or profile prints with --json."
    )


def _records(schema: type[Record], rows: Rows) -> list[Any]:
    """Empty fields take their defaults, and spaces are evened out, as the CSV reader does."""
    decimal_marks: set[str] = set()
    records = []
    for where, row in rows:
        tidied = {
            name: " ".join(each.split()) if isinstance(each, str) else each for name, each in row.items()
        }
        fields = {name: each for name, each in tidied.items() if each not in (None, "")}
        try:
            records.append(schema.model_validate(fields, context=decimal_marks))
        except ValidationError as error:
            fault = error.errors()[0]
            found = "" if fault["type"] == "missing" else f' "{fault["input"]!s:.40}"'
            cause = fault["msg"].removeprefix("Value error, ")
            raise InputError(f"{where}, {fault['loc'][0]}{found}: {cause}.") from None
    return records


def _half_unit(number: Decimal, decimals: int = -999, digits: int = 0) -> float:
    """How far rounding may have moved `number`, in a file whose finest has so many decimals or digits.

    Spreadsheets drop trailing zeros, so 53 beside 41.25 is taken for 53.00.
    """
    if not number.is_finite():
        return 0.0
    exponent = min(int(number.as_tuple().exponent), max(-decimals, number.adjusted() + 1 - digits))
    return 10.0 ** min(exponent, 300) / 2


def _cells(rows: Rows) -> Iterator[Entry]:
    cells = [(cell.measured, _cell(cell)) for cell in _records(CellRecord, rows)]
    scores = [
        shown.as_tuple() for shown, each in cells if each.kind == "score" and each.value and not each.fault
    ]
    decimals = max((-score.exponent for score in scores), default=-999)
    digits = max((len(score.digits) for score in scores), default=0)
    for shown, entry in cells:
        finest = () if entry.kind == "size" else (decimals, digits)
        yield entry if entry.value is None else replace(entry, rounding=_half_unit(shown, *finest))


def _cell(cell: CellRecord) -> Entry:
    try:
        measure = Measure.named(cell.column).kind
    except ValueError:
        measure = "a class's IoU"
    claims_a_value, value = cell.status in ("measured", "stand-in"), cell.measured
    gap = ": ".join(filter(None, [cell.status, cell.note]))
    if claims_a_value:
        gap = NOT_REACHED if value == NOT_REACHED else f"its status is {cell.status}, but its value is empty"
    conditions = cell.protocol, cell.profile and f"{cell.profile} profile", cell.status
    return Entry(
        (cell.paper, cell.table, cell.dataset, cell.row),
        cell.column,
        _KINDS.get(measure, "score"),
        float(value) if claims_a_value and isinstance(value, Decimal) else None,
        gap,
        broken=cell.status == "failed" or (claims_a_value and value is None),
        lower_is_better=measure in (*LOWER_IS_BETTER, "break_even") or "HD95 by class" in cell.protocol,
        point=0.01 if measure == "break_even" else 1.0,
        protocol="; ".join(filter(None, conditions)),
        **cell.model_dump(include=_COPIED),
    )


def _scores(scores: ScoresRecord) -> Iterator[Entry]:
    for metric in dict.fromkeys([*METRICS, "mdice", "boundary_iou", "hd95"]):
        if (value := getattr(scores, metric)) is not None or metric in METRICS:
            yield Entry(
                (),
                metric,
                "score",
                value,
                gap="its value is empty",
                broken=value is None,
                lower_is_better=metric == "hd95",
                protocol=f"{scores.protocol}; truth {scores.protocol.fingerprint}",
                device=scores.device,
                arithmetic=scores.precision,
                weights=scores.weights,
            )


def _profile(rows: Sequence[ProfileRecord]) -> Iterator[Entry]:
    sizes: dict[tuple[str, ...], Entry] = {}
    for row in rows:
        conditions = [
            f"{row.classes} classes" if row.classes else "",
            row.profile and f"{row.profile} profile",
        ]
        protocol = "; ".join(filter(None, conditions))
        for column in ("parameters", "size_mib", "gflops"):
            if (printed := getattr(row, column)) is not None:
                place = (row.model, row.size) if column == "gflops" else (row.model,)
                size = Entry(
                    place, column, "size", float(printed), rounding=_half_unit(printed), protocol=protocol
                )
                # Rows repeat a model's size, and count its FLOPs again in each precision and mode.
                if size.fault or size.key not in sizes:
                    sizes[size.key] = size
        for column in _SPEEDS:
            if getattr(row, column) is not None or row.status != OK:
                yield _timing(row, column, protocol)
    yield from sizes.values()


def _timing(row: ProfileRecord, column: str, protocol: str) -> Entry:
    measure, printed, is_latency = _SPEEDS[column], getattr(row, column), column == "latency_ms"
    samples, reference = row.samples.get(measure) or (1.0,), row.reference.get(measure)
    # A latency is the median of its samples, and a rate is from their mean.
    stated = median(samples) if is_latency else row.mean_seconds.get(measure) or fmean(samples)
    rounds = row.samples.get(measure) and (row.rounds.get(measure) or samples)
    if row.path == "fast" and row.precision == "float32":  # Its gain could hide a slower model.
        protocol = "; ".join(filter(None, (protocol, "fast path")))
    return Entry(
        (row.model, f"batch {row.batch_size}" if row.batch_size else "", row.size, row.precision, row.mode),
        column,
        "speed",
        None if printed is None else float(printed),
        gap=row.status,
        broken=row.status.startswith("failed"),
        lower_is_better=is_latency,
        protocol=protocol,
        device=row.device,
        quick_share=quick(rounds) / stated if rounds and stated and quick(rounds) else 1.0,
        reference_seconds=median(reference) if reference else None,
    )
