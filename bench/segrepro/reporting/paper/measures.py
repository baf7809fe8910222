"""Reads one number from one run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from segrepro.catalog.papers import (
    LOWER_IS_BETTER,
    SIZE_MEASURES,
    SPEED_MEASURES,
    SWEEP_MEASURES,
    TIME_MEASURES,
    Measure,
)
from segrepro.formatting import significant
from segrepro.metrics.counts import HD95
from segrepro.metrics.intervals import share_interval
from segrepro.metrics.labels import label_counts, label_precision_recall
from segrepro.metrics.recall import recall
from segrepro.metrics.scores import CLASS_SCORES, WITH_DICE, mean_of_known, measure
from segrepro.profiling.rows import FLOPS_UNIT
from segrepro.protocols import Average, MeanRule
from segrepro.reporting.paper.bootstrap import Bootstrap, Counted
from segrepro.reporting.paper.readiness import common_classes
from segrepro.reporting.paper.reading import Paired, Reading
from segrepro.reporting.paper.sweep import Sweep
from segrepro.reporting.paper.training_cost import read_cost
from segrepro.reporting.server import server_scores
from segrepro.scoring.result import class_distances
from segrepro.store.portable import without_paths
from segrepro.store.run_result import Absent, RunResult

_COUNTED = (*WITH_DICE, "miou_all", "miou_common", "boundary")


def read(
    bootstrap: Bootstrap, outcome: RunResult, scorer: str, what: Measure, peers: Sequence[RunResult] = ()
) -> Reading | Absent:
    """`peers` are the runs that it is set against, which a shared target depends on."""
    if what.kind in SIZE_MEASURES:
        return _size(outcome, what)
    if outcome.absent:
        return outcome.absent
    if what.kind in TIME_MEASURES:
        return read_cost(outcome, what, peers)
    if what.kind in SPEED_MEASURES:
        return _speed(outcome, what.kind)
    if outcome.unlabelled:
        return _from_server(outcome, scorer) if what.kind == "miou" else _lacks("labels to score against")
    if what.kind in _COUNTED:
        found = _from_counts(bootstrap, outcome, scorer, what.kind)
    elif what.kind == HD95:
        found = _distance(outcome, scorer)
    elif what.kind in SWEEP_MEASURES:
        found = _from_sweep(bootstrap, outcome, what)
    elif what.kind in ("proposal_recall", "matchable_recall"):
        found = _proposal_recall(outcome, what)
    else:
        found = _label_score(outcome, what.kind)
    return Absent("missing", "undefined on these images") if _undefined(found) else found


def read_class(
    bootstrap: Bootstrap, outcome: RunResult, scorer: str, name: str, score: str
) -> Reading | Absent | None:
    """One class's `score`, which is one of CLASS_COLUMNS. None for a class that the data lacks."""
    if outcome.absent:
        return outcome.absent
    if name not in outcome.evaluations[0].classes:
        return None
    if outcome.unlabelled:
        return _from_server(outcome, scorer, name) if score == "IoU" else _lacks("labels to score against")
    if scorer not in outcome.evaluations[0].counts:
        return _unscored(scorer)
    index, average = outcome.evaluations[0].classes.index(name), outcome.evaluations[0].protocol.average
    if (kind := score.casefold()) == HD95:
        found = _distance(outcome, scorer, index)
    else:
        _, low, high = bootstrap.estimates(Counted(outcome, scorer), average, kind)[len(WITH_DICE) + index]
        totals = [seed.counts[scorer][..., [index]].sum(axis=0) for seed in outcome.evaluations]
        seeds = [CLASS_SCORES[kind](total, average).item() for total in totals]
        # A class has no precision under a seed that never predicts it.
        found = replace(
            _scored(outcome, scorer, [each for each in seeds if not math.isnan(each)] or seeds),
            interval=(low, high),
        )
    if isinstance(found, Reading) and score != "IoU":
        found = replace(found, protocol=f"{found.protocol}; {score} by class")
    return None if _undefined(found) else found


