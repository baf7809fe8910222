"""Counts label maps where they are. From a GPU, only each image's distinct pairs come back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segrepro.metrics.counts import Pairs, pair_up
from segrepro.protocols import VOID


def pairs_of(truths: Sequence[Tensor], predictions: Sequence[Tensor], classes: int) -> list[Pairs]:
    if truths[0].is_cpu:
        return [
            pair_up(truth.numpy(), labels.numpy()) for truth, labels in zip(truths, predictions, strict=True)
        ]
    return pairs_on_device(truths, predictions, classes)


def pairs_on_device(truths: Sequence[Tensor], predictions: Sequence[Tensor], classes: int) -> list[Pairs]:
    ids = classes - VOID
    keys = [
        ((truth.long() + (image * ids - VOID)) * ids + (labels - VOID)).flatten()
        for image, (truth, labels) in enumerate(zip(truths, predictions, strict=True))
    ]
    runs, lengths = torch.cat(keys).unique_consecutive(return_counts=True)
    distinct, which = runs.unique(return_inverse=True)
    found, pixels = (
        torch.stack([distinct, torch.zeros_like(distinct).index_add_(0, which, lengths)]).cpu().numpy()
    )
    images, true, predicted = found // ids**2, found // ids % ids, found % ids
    owned = (images == image for image in range(len(truths)))
    return [Pairs(true[own] + VOID, predicted[own] + VOID, pixels[own]) for own in owned]


def present_in(truths: Sequence[Tensor], classes: int) -> Tensor:
    """(N, C): whether each image holds each class."""
    present = np.stack(
        [np.isin(np.arange(classes), pairs.truth) for pairs in pairs_of(truths, truths, classes)]
    )
    return torch.from_numpy(present).to(truths[0].device)
