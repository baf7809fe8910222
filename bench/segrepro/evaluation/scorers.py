"""What each scorer keeps from the one forward pass. None of them calls the model."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
from torch import Tensor

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import unknown_name
from segrepro.evaluation import label_sweep
from segrepro.evaluation.exhibits import gallery_files, pictured, submission_file
from segrepro.evaluation.pairs import pairs_of
from segrepro.evaluation.predictor import Scored
from segrepro.evaluation.shards import Shard
from segrepro.metrics.counts import Pairs, Tally
from segrepro.readers.split import Split
from segrepro.scoring.extras import Extras
from segrepro.scoring.protocol import protocol_of

HEAD = "head:"
SCORERS = ("plain", "truth-filter", "crf", "sweep", "gallery")
_WITHOUT_TRUTH = ("plain", "crf", "gallery")


class Scorers:
    def __init__(
        self, names: Iterable[str], split: Split, options: EvaluationOptions, thumbnails: bool
    ) -> None:
        asked, classes = list(dict.fromkeys(["plain", *names])), split.dataset.classes
        for name in asked:
            if name not in SCORERS and not name.startswith(HEAD):
                raise unknown_name("scorer", name, [*SCORERS, f"{HEAD}NAME"])
        self.names = [name for name in asked if split.labelled or name in _WITHOUT_TRUTH]
        self.heads = [name.removeprefix(HEAD) for name in self.names if name.startswith(HEAD)]
        self.shard = Shard(
            split.ids, classes, split.dataset.colours, protocol_of(split, options), Tally(len(classes))
        )
        self._split, self._options, self._pictured = split, options, pictured(split, self.names)
        self._extras = Extras(options.boundary, options.hd95, thumbnails)
        self._removals = label_sweep.removals(split.ids) if "sweep" in self.names else np.empty(0)

    def add(self, scored: Scored, truths: Sequence[Tensor], present: Tensor | None) -> None:
        """Score one batch. `present` is the truth's (N, C) classes, which truth-filter and sweep need.

        Nothing is kept until the device has done all its work, so a batch that does not fit can be halved.
        """
        shard, positions = self.shard, [sample.position for sample in scored.samples]
        names = [name for name in self.names if name not in ("sweep", "gallery")]
        maps = {name: self._labels(name, scored, present) for name in names}
        pairs = {name: pairs_of(truths, maps[name], len(shard.classes)) if truths else [] for name in names}
        rows = None if scored.label_logits is None else scored.label_logits.float().cpu().numpy().copy()
        if "sweep" in self.names and present is not None:
            earlier = 0 if shard.sweep_counts is None else shard.sweep_counts
            shard.sweep_counts = self._swept(scored, truths, present.cpu().numpy()) + earlier
        shard.positions += positions
        if rows is not None:
            shard.label_logits.update(zip(positions, rows, strict=True))
        for name in names:
            self._keep(name, scored, maps[name], pairs[name])

    def _labels(self, name: str, scored: Scored, present: Tensor | None) -> list[Tensor]:
        if name.startswith(HEAD):
            return scored.labels(scored.heads[name.removeprefix(HEAD)])
        if name == "crf" and not self._options.crf:
            return scored.labels(scored.refined(scored.scores))
        return scored.labels(scored.scores, present if name == "truth-filter" else None)

    def _keep(self, name: str, scored: Scored, maps: list[Tensor], pairs: list[Pairs]) -> None:
        shard, classes = self.shard, len(self.shard.classes)
        for sample, own in zip(scored.samples, pairs, strict=False):
            shard.tally.add(sample.position, own, name)
        for sample, labels in zip(scored.samples, maps, strict=True):
            position, truth = sample.position, sample.truth
            if truth is None:
                shard.files |= submission_file(name, self._split, position, labels.cpu().numpy())
            elif name == "plain" and any(self._extras):
                shard.tally.keep(
                    position, self._extras.measure(truth, labels.cpu().numpy(), classes, sample.image)
                )
            if name == "plain" and position in self._pictured:
                shard.files |= gallery_files(self._split, position, labels.cpu().numpy())

    def _swept(self, scored: Scored, truths: Sequence[Tensor], present: np.ndarray) -> np.ndarray:
        grids = (
            label_sweep.image_grid(scored, index, truths[index], present[index])[
                self._removals[sample.position]
            ]
            for index, sample in enumerate(scored.samples)
        )
        return reduce(np.add, grids)
