"""Helpers for testing the adapters of other libraries' models."""

import json
import os

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional as F

from segrepro.adapters.support.build import build
from segrepro.adapters.support.verify import verify
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.models import specify
from segrepro.catalog.settings import Settings
from segrepro.cli.main import main
from segrepro.hardware import Hardware
from segrepro.kernels.argmax import upsample_argmax
from user_folders import write

CPU = Hardware.choose("cpu", "float32")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(height=45, width=70, seed=0):
    """(1, 3, H, W) uint8 blobs, so that even a random network labels them in several ways."""
    coarse = torch.rand(1, 3, 5, 6, generator=torch.Generator().manual_seed(seed))
    return (255 * F.interpolate(coarse, (height, width), mode="bicubic").clamp(0, 1)).to(torch.uint8)


def as_array(images):
    return np.ascontiguousarray(images[0].permute(1, 2, 0).numpy())


def normalised(images, mean=MEAN, std=STD):
    return (images / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


@torch.no_grad()
def calibrated(network, run=None):
    """A random network whose batch norms have seen images: otherwise its maps fade to a constant."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    (run or network.train())(normalised(torch.cat([photo(64, 64, seed) for seed in range(3)])))
    return network.eval()


def define(folder, text, name="mine"):
    return write(folder / f"{name}.toml", text)


def spec_of(model, profile="demo", **settings):
    catalog = Catalog()
    return specify(catalog, catalog.model(str(model)), profile, Settings.parse(settings))


def built(model, classes=3, pretrained=True, profile="demo", **settings):
    torch.manual_seed(0)
    return build(spec_of(model, profile, **settings), classes, pretrained=pretrained)


@torch.no_grad()
def mask_of(adapter, images):
    """As the evaluator would label the image."""
    if isinstance(adapter, nn.Module):
        CPU.place(adapter).eval()
    return upsample_argmax(adapter.predict(images).scores["main"], images.shape[2:])[0].long()


def assert_same_mask(ours, theirs, agreement=0.999):
    assert theirs.flatten().bincount().max() < 0.95 * theirs.numel(), "a plain mask would prove nothing"
    agreed = (ours == theirs).float().mean()
    assert ours.shape == theirs.shape and agreed >= agreement, f"{agreed:.2%} of the pixels agree"


def failures(adapter, spec, classes=3):
    return [str(check) for check in verify(adapter, spec, classes, CPU) if check.status == "FAILED"]


def run(*arguments):
    """Training is in the demo profile, which downloads nothing, unless another is named."""
    if arguments[0] in ("train", "reproduce", "plan", "report") and "--profile" not in arguments:
        arguments = (*arguments, "--profile", "demo")
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def run_json(*arguments):
    finished = run(*arguments, "--json")
    assert finished.exit_code == 0, finished.stderr
    return json.loads(finished.stdout)


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)
