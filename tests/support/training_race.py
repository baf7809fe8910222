"""Four ways from image files to updated weights: ours, a stock loop, the same compiled, and mmsegmentation's.

Each runs in a process of its own, so that none gains from another's caches or allocator settings.
"""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarking import peer_autocast
from catalog_models import build_model
from peers import in_stock_layers
from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD
from segrepro.catalog.definitions import Recipe
from segrepro.hardware import Hardware
from segrepro.networks.holistic import holistic_filter, patch_loss, patch_targets
from segrepro.networks.layers import Scorer
from segrepro.protocols import VOID
from segrepro.training.arithmetic import flop_counter
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Sampler
from segrepro.training.trainer import Trainer
from user_folders import opened

LONG_RUN = 100_000
"""The steps that our trainer is told to expect: about a paper's."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "timm", "torch._dynamo", "segrepro.training.loop"])
_side = None


@dataclass(frozen=True)
class Race:
    root: Path
    model: str
    settings: dict
    classes: int
    recipe: Recipe
    device: str
    repeats: int
    """A round is one step at each of the recipe's scales, this many times over."""
    precision: str = "auto"

    @property
    def loaders(self):
        """On a CPU, a loading process would only take a core from the network."""
        return 0 if self.device == "cpu" else 8

    def network(self):
        model = build_model(self.model, "paper", self.classes, **self.settings)
        for layer in model.modules():
            if isinstance(layer, Scorer):
                nn.init.normal_(layer.weight, std=0.05)  # At zero, no gradient would reach the trunk.
        return model

    def sampled(self):
        """The decoded images, their sampler, and steps that between them have each size once."""
        decoded = Decoded(opened(self.root).split("train"), self.root / "cache", objects=False)
        sampler = Sampler(decoded, np.arange(len(decoded.sizes)), self.recipe, seed=0)
        by_size = {sampler.crop or sampler.draws(step)[0].size: step for step in range(200)}
        return decoded, sampler, list(by_size.values())


def process():
    return ProcessPoolExecutor(1, _context)


@contextmanager
def apart(kind, *arguments):
    """Build a side in a new process. Yields a function that calls one of its methods there."""
    with process() as pool:
        pool.submit(_build, kind, *arguments).result()
        try:
            yield lambda method="round": pool.submit(_call, method).result()
        finally:
            pool.submit(_build, object).result()  # ends the side's loading processes


def _build(kind, *arguments):
    global _side
    _side = kind(*arguments)


def _call(method):
    return getattr(_side, method)()


class Side:
    def __init__(self, race):
        self.race = race
        self.decoded, self.sampler, self.steps = race.sampled()

    def round(self):
        """Each step's loss. Reading them waits for the device."""
        return torch.stack([self.step() for _ in self.steps * self.race.repeats]).tolist()

    def parameter_count(self):
        return sum(weight.numel() for weight in self.model.parameters())


class Ours(Side):
    def __init__(self, race):
        super().__init__(race)
        hardware = Hardware.choose(race.device, race.precision)
        self.model, self.numbers = race.network(), count()
        self.trainer = Trainer(self.model, race.recipe, hardware, LONG_RUN)
        self.stream = Batches(self.decoded, self.sampler, hardware.device, boxes=False).stream(
            cycle(self.steps)
        )
        # A real run decodes each image once in all its epochs, so a round decodes that share afresh.
        images = len(self.steps) * race.repeats * race.recipe.batch_size
        self.share = opened(race.root).split("train").take(range(math.ceil(images / race.recipe.epochs)))

    def step(self):
        return self.trainer.step(next(self.stream), next(self.numbers))

    def round(self):
        Decoded(self.share, self.race.root / "cache" / "again", objects=False).path.unlink()
        return super().round()

    def first_steps(self):
        """Their losses, and the FLOPs of a round."""
        losses = [self.step().item() for _ in self.steps]
        with flop_counter() as counter:  # Under it the fast path steps aside, so these steps warm nothing up.
            for _ in self.steps:
                self.step()
        return losses, counter.get_total_flops() * self.race.repeats


class Peer(Side):
    """As it ships, or `tuned`: our precision, channels last and a fused optimiser."""

    def __init__(self, race, tuned):
        super().__init__(race)
        self.hardware = Hardware.choose(race.device, race.precision if tuned else "float32")
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.tuned = tuned
        torch.backends.cudnn.benchmark = True

    def prepare(self, model, dataset, order, collate=None):
        recipe, workers = self.race.recipe, self.race.loaders
        self.model = model.to(self.hardware.device, memory_format=self.layout).train()
        options = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": self.tuned or None}
        if recipe.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(model.parameters(), momentum=recipe.momentum, **options)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), **options)
        loader = DataLoader(
            dataset,
            recipe.batch_size,
            sampler=cycle(order),
            collate_fn=collate,
            num_workers=workers,
            pin_memory=bool(workers),
            multiprocessing_context="fork" if workers else None,
        )
        self.batches = iter(loader)

    def step(self):
        with peer_autocast(self.hardware):
            loss = self.loss(next(self.batches))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class _Files:
    """Decodes and augments with Pillow. An index is one of our sampler's draws, so the work is the same."""

    def __init__(self, root, crop):
        self.root, self.crop = root, crop

    def __getitem__(self, draw):
        def read(folder, suffix, resample, fill):
            image = Image.open(self.root / folder / "train" / f"{draw.image:05}.{suffix}")
            image = image.crop((draw.left, draw.top, draw.left + draw.width, draw.top + draw.height))
            image = image.resize(draw.size[::-1], resample)
            padded = Image.new(image.mode, (self.crop or draw.size)[::-1], fill)
            padded.paste(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draw.flip else image)
            return torch.from_numpy(np.array(padded))

        photo = read("images", "jpg", Image.Resampling.BILINEAR, (116,) * 3)
        return photo.permute(2, 0, 1), read("masks", "png", Image.Resampling.NEAREST, 255)


