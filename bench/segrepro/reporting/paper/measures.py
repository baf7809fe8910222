"""Reads one number from one run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from segrepro.catalog.papers import SIZE_MEASURES, SWEEP_MEASURES, Measure
from segrepro.metrics.labels import label_precision_recall
from segrepro.metrics.recall import recall
from segrepro.metrics.scores import METRICS, class_iou, measure
from segrepro.progress import duration
from segrepro.protocols import Average
from segrepro.reporting.convergence import SHARE_OF_BEST, best_score, convergence, in_turn
from segrepro.reporting.paper.bootstrap import Bootstrap, Counted
from segrepro.reporting.paper.sweep import Sweep
from segrepro.reporting.server import server_scores
from segrepro.store.portable import without_paths
from segrepro.store.run_result import Absent, RunResult

TIME_MEASURES = ("convergence", "shared_convergence")

_COUNTED = (*METRICS, "miou_all", "boundary")
_HOUR = 3600


@dataclass(frozen=True)
class Paired:
    """How to resample a reading together with another."""

    counted: Counted
    metric: str
    average: Average


@dataclass(frozen=True)
class Reading:
    value: float | None
    """The mean over seeds. None when the run never got there, which `unmet` puts into words."""
    protocol: str
    scope: str
    """Readings are compared or ranked only within one scope."""
    device: str = ""
    stand_in: str | None = None
    oracle: bool = False
    """The model was told each image's classes."""
    seeds: tuple[float, ...] = ()
    interval: tuple[float, float] | None = None
    """95%, over images."""
    bounds: tuple[float, float] | None = None
    """What a claim may take the value to lie between, where there is no such interval."""
    paired: Paired | None = None
    unmet: str = ""
    note: str = ""
    spec: str = ".2f"
    lower_is_better: bool = False
    of_size: bool = False
    """It counts the full-width network, whatever the profile trained."""


def read(
    bootstrap: Bootstrap, outcome: RunResult, scorer: str, what: Measure, peers: Sequence[RunResult] = ()
) -> Reading | Absent:
    """`peers` are the runs that it is set against, which a shared target depends on."""
    if what.kind in SIZE_MEASURES:
        return _size(outcome, what)
    if outcome.absent:
        return outcome.absent
    if what.kind in TIME_MEASURES:
        return _time(outcome, peers if what.kind == "shared_convergence" else ())
    if outcome.unlabelled:
        return _from_server(outcome, scorer) if what.kind == "miou" else _lacks("labels to score against")
    if what.kind in _COUNTED:
        found = _from_counts(bootstrap, outcome, scorer, what.kind)
    elif what.kind in SWEEP_MEASURES:
        found = _from_sweep(bootstrap, outcome, what)
    elif what.kind == "proposal_recall":
        found = _proposal_recall(outcome, int(what.argument))
    else:
        found = _label_score(outcome, what.kind)
    return Absent("missing", "undefined on these images") if _undefined(found) else found


def read_class(bootstrap: Bootstrap, outcome: RunResult, scorer: str, name: str) -> Reading | Absent | None:
    """One class's IoU. None for a class that the data lacks."""
    if outcome.absent:
        return outcome.absent
    if name not in outcome.evaluations[0].classes:
        return None
    if outcome.unlabelled:
        return _from_server(outcome, scorer, name)
    if scorer not in outcome.evaluations[0].counts:
        return _unscored(scorer)
    index, average = outcome.evaluations[0].classes.index(name), outcome.evaluations[0].protocol.average
    _, low, high = bootstrap.estimates((outcome, scorer), average)[len(METRICS) + index]
    totals = [seed.counts[scorer][..., [index]].sum(axis=0) for seed in outcome.evaluations]
    seeds = [class_iou(total, average).item() for total in totals]
    found = replace(_scored(outcome, scorer, seeds), interval=(low, high))
    return None if _undefined(found) else found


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
        scope=protocol.model_dump_json(exclude={"options"}),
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
    metric = kind if kind in METRICS else "miou"
    average = "all" if kind == "miou_all" else outcome.evaluations[0].protocol.average
    _, low, high = bootstrap.estimates((outcome, name), average)[list(METRICS).index(metric)]
    seeds = [float(measure(seed.counts[name].sum(axis=0), metric, average)) for seed in outcome.evaluations]
    reading = _scored(outcome, name, seeds, average)
    return replace(reading, interval=(low, high), paired=Paired((outcome, name), metric, average))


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
    plain = bootstrap.estimates((outcome, "plain"), outcome.evaluations[0].protocol.average)
    _, low, high = plain[list(METRICS).index("miou")]
    mean, margin = fmean(seeds), (high - low) / 2
    return replace(_scored(outcome, "sweep", seeds), bounds=(mean - margin, mean + margin))


