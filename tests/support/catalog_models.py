"""Catalog models with random weights, and batches to try them on."""

import torch

from segrepro.adapters.support.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.models import specify
from segrepro.catalog.settings import Settings
from segrepro.networks.layers import Scorer
from segrepro.protocols import CHANNELS, VOID, Batch

CLASSES = 5


def build_model(name, profile="demo", classes=CLASSES, pretrained=False, **settings):
    catalog = Catalog()
    torch.manual_seed(0)
    return build(
        specify(catalog, catalog.model(name), profile, Settings.parse(settings)),
        classes,
        pretrained=pretrained,
    )


def with_random_scorers(model):
    """Scorers start at zero, which would hide every layer before them."""
    generator = torch.Generator().manual_seed(1)
    for layer in model.modules():
        if isinstance(layer, Scorer):
            layer.weight.data.uniform_(-0.5, 0.5, generator=generator)
    return model


def random_batch(name, size=(64, 64), images=2):
    generator = torch.Generator().manual_seed(2)
    channels = CHANNELS[Catalog().model(name).modality]
    pixels = torch.randint(256, (images, channels, *size), dtype=torch.uint8, generator=generator)
    blocks = torch.randint(VOID, CLASSES, (images, *(side // 24 + 1 for side in size)), generator=generator)
    labels = blocks.repeat_interleave(24, 1).repeat_interleave(24, 2)[:, : size[0], : size[1]]
    return Batch(pixels, labels.to(torch.int16).contiguous())
