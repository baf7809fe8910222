"""The three things that are timed, each as an iteration over one batch, made of the harness's own parts."""

import inspect
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from segrepro.catalog.definitions import EvaluationOptions, Recipe
from segrepro.evaluation.batches import Sample, batches
from segrepro.evaluation.predictor import Predictor
from segrepro.evaluation.tta import View
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import ForwardPasses
from segrepro.profiling.timing import Iteration
from segrepro.protocols import Proposer, Segmenter
from segrepro.readers.split import Split
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.loop import needs_objects
from segrepro.training.sampling import Sampler
from segrepro.training.trainer import ENDLESS, Trainer

DATA = "data"
"""The stage in which the model has nothing to work on."""

_ENTRY_POINTS = ("predict", "predict_knowing", "propose", "losses")
_ENDLESS = range(ENDLESS)


@dataclass(frozen=True)
class Workloads:
    model: Any
    classes: int
    split: Split
    batch_size: int
    size: tuple[int, int]
    hardware: Hardware

    def forward(self) -> Iteration:
        """The forward pass: from uint8 images on the device to scores at the network's resolution."""
        model, images, segments = self.model, self._images(), isinstance(self.model, Segmenter)
        present, forward_pass = self._every_class(len(images)), ForwardPasses(self.hardware)

        def iteration() -> Iterator[str]:
            with forward_pass(images.shape):
                if has_stages(model):
                    for image in images.split(1):
                        yield from model.stages(image)
                    return
                if self._oracle:
                    model.predict_knowing(images, present)
                elif segments:
                    model.predict(images)
                else:
                    model.propose(images)
            yield "model"

        return iteration

    @contextmanager
    def file_to_mask(self) -> Iterator[Iteration]:
        """Whole prediction: from files to masks in host memory, as the evaluator does it."""
        split, (height, width) = self.split, self.size
        options = EvaluationOptions(warp=self.size, oracle=self._oracle)
        predictor = Predictor(self.model, self.classes, options, self.hardware)

        def read(position: int) -> Sample:
            return Sample(position, split.ids[position % len(split)], split.image(position % len(split)))

        def iteration() -> Iterator[str]:
            # The evaluator cuts up a batch that would hold too many pixels.
            left = self.batch_size
            while left > 0:
                samples = next(stream)
                yield DATA
                scored = predictor(samples, self._every_class(len(samples)) if self._oracle else None)
                yield "model"
                for labels in scored.labels(scored.scores):
                    labels.cpu()
                yield "mask"
                left -= len(samples)

        stream: Any = batches(read, _ENDLESS, self.batch_size, self.batch_size * height * width, self.size)
        with closing(stream):
            yield iteration

    @contextmanager
    def training(
        self, recipe: Recipe, cache: Path, workers: int | None
    ) -> Iterator[tuple[Iteration, Trainer]]:
        """Whole steps, at a learning rate of 0: the same arithmetic, and every row times the same weights."""
        recipe = self.recipe_as_timed(recipe)
        decoded = Decoded(self.split, cache, objects=needs_objects(self.model, recipe))
        sampler = Sampler(decoded, np.arange(len(self.split)), recipe, seed=0)
        data = Batches(decoded, sampler, self.hardware.device, boxes=isinstance(self.model, Proposer))
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        modes = {layer: layer.training for layer in self.model.modules()}
        trainer, steps = Trainer(self.model, recipe, self.hardware, ENDLESS), count()

        def iteration() -> Iterator[str]:
            batch = next(stream)
            yield DATA
            trainer.step(batch, next(steps))
            yield "step"

        stream: Any = data.stream(_ENDLESS, workers)
        try:
            yield iteration, trainer
        finally:
            stream.close()
            self.model.zero_grad()
            for buffer, original in buffers:
                buffer.copy_(original)
            for layer, training in modes.items():
                layer.training = training

    def recipe_as_timed(self, recipe: Recipe) -> Recipe:
        shape = {"resize": self.size, "crop": None, "scales": (1.0,), "regions": "image"}
        return recipe.model_copy(update={"lr": 0.0, "batch_size": self.batch_size, **shape})

    @property
    def _oracle(self) -> bool:
        return bool(getattr(self.model, "oracle", False))

    def _every_class(self, images: int) -> Tensor:
        return torch.ones((images, self.classes), dtype=torch.bool, device=self.hardware.device)

    def _images(self) -> Tensor:
        photos = (self.split.image(index) for index in range(min(self.batch_size, len(self.split))))
        views = (View(torch.tensor(photo)[None].permute(0, 3, 1, 2), None) for photo in photos)
        distinct = torch.cat([view.resized(self.size).images for view in views]).to(self.hardware.device)
        repeated = distinct[torch.arange(self.batch_size) % len(distinct)]
        return repeated.contiguous(memory_format=torch.channels_last)


def has_stages(model: Any) -> bool:
    """Many networks call a list of their layers `stages`, which is something else."""
    return inspect.isgeneratorfunction(getattr(model, "stages", None))


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """Within this, the model runs through `torch.compile`. Of a composed model, each part does."""
    parts = list(model.children()) if has_stages(model) else [model]
    methods = [(part, name) for part in parts for name in _ENTRY_POINTS if hasattr(part, name)]
    torch.compiler.reset()
    for part, name in methods:
        setattr(part, name, torch.compile(getattr(part, name)))
    try:
        yield
    finally:
        for part, name in methods:
            delattr(part, name)
