"""What each scorer keeps from the one forward pass."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import unknown_name
from segrepro.evaluation import label_sweep
from segrepro.evaluation.batches import Sample
from segrepro.evaluation.exhibits import GALLERY_IMAGES, gallery_files, submission_file
from segrepro.evaluation.pairs import pairs_of, present_in
from segrepro.evaluation.predictor import Predictor, Scored
from segrepro.metrics.counts import Tally
from segrepro.readers.split import Split
from segrepro.scoring.protocol import evenly_spaced

HEAD = "head:"
SCORERS = ("plain", "truth-filter", "crf", "sweep", "gallery")
_WITHOUT_TRUTH = ("plain", "crf", "gallery")


class Scorers:
    def __init__(self, names: Iterable[str], split: Split, options: EvaluationOptions) -> None:
        asked = list(dict.fromkeys(["plain", *names]))
        for name in asked:
            if name not in SCORERS and not name.startswith(HEAD):
                raise unknown_name("scorer", name, [*SCORERS, f"{HEAD}NAME"])
        self.names = [name for name in asked if split.labelled or name in _WITHOUT_TRUTH]
        self.heads = [name.removeprefix(HEAD) for name in self.names if name.startswith(HEAD)]
        self.pictured = evenly_spaced(len(split), GALLERY_IMAGES) if "gallery" in self.names else []
        self.files: dict[str, bytes] = {}
        self._split, self._options, self._classes = split, options, len(split.dataset.classes)
        self._tallies: dict[str, Tally] = {}
        self._boundaries: dict[int, np.ndarray] = {}
        self._label_logits: dict[int, np.ndarray] = {}
        self._removals = label_sweep.removals(split.ids) if "sweep" in self.names else np.empty(0)
        self._swept = np.zeros((), np.int64)

    def score(self, samples: Sequence[Sample], predictor: Predictor) -> None:
        truths = self._truths(samples, predictor.hardware.device)
        informed = self._options.oracle or {"truth-filter", "sweep"} & {*self.names}
        present = present_in(truths, self._classes) if informed else None
        scored = predictor(samples, present)
        if scored.label_logits is not None:
            rows = scored.label_logits.float().cpu().numpy().copy()
            self._label_logits.update(zip((sample.position for sample in samples), rows, strict=True))
        for name in self.names:
            if name == "sweep" and present is not None:
                self._sweep(scored, truths, present.cpu().numpy())
            elif name != "gallery":
                self._keep(name, samples, truths, self._labels(name, scored, present))

    def score_mask(self, sample: Sample, labels: np.ndarray) -> None:
        self._keep("plain", [sample], self._truths([sample], torch.device("cpu")), [torch.tensor(labels)])

    def counts(self) -> dict[str, np.ndarray]:
        counts = {name: tally.counts() for name, tally in self._tallies.items()}
        return counts | _in_order("boundary", self._boundaries)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = self._tallies["plain"].arrays() if self._tallies else {}
        swept = {"sweep/counts": self._swept} if self._swept.ndim else {}
        return arrays | swept | _in_order("label_logits", self._label_logits)

    def _truths(self, samples: Sequence[Sample], device: torch.device) -> list[Tensor]:
        truths = (sample.truth for sample in samples if sample.truth is not None)
        return [torch.tensor(np.ascontiguousarray(truth), device=device) for truth in truths]

    def _labels(self, name: str, scored: Scored, present: Tensor | None) -> list[Tensor]:
        if name.startswith(HEAD):
            return scored.labels(scored.heads[name.removeprefix(HEAD)])
        if name == "crf" and not self._options.crf:
            return scored.labels(scored.refined(scored.scores))
        return scored.labels(scored.scores, present if name == "truth-filter" else None)

    def _keep(self, name: str, samples: Sequence[Sample], truths: list[Tensor], maps: list[Tensor]) -> None:
        if self._split.labelled:
            if name not in self._tallies:
                self._tallies[name] = Tally(self._classes, confusion=name == "plain")
            for sample, pairs in zip(samples, pairs_of(truths, maps, self._classes), strict=True):
                self._tallies[name].add(sample.position, pairs)
        for sample, labels in zip(samples, maps, strict=True):
            if not self._split.labelled:
                self.files |= submission_file(name, self._split, sample.position, labels.cpu().numpy())
            if name == "plain":
                self._inspect(sample, labels)

    def _inspect(self, sample: Sample, labels: Tensor) -> None:
        position, truth = sample.position, sample.truth
        if self._options.boundary and truth is not None:
            from segrepro.metrics.boundary import boundary_counts

            self._boundaries[position] = boundary_counts(truth, labels.cpu().numpy(), self._classes)
        if position in self.pictured:
            colours = self._split.dataset.colours
            self.files |= gallery_files(position, sample.image, truth, labels.cpu().numpy(), colours)

    def _sweep(self, scored: Scored, truths: list[Tensor], present: np.ndarray) -> None:
        for index, sample in enumerate(scored.samples):
            grid = label_sweep.image_grid(scored, index, truths[index], present[index])
            self._swept = self._swept + grid[self._removals[sample.position]]


def _in_order(name: str, rows: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.stack([rows[position] for position in sorted(rows)])} if rows else {}
