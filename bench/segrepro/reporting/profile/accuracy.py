"""The stored scores of profiled runs, sorted by protocol, for plotting against speed and size."""

from collections.abc import Sequence
from dataclasses import dataclass

from segrepro.metrics.intervals import interval
from segrepro.metrics.scores import summarise
from segrepro.profiling.rows import Row
from segrepro.store.results import Protocol
from segrepro.store.store import Store
from segrepro.table import Table

_OPTIONS_THAT_COST_NO_TIME = {"average", "boundary", "max_images", "warp"}


@dataclass(frozen=True)
class Score:
    row: Row
    protocol: Protocol
    miou: float
    low: float
    high: float


def stored_scores(rows: Sequence[Row], store: Store) -> list[list[Score]]:
    """For each protocol, each run's latest score, beside its row under the first conditions measured.

    A score that took more than the one forward pass that was timed, or was told the truth, is left out.
    """
    timed = [row for row in rows if row.run and row.latency_ms]
    first = {row.run: row for row in timed if _conditions(row) == _conditions(timed[0])}
    if not first:
        return []
    scores: dict[str, dict[str | None, Score]] = {}
    for record in sorted(store.records(), key=lambda record: record.finished):
        row = first.get(record.identity.get("upstream", {}).get("weights"))
        if record.kind != "evaluate" or row is None:
            continue
        evaluation = store.evaluation(record.key)
        counts, protocol = evaluation.counts.get("plain"), evaluation.protocol
        if counts is None or protocol.options.keys() - _OPTIONS_THAT_COST_NO_TIME:
            continue
        shared = protocol.model_copy(update={"options": {}})
        miou, bounds = summarise(counts, protocol.rule).miou, interval(counts, "miou", protocol.rule)
        scores.setdefault(shared.model_dump_json(), {})[row.run] = Score(row, shared, miou, *bounds)
    groups = ([group[run] for run in first if run in group] for group in scores.values())
    return sorted(groups, key=lambda group: str(group[0].protocol))


def accuracy_csv(groups: Sequence[Sequence[Score]]) -> str:
    speeds = "forward_images_per_second", "size_mib"
    lines = (
        [each.protocol, each.protocol.fingerprint, each.row.model, each.miou, each.low, each.high]
        + [getattr(each.row, name) for name in speeds]
        for group in groups
        for each in group
    )
    return Table(["protocol", "fingerprint", "model", "miou", "low", "high", *speeds], lines).csv()


def _conditions(row: Row) -> tuple[object, ...]:
    return row.batch_size, row.size, row.precision, row.mode