def _distance(outcome: RunResult, scorer: str, index: int | None = None) -> Reading | Absent:
    """The HD95 of one class, or its mean over the classes."""
    if scorer != "plain" or HD95 not in outcome.evaluations[0].arrays:
        return _lacks("HD95, which only a row with no scorer has")
    by_class = map(class_distances, outcome.evaluations)
    seeds = [float(mean_of_known(each) if index is None else each[index]) for each in by_class]
    reading = _scored(outcome, scorer, [each for each in seeds if not math.isnan(each)] or seeds)
    return replace(reading, spec=".1f", lower_is_better=True)


def _speed(outcome: RunResult, kind: str) -> Reading | Absent:
    if isinstance(record := outcome.speed, Absent):
        return record
    if (value := record.result.get(kind)) is None:
        return Absent(
            "missing", record.result.get("reason") or "it runs outside torch, so its FLOPs are unknown"
        )
    protocol = "one forward pass of batch {batch_size} at {size} pixels".format(**record.result)
    timed = kind != "gflops"
    protocol += f" in {record.precision}" if timed else ""
    return Reading(
        value,
        protocol,
        f"{protocol}; {record.device}" if timed else protocol,
        record.device if timed else "",
        stand_in=outcome.binding.stand_in,
        note="" if timed else f"for one image of {record.result['size']} pixels; {FLOPS_UNIT}",
        spec=f".{len(str(significant(value)).partition('.')[2])}f",
        lower_is_better=kind in LOWER_IS_BETTER,
        of_speed=True,
    )


def _undefined(found: Reading | Absent) -> bool:
    return isinstance(found, Reading) and found.value is not None and math.isnan(found.value)


def _lacks(what: str) -> Absent:
    return Absent("missing", f"its evaluation has no {what}")


def _unscored(scorer: str) -> Absent:
    return _lacks(f'result from the scorer "{scorer}"')


def _scored(
    outcome: RunResult, scorer: str, seeds: Sequence[float], average: Average | None = None
) -> Reading:
    protocol = outcome.evaluations[0].protocol
    protocol = protocol.model_copy(update={"average": average or protocol.average})
    return Reading(
        value=fmean(seeds),
        protocol=without_paths(str(protocol)) + ("" if scorer == "plain" else f"; scorer={scorer}"),
        scope=protocol.scope,
        device=" + ".join(sorted({record.device for record in outcome.records})),
        stand_in=outcome.binding.stand_in,
        oracle=scorer in ("truth-filter", "sweep") or bool(protocol.options.get("oracle")),
        seeds=tuple(seeds),
    )


def _from_counts(bootstrap: Bootstrap, outcome: RunResult, scorer: str, kind: str) -> Reading | Absent:
    # The evaluator leaves the sweep's and the gallery's own predictions under `plain`.
    scorer = "plain" if scorer in ("sweep", "gallery") else scorer
    if kind == "boundary" and (scorer != "plain" or kind not in outcome.evaluations[0].counts):
        return _lacks("boundary counts: give the run set = { boundary = true }, and its row no scorer")
    name = "boundary" if kind == "boundary" else scorer
    if name not in outcome.evaluations[0].counts:
        return _unscored(name)
    metric = kind if kind in WITH_DICE else "miou"
    average = "all" if kind == "miou_all" else outcome.evaluations[0].protocol.average
    classes, excluded = None, outcome.evaluations[0].protocol.excluded
    if kind == "miou_common":
        classes = tuple(np.setdiff1d(np.flatnonzero(common_classes(outcome)), excluded).tolist())
    rule: MeanRule = (average, excluded) if excluded and classes is None else average
    if classes == ():
        return Absent("missing", "no class is in 20 training images")
    counted = Counted(outcome, name, classes)
    _, low, high = bootstrap.estimates(counted, rule)[WITH_DICE.index(metric)]
    totals = (seed.counts[name].sum(axis=0)[:, counted.columns] for seed in outcome.evaluations)
    reading = _scored(outcome, name, [float(measure(each, metric, rule)) for each in totals], average)
    if classes:
        protocol = f"{reading.protocol}; mean over the {len(classes)} common classes"
        reading = replace(reading, protocol=protocol, scope=f"{reading.scope}{classes}")
    return replace(reading, interval=(low, high), paired=Paired(counted, metric, rule))


