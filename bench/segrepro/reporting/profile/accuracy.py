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


def stored_scores(rows: Sequence[Row], store: Store) -> list[Score]:
    """Each run's latest score under each protocol, beside its row under the first conditions measured.

    A score that took more than the one forward pass that was timed, or was told the truth, is left out.
    """
    timed = [row for row in rows if row.run and row.latency_ms]
    first = {row.run: row for row in timed if _conditions(row) == _conditions(timed[0])}
    if not first:
        return []
    scores: dict[tuple[str, str], Score] = {}
    for record in sorted(store.records(), key=lambda record: record.finished):
        row = first.get(record.identity.get("upstream", {}).get("weights"))
        if record.kind != "evaluate" or row is None:
            continue
        evaluation = store.evaluation(record.key)
        counts, protocol = evaluation.counts.get("plain"), evaluation.protocol
        if counts is None or protocol.options.keys() - _OPTIONS_THAT_COST_NO_TIME:
            continue
        shared = protocol.model_copy(update={"options": {}})
        miou, bounds = summarise(counts, protocol.average).miou, interval(counts, "miou", protocol.average)
        scores[shared.model_dump_json(), row.model] = Score(row, shared, miou, *bounds)
    return sorted(scores.values(), key=lambda score: (str(score.protocol), rows.index(score.row)))


def by_protocol(scores: Sequence[Score]) -> list[list[Score]]:
    groups: list[list[Score]] = []
    for score in scores:
        if group := next((each for each in groups if each[0].protocol.comparable(score.protocol)), None):
            group.append(score)
        else:
            groups.append([score])
    return groups


def accuracy_csv(scores: Sequence[Score]) -> str:
    header = [
        "protocol",
        "fingerprint",
        "model",
        "miou",
        "low",
        "high",
        "forward_images_per_second",
        "size_mib",
    ]
    return Table(
        header,
        (
            [
                *(score.protocol, score.protocol.fingerprint, score.row.model),
                *(score.miou, score.low, score.high),
                *(score.row.forward_images_per_second, score.row.size_mib),
            ]
            for score in scores
        ),
    ).csv()


def _conditions(row: Row) -> tuple[object, ...]:
    return row.batch_size, row.size, row.precision, row.mode
