"""A profile's tables and files."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from segrepro.errors import InputError
from segrepro.markup import escape_markdown
from segrepro.outputs import Outputs
from segrepro.profiling.rows import FLOPS_UNIT, OK, Row
from segrepro.reporting.profile.accuracy import Score, accuracy_csv, stored_scores
from segrepro.reporting.wording import grouped
from segrepro.store.portable import without_paths
from segrepro.store.store import Store
from segrepro.table import Table

_FEW_SAMPLES = 20

Column = tuple[str, Callable[[Row], object]]


def figure(value: float | None, scale: float = 1.0) -> str | None:
    """Three significant digits, or every whole one, and never an exponent."""
    if value is None:
        return None
    rounded = f"{value * scale:.2e}"
    return f"{value * scale:.{max(0, 2 - int(rounded.partition('e')[2]))}f}"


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
        ("GFLOPs", lambda row: figure(row.gflops)),
        ("Median ms", lambda row: figure(row.latency_ms)),
        ("p95 ms", lambda row: figure(row.latency_p95_ms)),
        ("Images/s", lambda row: figure(row.forward_images_per_second)),
        ("% of peak", lambda row: _percent(row.matmul_peak_share)),
        ("Peak MiB", lambda row: figure(row.forward_peak_mib)),
        ("Compile s", lambda row: figure(row.forward_compile_seconds)),
        ("Samples", lambda row: len(row.samples.get("forward", ())) or None),
    ],
    "File to mask": [
        ("Images/s", lambda row: figure(row.file_to_mask_images_per_second)),
        ("% waiting for data", lambda row: _percent(row.file_to_mask_data_wait_share)),
    ],
    "Training": [
        ("Images/s", lambda row: figure(row.train_images_per_second)),
        ("% waiting for data", lambda row: _percent(row.train_data_wait_share)),
        ("Peak MiB", lambda row: figure(row.train_peak_mib)),
        ("Compile s", lambda row: figure(row.train_compile_seconds)),
    ],
}


def as_json(rows: Sequence[Row]) -> list[dict[str, object]]:
    return [row.model_dump(mode="json") for row in rows]


def spare_baseline(baseline: Path | None, out: Path) -> None:
    if baseline and baseline.resolve() in {
        (out / name).resolve() for name in ("profile.json", "profile.csv")
    }:
        raise InputError(
            f"This profile would overwrite its baseline, {baseline}. Copy that out of {out} first."
        )


def write_profile(rows: Sequence[Row], store: Store, out: Path) -> None:
    from segrepro.reporting.profile import plots as speed_plots

    rows = [row.model_copy(update={"status": without_paths(row.status)}) for row in rows]
    records, scores = as_json(rows), stored_scores(rows, store)
    cells = (
        [
            json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
            for value in each.values()
        ]
        for each in records
    )
    Outputs(out).write(
        {
            "profile.json": "[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n",
            "profile.csv": Table(Row.model_fields, cells).csv(),
            "profile.md": _page(rows, scores),
            "profile.png": speed_plots.profile_plot(rows),
            "profile-accuracy.csv": accuracy_csv(scores) if scores else None,
            "profile-accuracy.png": speed_plots.accuracy_plot(scores) if scores else None,
        }
    )


def tables(rows: Sequence[Row]) -> str:
    """Markdown. A condition that every row shares is said once, and not given a column."""
    models = list({row.model: row for row in rows}.values())
    about: list[Column] = [("Classes", lambda row: row.classes), ("Weights", _weights), *_SIZE]
    varied = [
        (title, value) for title, value in _CONDITIONS if len({value(row) for row in rows} - {None}) > 1
    ]
    stages = dict.fromkeys(stage for row in rows for stage in row.stage_ms)
    sections = _SECTIONS | {"Forward pass by stage, median ms": [_stage_column(stage) for stage in stages]}
    parts = [setting(rows), "## Size", _table(models, [], about) or "No model was built."]
    for title, columns in sections.items():
        if table := _table(rows, varied, columns):
            parts += [f"## {title}", table]
    if notes := grouped(((label(row, rows), _note(row)) for row in rows), "All"):
        lines = (escape_markdown(f"{who}: {' '.join(what)}") for who, what in notes)
        parts += ["## Notes", "\n".join(f"- {line}" for line in lines)]
    return "\n\n".join([str(escape_markdown(parts[0])), *parts[1:]]).strip()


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
    own = [
        f"batch {value(row)}" if title == "Batch" else str(value(row))
        for title, value in _CONDITIONS
        if value(row) and len({value(each) for each in rows} - {None}) > 1
    ]
    return f"{row.model} ({', '.join(own)})" if own else row.model


def _page(rows: Sequence[Row], scores: Sequence[Score]) -> str:
    reading = ["MiB under Size is of the parameters in float32."]
    if timed := [row for row in rows if row.samples]:
        peaks = {row.precision: figure(row.matmul_peak_gflops) for row in timed if row.matmul_peak_gflops}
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
                f"The measured matrix-multiply peak in {name} is {peak} GFLOP/s."
                for name, peak in peaks.items()
            ),
        ]
    parts = ["# Profile", tables(rows), "![Speed and size of each model](profile.png)"]
    if scores:
        parts.append("![Accuracy against speed and size](profile-accuracy.png)")
    parts += ["## How to read this", "\n".join(f"- {escape_markdown(line)}" for line in reading)]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Row], conditions: list[Column], columns: list[Column]) -> str:
    """Without the rows and columns that would be empty. A row that broke off stays, to say so."""
    columns = [(title, value) for title, value in columns if any(value(row) is not None for row in rows)]
    if not columns:
        return ""
    shown = [row for row in rows if any(value(row) is not None for _, value in columns)]
    if any(title == "Images/s" for title, _ in columns):
        broken = [row for row in rows if row not in shown and row.status != OK]
        shown = [row for row in rows if row in shown or row in broken]
        columns += [("Status", lambda row: _brief(row) if row in broken else None)] if broken else []
    every = [("Model", lambda row: row.model), *conditions, *columns]
    return Table(
        [title for title, _ in every], ([value(row) for _, value in every] for row in shown)
    ).markdown()


def _stage_column(stage: str) -> Column:
    return stage.capitalize(), lambda row: figure(row.stage_ms.get(stage))


def _weights(row: Row) -> str | None:
    return None if row.weights == "none" else row.weights


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{100 * share:.1f}"


def _brief(row: Row) -> str:
    return row.status.partition(":")[0]


def _note(row: Row) -> str:
    status = [] if row.status == OK else [f"{row.status[0].upper()}{row.status[1:].rstrip('.')}."]
    return " ".join([*status, *row.notes])
