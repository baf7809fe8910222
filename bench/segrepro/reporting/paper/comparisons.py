"""One comparison behind a claim: its effect, the paper's, and whatever keeps it from being decided."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from segrepro.catalog.catalog import is_path_parameter
from segrepro.catalog.papers import (
    SIZE_MEASURES,
    TARGET_MEASURES,
    TIME_MEASURES,
    Claim,
    Measure,
    Paper,
    Side,
    doubled,
)
from segrepro.formatting import counted
from segrepro.metrics.effects import Effect
from segrepro.metrics.scores import WITH_DICE
from segrepro.reporting.fairness import (
    MIN_SEEDS,
    Obstacle,
    is_trained,
    same_weights,
    samples_seen,
    unfairness,
)
from segrepro.reporting.outcomes import Outcomes
from segrepro.reporting.paper.bootstrap import Bootstrap
from segrepro.reporting.paper.layout import Layout
from segrepro.reporting.paper.measures import read
from segrepro.reporting.paper.readiness import (
    decaying_rate,
    miscounted_weights,
    twice_as_long,
    unlearnt_classes,
)
from segrepro.reporting.paper.reading import Reading
from segrepro.reporting.wording import grouped
from segrepro.store.portable import without_paths
from segrepro.store.run_result import Absent, RunResult

POINTS = "points"
_UNITS = {"size_mib": "MiB", "parameters": "parameters", "steps": "steps", "gflop": "GFLOP"}


@dataclass(frozen=True)
class Comparison:
    subject: str
    unit: str
    published_effect: float | None
    effect: Effect | None = None
    """higher − ratio × lower. None where the runs give no result."""
    obstacles: tuple[Obstacle, ...] = ()
    seeds: int = 0
    values: str = ""
    """The two sides' own, in words."""
    basis: str = ""
    """The data and profile that it rests on."""
    proxy: bool = False
    refuted_below: float | None = 0.0
    """An effect under this tells against the claim. None if no result of these runs could."""