def _from_server(outcome: RunResult, scorer: str, name: str | None = None) -> Reading | Absent:
    scores = server_scores(outcome, scorer)
    if scores is None:
        return Absent("awaiting-server", "only the evaluation server has these images' labels")
    value = scores[name] if name else fmean(scores.values())
    note = "scored by the evaluation server, as pasted in by the user"
    return replace(_scored(outcome, scorer, [value]), bounds=(value, value), note=note)


def _from_sweep(bootstrap: Bootstrap, outcome: RunResult, what: Measure) -> Reading | Absent:
    if "sweep/counts" not in outcome.evaluations[0].arrays:
        return _unscored("sweep")
    sweeps = [Sweep.of([seed]) for seed in outcome.evaluations]
    if what.kind == "break_even":
        # Read off the plotted surface, which is the mean over seeds.
        value = Sweep.of(outcome.evaluations).break_even_recall()
        note = "the recall, at a precision of 1, below which the filter lowers mIU"
        reading = replace(_scored(outcome, "sweep", [0]), value=value, seeds=(), lower_is_better=True)
        if value is None:
            return replace(reading, unmet="not reached", note="even the true classes do not raise mIU")
        return replace(reading, note=note)
    at = Sweep.miou_at_recall if what.kind == "at_recall" else Sweep.miou_at_precision
    seeds = [value for sweep in sweeps if (value := at(sweep, what.argument)) is not None]
    if len(seeds) < len(sweeps):
        return Absent("missing", f"its sweep never falls to a {what.kind[3:]} of {what.argument:g}")
    # The sweep keeps no counts for single images, so it borrows the width of the plain mIU's interval.
    plain = bootstrap.estimates(Counted(outcome, "plain"), outcome.evaluations[0].protocol.rule)
    _, low, high = plain[WITH_DICE.index("miou")]
    mean, margin = fmean(seeds), (high - low) / 2
    return replace(_scored(outcome, "sweep", seeds), bounds=(mean - margin, mean + margin))


def _label_score(outcome: RunResult, kind: str) -> Reading | Absent:
    if "label_logits" not in outcome.evaluations[0].arrays:
        return _lacks("image-label logits, which only a model with a holistic branch gives")
    inputs = [(seed.arrays["label_logits"], seed.counts["plain"]) for seed in outcome.evaluations]
    which = ("precision", "recall").index(kind)
    reading = _scored(outcome, "plain", [label_precision_recall(*seed)[which] for seed in inputs])
    right, *wholes = np.stack([label_counts(*seed) for seed in inputs], axis=1)
    return replace(reading, bounds=share_interval(right / np.maximum(wholes[which], 1), wholes[which] > 0))


def _proposal_recall(outcome: RunResult, what: Measure) -> Reading | Absent:
    group, top = "proposals" if what.kind == "proposal_recall" else "matchable", int(what.argument)
    if f"{group}/found" not in outcome.evaluations[0].arrays:
        return _lacks("proposals" if group == "proposals" else "counts of matchable objects")
    found, objects = (
        [seed.arrays[f"{group}/{name}"] for seed in outcome.evaluations] for name in ("found", "objects")
    )
    reading = _scored(outcome, "plain", [recall(*seed, top) for seed in zip(found, objects, strict=True)])
    return replace(
        reading, bounds=share_interval(np.array([seed[:, :top][:, -1] for seed in found]), np.array(objects))
    )


def _size(outcome: RunResult, what: Measure) -> Reading | Absent:
    if isinstance(outcome.size, Absent):
        return outcome.size
    network = "full-width network" if outcome.binding.full_width else "network that was scored"
    value, protocol = getattr(outcome.size, what.kind), f"float32 parameters of the {network}"
    spec = ".1f" if what.kind == "size_mib" else ".0f"
    changed = "; ".join(outcome.binding.size_deviations)
    return Reading(
        value,
        protocol,
        protocol,
        bounds=(value, value),
        note=changed and f"counted under --set, {changed}",
        spec=spec,
        lower_is_better=True,
        of_size=True,
    )
