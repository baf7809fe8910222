"""A shard is the part of an evaluation that one process made. Merged, shards are the whole of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from segrepro.errors import SegreproError
from segrepro.evaluation import label_sweep
from segrepro.evaluation.exhibits import packed
from segrepro.metrics.counts import Tally
from segrepro.scoring.fingerprint import fingerprinted
from segrepro.scoring.thumbnails import thumbnails_file
from segrepro.store.results import Evaluation, Protocol


@dataclass
class Shard:
    ids: tuple[str, ...]
    """Of the whole split, which the positions index."""
    classes: tuple[str, ...]
    colours: np.ndarray
    protocol: Protocol
    tally: Tally
    positions: list[int] = field(default_factory=list)
    label_logits: dict[int, np.ndarray] = field(default_factory=dict)
    sweep_counts: np.ndarray | None = None
    files: dict[str, bytes] = field(default_factory=dict)


def merge(shards: Sequence[Shard]) -> Evaluation:
    """The whole evaluation, from its shards in any order."""
    ids, classes = shards[0].ids, shards[0].classes
    positions = sorted(position for shard in shards for position in shard.positions)
    if positions != list(range(len(ids))):
        raise SegreproError(
            f"The shards hold {len(positions)} results for {len(set(positions))} of {len(ids)} images. "
            "Each image must be scored exactly once."
        )
    tally = sum((shard.tally for shard in shards[1:]), start=shards[0].tally)
    counts, arrays = tally.counts(), tally.arrays()
    if logits := {position: row for shard in shards for position, row in shard.label_logits.items()}:
        arrays["label_logits"] = np.stack([logits[position] for position in positions])
    if swept := [shard.sweep_counts for shard in shards if shard.sweep_counts is not None]:
        arrays |= {"sweep/counts": np.sum(swept, axis=0)} | label_sweep.axes(ids, np.asarray(counts["plain"]))
    files = packed({name: content for shard in shards for name, content in shard.files.items()})
    protocol = fingerprinted(shards[0].protocol, ids, counts.get("plain"))
    return Evaluation(
        ids, classes, protocol, counts, arrays, files | thumbnails_file(tally, shards[0].colours)
    )