class PublishedValues:
    """A paper's own number for each run, from the rows of its tables."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._values: dict[tuple[str | None, str, Measure], float] = {}
        for layout in layouts:
            for slot in (slot for slot in layout.slots if not slot.borrowed):
                for column in slot.published.keys() & {*slot.columns} - {*layout.table.quoted_columns}:
                    what = Measure.named(column)
                    run = (
                        slot.row.size_of if what.kind in SIZE_MEASURES and slot.row.size_of else slot.row.run
                    )
                    self._values[self._key(run, slot.row.scorer, what)] = float(slot.published[column].value)

    def effect(self, claim: Claim, higher: Side, lower: Side, metric: str) -> float | None:
        stated = claim.published_effect
        stated = stated.get(metric) if isinstance(stated, dict) else stated
        first, second = (
            self._values.get(self._key(side.run, side.scorer, side.measure(metric)))
            if side.run
            else side.quoted(metric)
            for side in (higher, lower)
        )
        return (
            stated if stated is not None or first is None or second is None else first - claim.ratio * second
        )

    @staticmethod
    def _key(run: str | None, scorer: str, what: Measure) -> tuple[str | None, str, Measure]:
        # A paper's convergence time stands for hours to any target, as papers seldom name theirs.
        return run, scorer, Measure("convergence") if what.kind == "hours" else what


class Comparer:
    def __init__(
        self, paper: Paper, layouts: Sequence[Layout], outcomes: Outcomes, bootstrap: Bootstrap
    ) -> None:
        self._paper, self._outcomes, self._bootstrap = paper, outcomes, bootstrap
        self._published, self._is_own_study = PublishedValues(layouts), paper.is_own_study

    def compare(self, claim: Claim, higher: Side, lower: Side, metric: str) -> Comparison:
        sides, kind = (higher, lower), (higher if higher.run else lower).measure(metric).kind
        subject = " against ".join(_name(side, metric) for side in sides)
        comparison = Comparison(
            subject + ("" if higher.metric or lower.metric else f", {metric}"),
            _UNITS.get(kind, "hours" if kind in TIME_MEASURES else POINTS),
            self._published.effect(claim, higher, lower, metric),
        )
        readings = self._read(sides, metric)
        if isinstance(readings, Obstacle):
            return replace(comparison, obstacles=(readings,))

        runs = self._runs(sides)
        measured = [reading for side, reading in zip(sides, readings, strict=True) if side.run]
        as_published = all(map(_is_as_published, runs, measured))
        proxy = not self._is_own_study and bool(self._paper.proxy or claim.proxy or not as_published)
        refuted_below: float | None = 0.0
        if len(runs) == 1 and (proxy or not as_published):
            refuted_below = None  # Only the paper's recipe can refute a published score.
        elif proxy and comparison.unit == POINTS:
            refuted_below = max(0.0, comparison.published_effect or 0.0)
        switch = len(runs) == 2 and same_weights(*runs) and not any(side.is_learnt(metric) for side in sides)
        fixed = claim.fixed_weights or switch
        seeds = min(len(reading.seeds or reading.lower_bounds) for reading in measured)
        comparison = replace(
            comparison,
            effect=self._effect(*readings, claim.ratio, runs),
            seeds=seeds,
            values=_values(*readings, claim.ratio),
            basis=_basis(runs, measured, claim, seeds, fixed),
            proxy=proxy,
            refuted_below=refuted_below,
        )
        if kind in SIZE_MEASURES:
            return comparison
        obstacles = [*_unfairness(comparison, claim, runs, kind, fixed)]
        # Reaching a target is its own proof of competence.
        if not self._is_own_study and kind not in TARGET_MEASURES:
            for side in (side for side in sides if side.run):
                obstacles += self._incompetence(side, needs_control=not fixed)
            if not fixed and kind not in TIME_MEASURES:
                obstacles += self._no_plateau(comparison, sides, metric, claim.ratio)
        return replace(comparison, obstacles=tuple({each.reason: each for each in obstacles}.values()))

    def _runs(self, sides: Sequence[Side]) -> list[RunResult]:
        return [self._outcomes.of(self._paper, side.run) for side in sides if side.run]

    def _read(self, sides: Sequence[Side], metric: str) -> tuple[Reading, Reading] | Obstacle:
        runs, readings = self._runs(sides), []
        for side in sides:
            if (published := side.quoted(metric)) is not None:
                readings.append(Reading(published, "", "", bounds=(published, published)))
                continue
            (run,) = self._runs([side])
            found = read(self._bootstrap, run, side.scorer, side.measure(metric), runs)
            if isinstance(found, Absent):
                return Obstacle(f"no result ({found.reason.partition(':')[0]})")
            if reason := _no_verdict(run, found, against_published=len(runs) == 1):
                return Obstacle(reason)
            readings.append(found)
        if len({reading.scope for reading in readings} - {""}) > 1:
            return Obstacle("the two runs differ in protocol or in hardware")
        if all(reading.unmet for reading in readings):
            return Obstacle("neither run reaches its target", twice_as_long(runs[0]))
        return readings[0], readings[1]

    def _effect(self, higher: Reading, lower: Reading, ratio: float, runs: Sequence[RunResult]) -> Effect:
        own = [side.seeds or side.lower_bounds for side in (higher, lower)]
        count = min(map(len, filter(None, own)), default=1)
        firsts, seconds = (
            each[:count] or (side.value or 0.0,) * count
            for each, side in zip(own, (higher, lower), strict=True)
        )
        seeds = tuple(a - ratio * b for a, b in zip(firsts, seconds, strict=True))
        first, second = higher.paired, lower.paired
        if first and second and first.metric == second.metric:
            estimates = self._bootstrap.differences(first.counted, second.counted, first.average, ratio)
            value, low, high = estimates[WITH_DICE.index(first.metric)]
            below, above = value - low, high - value
        else:
            # Margins add where the sides cannot be resampled together, which allows for any correlation.
            (higher_below, higher_above), (lower_below, lower_above) = _margins(higher), _margins(lower)
            below, above = higher_below + ratio * lower_above, higher_above + ratio * lower_below
        effect = Effect(fmean(seeds), below, above, seeds)
        over_images = runs[0].evaluations and not (higher.lower_is_better or lower.lower_is_better)
        return replace(effect, images=len(runs[0].evaluations[0].ids)) if over_images else effect

    def _incompetence(self, side: Side, needs_control: bool) -> Iterator[Obstacle]:
        (run,) = self._runs([side])
        scorer = side.scorer if side.scorer.startswith("head:") else "plain"
        yield from unlearnt_classes(run, scorer)
        yield from miscounted_weights(run)
        controls = self._paper.controls(run.run)
        is_a_control = any(other.control == run.run for other in self._paper.runs.values())
        if needs_control and not is_a_control and run.run not in controls:
            yield Obstacle(f'{run.run} names no control: give it control = "RUN", such as a linear head')
        for name, control in controls.items():
            sides = [Side(run=name, scorer=scorer if name == run.run else "plain"), Side(run=control)]
            stage, _ = self._runs(sides)
            metric = (
                "recall@20" if any("proposals/found" in each.arrays for each in stage.evaluations) else "mIU"
            )
            readings = self._read(sides, metric)
            if isinstance(readings, Obstacle):
                yield from [Obstacle(f"the control {control}: {readings.reason}")] if needs_control else ()
            elif (readings[0].value or 0) <= (readings[1].value or 0):
                reason = f"{name} does not beat its control, {control} ({_values(*readings, 1)} {metric})"
                yield Obstacle(reason, twice_as_long(stage))

    def _no_plateau(
        self, comparison: Comparison, sides: Sequence[Side], metric: str, ratio: float
    ) -> Iterator[Obstacle]:
        twins = [side.model_copy(update={"run": side.run and doubled(side.run)}) for side in sides]
        readings, runs = self._read(twins, metric), self._runs(sides)
        if isinstance(readings, Obstacle) or not all(map(_is_doubled, self._runs(twins), runs)):
            yield Obstacle("no run on a doubled schedule shows a plateau")
            return
        assert comparison.effect
        # The twins share the first seed, so that is the difference which they move.
        moved = abs((readings[0].value or 0) - ratio * (readings[1].value or 0) - comparison.effect.seeds[0])
        low, high = comparison.effect.interval
        if moved >= (limit := max((comparison.published_effect or 0) / 2, (high - low) / 2)) and moved:
            reason = (
                f"no plateau: a doubled schedule moves the effect by {moved:.2f}, and {limit:.2f} is allowed"
            )
            yield Obstacle(reason, twice_as_long(runs[0]))


def _unfairness(
    comparison: Comparison, claim: Claim, runs: Sequence[RunResult], kind: str, fixed: bool
) -> Iterator[Obstacle]:
    # A paper may set published systems against each other as they are. A proxy has no such excuse.
    unequal = {*claim.unequal} - ({"steps", "recipe"} if comparison.proxy else set())
    if kind in TARGET_MEASURES:
        unequal.add("steps")
        for run in runs:
            yield from decaying_rate(run)
    elif kind in TIME_MEASURES:
        yield Obstacle("its target comes from the runs themselves: fix one beforehand, as in hours@mIU=30")
    if len(runs[0].evaluations[0].ids) < 2:
        yield Obstacle("one image gives no interval")
    if not fixed:
        yield from unfairness(runs, unequal)
        if comparison.seeds < MIN_SEEDS <= min(len(run.evaluations) for run in runs):
            yield Obstacle("this score exists for one seed alone")


def _is_doubled(twin: RunResult, run: RunResult) -> bool:
    """A twin from before `--set` changed the run says nothing of it."""
    if not (is_trained(twin) and is_trained(run)):
        return True
    return twin.binding.settings == run.binding.settings and samples_seen(twin) > samples_seen(run)


def _is_as_published(run: RunResult, reading: Reading) -> bool:
    if reading.of_size:
        return not run.binding.size_deviations
    names = (key.rpartition(".")[2] for key in run.binding.settings)
    unchanged = all(name in ("seed", "precision") or is_path_parameter(name) for name in names)
    return run.binding.profile == "paper" and unchanged and not reading.stand_in


def _no_verdict(run: RunResult, reading: Reading, against_published: bool) -> str | None:
    if reading.of_size:
        return None
    if run.binding.generated or run.binding.profile == "demo":
        return "demo runs and generated data give no verdict"
    if run.capped:
        return "a run that was cut short gives no verdict"
    if reading.stand_in and against_published:
        return "a stand-in is never set against a published score"
    return None


def _margins(reading: Reading) -> tuple[float, float]:
    low, high = reading.interval or reading.bounds or (-math.inf, math.inf)
    centre = fmean(reading.seeds or reading.lower_bounds or [reading.value or 0.0])
    return centre - low, high - centre


def _name(side: Side, metric: str) -> str:
    name = side.label or side.run or f"the published {side.quoted(metric):g}"
    details = filter(None, [side.scorer != "plain" and side.scorer, side.metric])
    return name if side.label else " ".join([name, *(f"({detail})" for detail in details)])


def _values(higher: Reading, lower: Reading, ratio: float) -> str:
    text = " against ".join(each.unmet or f"{each.value:{each.spec}}" for each in (higher, lower))
    if ratio != 1 and higher.value and lower.value:
        text += f", a ratio of {higher.value / lower.value:.2f} where {ratio:g} is needed"
    return text


def _basis(
    runs: Sequence[RunResult], readings: Sequence[Reading], claim: Claim, seeds: int, fixed: bool
) -> str:
    if readings[0].of_size:
        changed = dict.fromkeys(reading.note for reading in readings if reading.note)
        return "; ".join(["parameter counts, which need no data", *changed])
    protocol = runs[0].evaluations[0].protocol
    subset = " (a subset)" if any(reading.stand_in for reading in readings) else ""
    settings = grouped(
        (run.run, without_paths(f"--set {key}={value}"))
        for run in runs
        for key, value in run.binding.settings.items()
    )
    parts = [
        f"{protocol.dataset}/{protocol.split}, {counted(protocol.images, 'image')}{subset}",
        f"{runs[0].binding.profile} profile",
        counted(max(1, seeds), "seed") + (", on fixed weights" if fixed else ""),
        *(f"{names} with {' '.join(options)}" for names, options in settings),
        f"may differ in {', '.join(claim.unequal)}" if claim.unequal else "",
        claim.proxy,
    ]
    return "; ".join(filter(None, parts))
