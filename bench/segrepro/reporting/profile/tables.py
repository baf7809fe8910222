"""A profile's tables and files."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from segrepro.display import as_html, data_frame
from segrepro.formatting import significant
from segrepro.markup import escape_markdown
from segrepro.profiling.rows import FLOPS_UNIT, OK, Row
from segrepro.reporting.wording import grouped
from segrepro.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame

_FEW_SAMPLES = 20

Column = tuple[str, Callable[[Row], object]]


_CONDITIONS: list[Column] = [
    ("Batch", lambda row: row.batch_size),
    ("Size", lambda row: row.size),
    ("Precision", lambda row: row.precision),
    ("Mode", lambda row: row.mode),
]
_SIZE: list[Column] = [
    ("Parameters", lambda row: row.parameters),
    ("MiB", lambda row: None if row.size_mib is None else f"{row.size_mib:.1f}"),
]
_SECTIONS: dict[str, list[Column]] = {
    "Forward pass": [
        ("Path", lambda row: row.path),
        ("GFLOPs", lambda row: significant(row.gflops)),
        ("Median ms", lambda row: significant(row.latency_ms)),
        ("p95 ms", lambda row: significant(row.latency_p95_ms)),
        ("Images/s", lambda row: significant(row.forward_images_per_second)),
        ("% of peak", lambda row: _percent(row.matmul_peak_share)),
        ("Peak MiB", lambda row: significant(row.forward_peak_mib)),
        ("Compile s", lambda row: significant(row.forward_compile_seconds)),
        ("Samples", lambda row: len(row.samples.get("forward", ())) or None),
    ],
    "File to mask": [
        ("Images/s", lambda row: significant(row.file_to_mask_images_per_second)),
        ("% waiting for data", lambda row: _percent(row.file_to_mask_data_wait_share)),
    ],
    "Training": [
        ("Images/s", lambda row: significant(row.train_images_per_second)),
        ("% waiting for data", lambda row: _percent(row.train_data_wait_share)),
        ("Peak MiB", lambda row: significant(row.train_peak_mib)),
        ("Compile s", lambda row: significant(row.train_compile_seconds)),
    ],
}


def as_json(rows: Sequence[Row]) -> list[dict[str, object]]:
    return [row.model_dump(mode="json") for row in rows]


def profile_csv(rows: Sequence[Row]) -> str:
    def cell(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value

    return Table(Row.model_fields, (map(cell, each.values()) for each in as_json(rows))).csv()


class Rows(list[Row]):
    """What `segrepro.profile` returns."""

    def to_frame(self) -> "DataFrame":
        """The rows of profile.csv."""
        return data_frame(as_json(self))

    def _repr_html_(self) -> str:
        parts = (Table(table.header, table.rows, caption=title) for title, table in _sections(self).items())
        return as_html([setting(self), *parts, *_notes(self)])


def tables(rows: Sequence[Row]) -> str:
    """Markdown."""
    parts = [f"## {title}\n\n{table.markdown()}" for title, table in _sections(rows).items()]
    parts = parts or ["No model was built."]
    if notes := _notes(rows):
        parts += ["## Notes", "\n".join(f"- {escape_markdown(line)}" for line in notes)]
    return "\n\n".join([escape_markdown(setting(rows)), *parts]).strip()


def _sections(rows: Sequence[Row]) -> dict[str, Table]:
    """A condition that every row shares is said once, and not given a column."""
    about: list[Column] = [
        ("Classes", lambda row: row.classes),
        ("Weights", lambda row: None if row.weights == "none" else row.weights),
        *_SIZE,
    ]
    stages = dict.fromkeys(stage for row in rows for stage in row.stage_ms)
    timed = _SECTIONS | {"Forward pass by stage, median ms": [_stage_column(stage) for stage in stages]}
    sections = {"Size": _table(list({row.model: row for row in rows}.values()), [], about)}
    sections |= {title: _table(rows, _varied(rows), columns) for title, columns in timed.items()}
    return {title: table for title, table in sections.items() if table}


def _notes(rows: Sequence[Row]) -> list[str]:
    notes = grouped(((label(row, rows), _note(row)) for row in rows), "All")
    return [f"{who}: {' '.join(what)}" for who, what in notes]


def setting(rows: Sequence[Row]) -> str:
    """What every row has in common."""
    phrases: list[tuple[str, Callable[[Row], object]]] = [
        (
            "networks of the {} profile",
            lambda row: row.profile if all(each.profile for each in rows) else None,
        ),
        *zip(("batch {}", "{} pixels", "{}", "{}"), (value for _, value in _CONDITIONS), strict=True),
        ("on {}", lambda row: row.device),
    ]
    shared = ((phrase, {value(row) for row in rows} - {None}) for phrase, value in phrases)
    text = ", ".join(phrase.format(*values) for phrase, values in shared if len(values) == 1)
    return f"{text[:1].upper()}{text[1:]}." if text else ""


def label(row: Row, rows: Sequence[Row]) -> str:
    """The model, and the conditions that tell this row from its others."""
    own = [f"{'batch ' * (title == 'Batch')}{value(row)}" for title, value in _varied(rows) if value(row)]
    return f"{row.model} ({', '.join(own)})" if own else row.model


def _varied(rows: Sequence[Row]) -> list[Column]:
    return [(title, value) for title, value in _CONDITIONS if len({value(row) for row in rows} - {None}) > 1]


def page(rows: Sequence[Row], with_accuracy: bool) -> str:
    reading = ["MiB under Size is of the parameters in float32."]
    if timed := [row for row in rows if row.samples]:
        peaks = {row.precision: row.matmul_peak_gflops for row in timed if row.matmul_peak_gflops}
        uncounted = sorted({name for row in timed for name in row.uncounted})
        data = dict.fromkeys(str(row.data) for row in timed)
        reading += [
            f"GFLOPs are for one image; {FLOPS_UNIT}. Operators that ran and are not counted: "
            f"{', '.join(uncounted) or 'none'}.",
            "Latency is for one batch, from images on the device to scores at the network's own resolution. "
            f"With fewer than {_FEW_SAMPLES} samples, p95 is little more than the slowest.",
            "Peak MiB counts tensors, weights included.",
            f"Images: {'; '.join(data)}.",
            *(
                f"The measured matrix-multiply peak in {name} is {significant(peak)} GFLOP/s."
                for name, peak in peaks.items()
            ),
        ]
    parts = ["# Profile", tables(rows), "![Speed and size of each model](profile.png)"]
    if with_accuracy:
        parts.append("![Accuracy against speed and size](profile-accuracy.png)")
    parts += ["## How to read this", "\n".join(f"- {escape_markdown(line)}" for line in reading)]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Row], conditions: list[Column], columns: list[Column]) -> Table | None:
    """A profile's table, less empty rows and columns. A row that failed stays, to say so."""
    measured = [row for row in rows if any(value(row) not in (None, "") for _, value in columns)]
    is_speed = any(title == "Images/s" for title, _ in columns)
    every = [("Model", lambda row: row.model), *conditions, *columns]
    lines = (
        [*(value(row) for _, value in every), None if row in measured else row.status.partition(":")[0]]
        for row in rows
        if row in measured or (is_speed and row.status != OK)
    )
    table = Table([*(title for title, _ in every), "Status"], lines)
    return table.without_empty_columns() if measured else None


def _stage_column(stage: str) -> Column:
    return stage.capitalize(), lambda row: significant(row.stage_ms.get(stage))


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{100 * share:.1f}"


def _note(row: Row) -> str:
    status = [] if row.status == OK else [f"{row.status[0].upper()}{row.status[1:].rstrip('.')}."]
    return " ".join([*status, *row.notes])
