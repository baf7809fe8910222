"""Scores as an image's true label set loses true classes and gains false ones (Hu et al., Appendix B)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from segrepro.evaluation.pairs import pairs_of
from segrepro.evaluation.predictor import Scored
from segrepro.files import digest
from segrepro.metrics.labels import mean_share
from segrepro.metrics.scores import TRUE

MOST = 10
REMOVED = np.array([0, 0.2, 0.4, 0.6, 0.8, *range(1, MOST + 1)])
ADDED = np.arange(MOST + 1)


def removals(ids: Sequence[str]) -> np.ndarray:
    """(images, R): how many labels each image loses in each setting. A fraction is a share of images."""
    ranks = np.argsort(np.argsort([digest(["share", image_id]) for image_id in ids], kind="stable"))
    shares = (ranks[:, None] + 0.5) / len(ids)
    return np.floor(REMOVED).astype(int) + (shares < REMOVED % 1)


def label_orders(image_id: str, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order in which the image's true classes are removed, and that in which the others are added."""
    order = np.random.default_rng(int(digest(image_id), 16)).permutation(len(present))
    return order[present[order]], order[~present[order]]


def image_grid(scored: Scored, index: int, truth: Tensor, present: np.ndarray) -> np.ndarray:
    """The (removed, added, 3, C) counts of one image of a batch, for 0 to MOST of each."""
    from segrepro.kernels.sweep import sweep_counts

    sample, scores = scored.samples[index], scored.scores[index]
    removal, addition = label_orders(sample.id, present)
    if sample.size == scored.view.size:
        return sweep_counts(scores, truth.cpu().numpy(), removal, addition, MOST)

    # The kernel labels at the truth's size, and a warped image is labelled at another.
    alone = replace(scored, samples=[sample])

    @cache
    def cell(removed: int, added: int) -> np.ndarray:
        allowed = np.isin(np.arange(len(present)), [*removal[removed:], *addition[:added]])
        labels = alone.labels(scores[None], torch.tensor(allowed[None], device=scores.device))
        return pairs_of([truth], labels, len(present))[0].counts(len(present))

    steps = range(MOST + 1)
    return np.array([[cell(min(r, len(removal)), min(a, len(addition))) for a in steps] for r in steps])


def axes(ids: Sequence[str], counts: np.ndarray) -> dict[str, np.ndarray]:
    """The settings, and the mean precision and recall of the label sets in each, in percent."""
    true = (counts[:, TRUE] > 0).sum(axis=1)
    kept = np.maximum(true - removals(ids).T, 0)[:, None]
    false = np.minimum(ADDED[:, None], counts.shape[-1] - true)
    return {
        "sweep/removed": REMOVED.copy(),
        "sweep/added": ADDED.copy(),
        "sweep/precision": mean_share(kept, kept + false),
        "sweep/recall": mean_share(kept, true).repeat(len(ADDED), axis=1),
    }
