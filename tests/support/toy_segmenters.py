"""Tiny models for the evaluator's tests, and the same evaluation in stock torch."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.evaluation.evaluator import evaluate_split
from segrepro.hardware import Hardware
from segrepro.protocols import Prediction
from segrepro.readers.io.palette import palette
from slow_scores import blocks, slow_counts
from user_folders import opened, save, write

CLASSES = 6
CPU = Hardware.choose("cpu", "float32")
COLOURS = palette(CLASSES)


def painted_split(root, sizes):
    """Noisy pictures of their own masks, each of which lacks some classes."""
    generator = np.random.default_rng(0)
    for index, size in enumerate(sizes):
        ids = blocks(generator, size, generator.choice(CLASSES, 1 + index % 4, replace=False), side=6)
        noise = blocks(generator, (size[0], size[1] * 3), 140, side=1).reshape(*size, 3)
        save(root / "images" / "val" / f"{index:02}.png", (COLOURS[ids] * 0.7 + noise).astype(np.uint8))
        ids[:2, :3] = 255
        save(root / "masks" / "val" / f"{index:02}.png", ids.astype(np.uint8))
    write(root / "classes.txt", "\n".join(f"class {c}" for c in range(CLASSES)))
    return opened(root).split("val")


class NearestColour(nn.Module):
    """Scores each class by its colour's distance from the mean of each cell."""

    def __init__(self, stride=2):
        super().__init__()
        self.stride, self.batches = stride, []
        self.register_buffer("colours", torch.tensor(COLOURS).float()[None, :, :, None, None])

    def logits(self, images):
        cells = F.avg_pool2d(images.float(), self.stride)[:, None]
        return -((cells - 70 - 0.7 * self.colours) ** 2).sum(dim=2) / 3000

    def predict(self, images):
        assert images.dtype == torch.uint8 and not self.training and torch.is_inference_mode_enabled()
        self.batches.append(tuple(images.shape))
        logits = self.logits(images)
        return Prediction({"fine": logits, "coarse": F.avg_pool2d(logits, 2)}, logits.amax(dim=(2, 3)) + 0.1)


def evaluated(model, split, scorers=("plain",), folder=None, proposals=None, **options):
    options = EvaluationOptions(**options)
    evaluation = evaluate_split(
        model, split, options, CPU, scorers=scorers, folder=folder, proposals=proposals
    )
    if folder:
        evaluation.save(folder)
    return evaluation


def resized(scores, size):
    return F.interpolate(scores, tuple(size), mode="bilinear")


def stock_counts(split, label):
    """(images, 3, C), where `label(image, index)` gives the labels of one (1, 3, H, W) image."""
    images = (torch.tensor(split.image(i)).permute(2, 0, 1)[None] for i in range(len(split)))
    return np.stack(
        [slow_counts(split.labels(i), label(image, i), CLASSES) for i, image in enumerate(images)]
    )