class Stock(Peer):
    """Our network in stock layers. It borrows our filter and patch targets, which only helps it."""

    def __init__(self, race, tuned):
        super().__init__(race, tuned)
        draws = [draw for step in self.steps for draw in self.sampler.draws(step)]
        self.prepare(in_stock_layers(race.network()), _Files(race.root, self.sampler.crop), draws)
        for trunk in self.model.trunks():
            trunk.train(not race.recipe.freeze_norm)
        weights = self.sampler.class_weights()
        self.weights = None if weights is None else torch.from_numpy(weights).to(race.device)

    def loss(self, batch):
        images, labels = (part.to(self.race.device, non_blocking=True) for part in batch)
        return self.objective(images, labels.long().masked_fill(labels == 255, VOID))

    def objective(self, images, labels):
        def pixel_loss(scores):
            scores = F.interpolate(scores, labels.shape[1:], mode="bilinear")
            return F.cross_entropy(scores, labels, self.weights, ignore_index=VOID)

        model = self.model
        images = ((images - model.pixel_mean) / model.pixel_std).contiguous(memory_format=self.layout)
        outputs = model.network(images)
        if isinstance(outputs, dict):  # Light-DCNN's heads
            return sum(map(pixel_loss, outputs.values()))
        if not hasattr(model, "patch_network"):
            return pixel_loss(outputs[0] if isinstance(outputs, tuple) else outputs)
        patches = model.patch_network(outputs[1])
        targets = patch_targets(labels, model.classes, model.patch_stride, model.patch_size)
        filtered = holistic_filter(outputs[0], patches.amax((2, 3)))
        return pixel_loss(filtered) + model.patch_weight * patch_loss(patches, targets)


class Compiled(Stock):
    """The network and its loss as one graph of torch.compile."""

    def __init__(self, race, tuned):
        super().__init__(race, tuned)
        self.objective = torch.compile(self.objective, dynamic=False)


class MMSegmentation(Peer):
    """Its own data pipeline, FCN and loss, without the hooks and logging of its runner."""

    def __init__(self, race, tuned):
        super().__init__(race, tuned)
        sys.modules["mmcv._ext"] = MagicMock(__spec__=MagicMock())  # compiled operators that FCN never calls
        from mmengine.dataset import pseudo_collate
        from mmseg.registry import DATASETS, MODELS
        from mmseg.utils import register_all_modules

        register_all_modules()
        crop, depth = self.sampler.crop, int(race.settings["trunk"].removeprefix("resnet"))
        statistics = {"mean": [255 * v for v in IMAGENET_MEAN], "std": [255 * v for v in IMAGENET_STD]}
        width, norm = 2048 if depth >= 50 else 512, {"type": "BN"}
        backbone = {"type": "ResNet", "depth": depth, "norm_cfg": norm}
        head = {"type": "FCNHead", "in_channels": width, "in_index": 3, "num_classes": race.classes}
        head |= {"num_convs": 1, "concat_input": False}
        if race.model == "torchvision-fcn":
            head |= {"channels": width // 4, "norm_cfg": norm}
        else:
            head |= {"channels": 512, "dilation": 2, "dropout_ratio": 0}
        if race.model == "fcn-plus":
            head["type"] = _register_summed_heads(MODELS)
        else:
            backbone |= {"dilations": (1, 1, 2, 4), "strides": (1, 2, 1, 1), "contract_dilation": True}
        model = {
            "type": "EncoderDecoder",
            "data_preprocessor": dict(type="SegDataPreProcessor", size=crop, bgr_to_rgb=True, **statistics),
            "backbone": backbone,
            "decode_head": head,
        }
        files = {
            "type": "BaseSegDataset",
            "data_root": str(race.root),
            "data_prefix": {"img_path": "images/train", "seg_map_path": "masks/train"},
            "pipeline": [
                {"type": "LoadImageFromFile"},
                {"type": "LoadAnnotations"},
                {"type": "RandomCrop", "crop_size": crop},
                {"type": "RandomFlip", "prob": 0.5},
                {"type": "PackSegInputs"},
            ],
        }
        dataset = DATASETS.build(files)
        self.prepare(MODELS.build(model), dataset, range(len(dataset)), pseudo_collate)
        self.model.data_preprocessor.to(self.hardware.device)

    def loss(self, batch):
        batch = self.model.data_preprocessor(batch, True)
        images = batch["inputs"].contiguous(memory_format=self.layout)
        return self.model.parse_losses(self.model(images, batch["data_samples"], mode="loss"))[0]


def _register_summed_heads(registry):
    """mmsegmentation has no FCN+. This makes it from three of its FCN heads, and returns its name."""
    from mmseg.models import FCNHead

    @registry.register_module()
    class SummedHeads(FCNHead):
        def __init__(self, in_channels, in_index, **options):
            super().__init__(in_channels=in_channels, in_index=in_index, **options)
            self.finer = nn.ModuleList(
                FCNHead(in_channels=in_channels >> back, in_index=in_index - back, **options)
                for back in (1, 2)
            )

        def forward(self, maps):
            scores = super().forward(maps)
            for head in self.finer:
                scores = F.interpolate(scores, scale_factor=2, mode="bilinear") + head(maps)
            return scores

    return SummedHeads.__name__
