"""The paired difference of two evaluations of the same images."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from segrepro.display import as_html, as_text, data_frame
from segrepro.errors import NotComparableError
from segrepro.formatting import nan_to_none, percent, span
from segrepro.markup import escape_markdown
from segrepro.metrics.counts import entries_of
from segrepro.metrics.intervals import all_differences
from segrepro.metrics.scores import METRICS, by_image
from segrepro.outputs import Outputs
from segrepro.readers.io.pairing import some
from segrepro.reporting.scores.errors import error_sheet
from segrepro.reporting.scores.verdict import describe_verdict, paired_effects, verdict
from segrepro.scoring.result import Result, by_class, scored_counts, seed_counts
from segrepro.store.results import Evaluation, Protocol
from segrepro.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame

CHANGED_IMAGES = 10

_BOUNDS = ("difference", "low", "high")
_COLUMNS = ("metric", "class", "a", "b", *_BOUNDS)


class Comparison(dict[str, Any]):
    """What `compare --json` prints."""

    def rows(self) -> list[tuple[Any, ...]]:
        """Of comparison.csv: each overall score, and then each class's IoU."""
        overall = [
            (name, None, self["a"][metric], self["b"][metric], *self["difference"][metric].values())
            for metric, name in METRICS.items()
        ]
        return overall + [("IoU", *row.values()) for row in self["per_class"]]

    def to_frame(self) -> "DataFrame":
        return data_frame(dict(zip(_COLUMNS, row, strict=True)) for row in self.rows())

    def describe(self) -> str:
        """The comparison for a terminal: details first, so that the result ends up on the screen."""
        return as_text(part for section in reversed(_sections(self)) for part in section)

    __str__ = describe

    def _repr_html_(self) -> str:
        return as_html(part for section in _sections(self) for part in section)


def compare(first: Result, second: Result, names: tuple[str, str]) -> Comparison:
    """Every difference is a − b, of the means over each side's seeds."""
    a, b = first.evaluation, second.evaluation
    _check_comparable(a, b, names)
    bounds = all_differences(seed_counts(first.evaluations), seed_counts(second.evaluations), a.protocol.rule)
    effects = paired_effects(first, second, bounds)
    if min(len(first.evaluations), len(second.evaluations)) > 1:
        bounds[:, 1:] = [effect.interval for effect in effects]
    sides = {"a": {"name": names[0]} | first.as_json(), "b": {"name": names[1]} | second.as_json()}
    classes = zip(
        *(side.pop("per_class") for side in sides.values()), by_class(a, bounds[len(METRICS) :]), strict=True
    )
    image_a, image_b = (
        np.mean([by_image(scored_counts(each))["miou"] for each in side.evaluations], axis=0)
        for side in (first, second)
    )
    change = np.nan_to_num(image_a - image_b)
    changed = np.argsort(-abs(change), kind="stable")[: min(CHANGED_IMAGES, np.count_nonzero(change))]
    facts = sides | {
        **verdict(first, second, effects[list(METRICS).index("miou")]),
        "difference": {metric: _named(row) for metric, row in zip(METRICS, bounds, strict=False)},
        "per_class": [
            {"name": own["name"], "a": own["iou"], "b": other["iou"]} | _named(row)
            for own, other, row in classes
        ],
        "changed_images": [
            {"id": a.ids[i], "a": float(image_a[i]), "b": float(image_b[i]), "difference": float(change[i])}
            for i in changed
        ],
    }
    return Comparison(facts)


