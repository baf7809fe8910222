"""OA-Seg: segment an image's object proposals one by one, then merge them (Wang et al., 2.3)."""

from collections.abc import Generator
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from segrepro.adapters.support.merging import MERGE_RULES, Box, merge_size
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.resize import warp
from segrepro.errors import InputError
from segrepro.protocols import Prediction, Proposer, Segmenter

PAPER_CROP_SIZE = 224


class RegionAdapter(nn.Module):
    """Joins any Proposer and any Segmenter into a segmenter of proposed regions.

    top: how many proposals to segment, of those whose sides are at least `min_region_side` pixels.
    merge: "mean" averages probabilities, the whole image's among them (OA-Seg). "max" takes the highest
    raw score, and sees the whole image only when it has no proposals (DeconvNet).
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        proposer: Any,
        segmenter: Any,
        top: NonNegativeInt = 20,
        min_region_side: NonNegativeFloat = 0,
        merge: Literal["mean", "max"] = "mean",
    ) -> None:
        super().__init__()
        if not isinstance(proposer, Proposer):
            raise InputError('The part "proposer" has no propose(images). Name a model such as "opn".')
        if not isinstance(segmenter, Segmenter):
            raise InputError('The part "segmenter" has no predict(images). Name one such as "light-dcnn".')
        self.proposer, self.segmenter = proposer, segmenter
        self.top, self.min_region_side, self.merge = top, min_region_side, merge
        self.crop_size: int = getattr(segmenter, "input_size", PAPER_CROP_SIZE)
        self.settings: dict[str, Any] = getattr(proposer, "settings", {}) | getattr(segmenter, "settings", {})

    def predict(self, images: Tensor) -> Prediction:
        # One image at a time, so that only its crops' scores are ever held.
        return _joined([_drained(self.stages(image)) for image in images.split(1)])

    def predict_regions(self, images: Tensor, boxes: list[Tensor]) -> Prediction:
        pairs = zip(images.split(1), boxes, strict=True)
        return _joined([_drained(self.stages(image, [proposals])) for image, proposals in pairs])

    def stages(self, images: Tensor, boxes: list[Tensor] | None = None) -> Generator[str, None, Prediction]:
        """Yield each stage's name as it finishes, so that a profiler can time it."""
        if boxes is None:
            boxes = self.proposer.propose(images)
            yield "propose"
        height, width = images.shape[-2:]
        regions = [self._regions(proposals, height, width) for proposals in boxes]
        crops = [self._crops(image, own) for image, own in zip(images.split(1), regions, strict=True)]
        yield "crop"
        scores = [next(iter(self.segmenter.predict(batch).scores.values())) for batch in crops]
        yield "segment"
        size = merge_size(height, width, classes=scores[0].shape[1])
        merged = [
            MERGE_RULES[self.merge](own_scores, own, (height, width), size)
            for own_scores, own in zip(scores, regions, strict=True)
        ]
        yield "merge"
        return _joined([Prediction({"merged": image_scores}) for image_scores in merged])

    def _regions(self, proposals: Tensor, height: int, width: int) -> list[Box]:
        boxes = proposals.detach().float().cpu().numpy().reshape(-1, 4)
        boxes = boxes.round().clip(0, [width, height, width, height])
        large = (boxes[:, 2:] - boxes[:, :2] >= max(self.min_region_side, 1)).all(axis=1)
        regions = [Box(*box) for box in boxes[large][: self.top].astype(np.int64).tolist()]
        if self.merge == "mean" or not regions:
            regions.append(Box(0, 0, width, height))
        return regions

    def _crops(self, image: Tensor, regions: list[Box]) -> Tensor:
        size = (self.crop_size, self.crop_size)
        return torch.cat([warp(region.of(image), size) for region in regions])


def _drained(stages: Generator[str, None, Prediction]) -> Prediction:
    while True:
        try:
            next(stages)
        except StopIteration as finished:
            return finished.value


def _joined(predictions: list[Prediction]) -> Prediction:
    if len(predictions) == 1:
        return predictions[0]
    return Prediction({"merged": torch.cat([prediction.scores["merged"] for prediction in predictions])})