def _label_score(outcome: RunResult, kind: str) -> Reading | Absent:
    if "label_logits" not in outcome.evaluations[0].arrays:
        return _lacks("image-label logits, which only a model with a holistic branch gives")
    pairs = [
        label_precision_recall(seed.arrays["label_logits"], seed.counts["plain"])
        for seed in outcome.evaluations
    ]
    return _scored(outcome, "plain", [pair[("precision", "recall").index(kind)] for pair in pairs])


def _proposal_recall(outcome: RunResult, top: int) -> Reading | Absent:
    arrays = [seed.arrays for seed in outcome.evaluations]
    if "proposals/found" not in arrays[0]:
        return _lacks("proposals")
    seeds = [recall(seed["proposals/found"], seed["proposals/objects"], top) for seed in arrays]
    return _scored(outcome, "plain", seeds)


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


def _time(outcome: RunResult, peers: Sequence[RunResult]) -> Reading | Absent:
    bests = [best_score(stages[-1].training) for run in [outcome, *peers] for stages in run.stages if stages]
    own = [best_score(stage.training) for stages in outcome.stages for stage in stages]
    if not own or None in own:
        return Absent("missing", "it has no held-out scores to time: train it with a holdout above 0")
    if None in bests or any(peer.absent for peer in peers):
        return Absent("missing", "the shared score depends on a run that has no result")
    target = SHARE_OF_BEST * min(best or 0 for best in bests) if peers else None
    seeds = [
        in_turn(
            [convergence(stage.training) for stage in stages[:-1]]
            + [convergence(stages[-1].training, target)]
        )
        for stages in outcome.stages
    ]
    device = " + ".join(sorted({stage.record.device for stages in outcome.stages for stage in stages}))
    goal = "99% of its best held-out score" if target is None else f"a held-out score of {target:.2f}"
    rule = "99% of the best held-out score" if target is None else "99% of the weakest run's best"
    protocol = f"{outcome.evaluations[0].protocol.dataset}; training time to {rule}"
    after = fmean(seed.after_seconds for seed in seeds) / _HOUR
    reading = Reading(
        value=None,
        protocol=protocol,
        scope=f"{protocol}; {device}",
        device=device,
        stand_in=outcome.binding.stand_in,
        bounds=(after, math.inf),
        spec=".3g",
        lower_is_better=True,
    )
    state = in_turn(seeds).state
    if state != "converged":
        total = fmean(sum(stage.training.train_seconds for stage in stages) for stages in outcome.stages)
        note = f"{state} when its schedule ended, after {duration(total)} on {device}"
        return replace(reading, unmet=state, note=note)
    hours = tuple((seed.seconds or 0) / _HOUR for seed in seeds)
    stages = f", summed over {len(outcome.stages[0])} stages" if len(outcome.stages[0]) > 1 else ""
    note = f"reached {goal} after {duration(fmean(hours) * _HOUR)} on {device}{stages}"
    return replace(reading, value=fmean(hours), seeds=hours, bounds=(after, fmean(hours)), note=note)