def write_comparison(comparison: Comparison, a: Evaluation, b: Evaluation, out: Path) -> None:
    changes = {
        a.ids.index(row["id"]): f"mIU: A {row['a']:.1f}, B {row['b']:.1f}"
        for row in comparison["changed_images"]
    }
    title = "The images whose mIU changed most"
    if any(len(comparison[side]["seeds"]) > 1 for side in "ab"):
        title += " (mean scores, and the first seed's masks)"
    sheet = error_sheet(title, {"A": a, "B": b}, changes)
    parts = (part for section in _sections(comparison) for part in section)
    page = [
        "# Comparison",
        *(part.markdown() if isinstance(part, Table) else escape_markdown(part) for part in parts),
    ]
    page += ["![The images that changed most](changed.png)"] if sheet else []
    Outputs(out).write(
        {
            "comparison.md": "\n\n".join(page) + "\n",
            "comparison.json": json.dumps(comparison, indent=2, allow_nan=False) + "\n",
            "comparison.csv": Table(_COLUMNS, comparison.rows()).csv(),
            "changed.png": sheet,
        }
    )


def _named(bounds: np.ndarray) -> dict[str, float | None]:
    return dict(zip(_BOUNDS, map(nan_to_none, bounds), strict=True))


def _sections(comparison: Comparison) -> list[list[Table | str]]:
    sides, differences = {"A": comparison["a"], "B": comparison["b"]}, comparison["difference"].values()
    overall = [
        *(
            [f"{letter}: {side['name']}", *(percent(side[metric]) for metric in METRICS)]
            for letter, side in sides.items()
        ),
        ["A − B", *(percent(row["difference"], "+") for row in differences)],
        ["95% interval", *(span(row["low"], row["high"], "+") for row in differences)],
    ]
    classes = [
        [row["name"], *_changed(row), span(row["low"], row["high"], "+")] for row in comparison["per_class"]
    ]
    images = [[row["id"], *_changed(row)] for row in comparison["changed_images"]]
    protocols = {letter: str(Protocol.model_validate(side["protocol"])) for letter, side in sides.items()}
    notes = [f"Protocol of {letter}: {protocol}." for letter, protocol in protocols.items()]
    notes = [f"Protocol: {protocols['A']}."] if protocols["A"] == protocols["B"] else notes
    notes += [
        f"To settle it, add any options that you used before to: {line}" for line in comparison["commands"]
    ]
    notes += [f"Hint for {letter}: {hint}" for letter, side in sides.items() for hint in side["hints"]]
    changed = Table(["Images whose mIU changed most", "A", "B", "A − B"], images)
    return [
        [Table(["", *METRICS.values()], overall), describe_verdict(comparison), *notes],
        [Table(["IoU by class", "A", "B", "A − B", "95% interval"], classes)],
        [changed if images else "No image's mIU changed."],
    ]


def _changed(row: dict[str, Any]) -> list[str]:
    return [percent(row["a"]), percent(row["b"]), percent(row["difference"], "+")]


def _check_comparable(a: Evaluation, b: Evaluation, names: tuple[str, str]) -> None:
    for name, evaluation in zip(names, (a, b), strict=True):
        if "plain" not in evaluation.counts:
            raise NotComparableError(
                f"{name} has no pixel scores: it is of proposals, or of an unlabelled split."
            )
    faults = [
        f"{field} is {own!r} in {names[0]} and {other!r} in {names[1]}"
        for field in ("dataset", "split", "classes", "average", "excluded", "images", "partial")
        if (own := getattr(a.protocol, field)) != (other := getattr(b.protocol, field))
    ]
    if not faults and a.ids != b.ids:
        faults = [f"the images differ: {some(sorted(set(a.ids) ^ set(b.ids))) or 'their order does'}"]
    if not faults and not a.protocol.comparable(b.protocol):
        first, second = (
            {*map(tuple, entries_of(each.counts["plain"])[:, [0, 1, -1]].tolist())} for each in (a, b)
        )
        differing = sorted({a.ids[image] for image, _, true_pixels in first ^ second if true_pixels})
        faults = [f"the truth differs in {some(differing) or 'its fingerprint'}"]
    if not faults and scored_counts(a).shape != scored_counts(b).shape:
        faults = ["a class is void in only one of them"]
    if faults:
        raise NotComparableError(
            f"{names[0]} and {names[1]} were scored under different protocols: {'; '.join(faults)}. "
            "Score both on the same images, with the same classes and averaging rule."
        )
