"""A few small images on disk and a network that trains in milliseconds."""

import numpy as np
import torch
from torch import nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.catalog.catalog import Catalog
from segrepro.protocols import Prediction
from segrepro.readers.dataset import open_dataset
from user_folders import save, write

SIZES = [(12, 16), (16, 12), (14, 14)]


def make_dataset(root, images=10, classes=3):
    """Each pixel's red is 100 × its class, its green 10 × its row and its blue 10 × its column."""
    random = np.random.default_rng(0)
    for number in range(images + 3):
        height, width = SIZES[number % len(SIZES)]
        ids = np.zeros((height, width), np.uint8)
        top, left = random.integers(1, 6, 2)
        ids[top : top + 6, left : left + 4] = 1 if number else classes - 1
        rows, columns = np.indices(ids.shape)
        photo = (10 * np.dstack([10 * ids, rows, columns])).astype(np.uint8)
        ids[-1, -1] = 255
        name = f"{'train' if number < images else 'val'}/{number:03}.png"
        save(root / "images" / name, photo)
        save(root / "masks" / name, ids)
    write(root / "classes.txt", "background\n" + "".join(f"thing{n}\n" for n in range(1, classes)))
    return root


def open_split(root, name="train"):
    return open_dataset(Catalog().dataset(str(root)), None).split(name)


class Small(TorchAdapter):
    """It has normalisation, dropout and a 3×3 kernel, each of which a careless resume would disturb."""

    def __init__(self, classes=3, pretrained=False):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(6, classes, 3, padding=1))

    def trunks(self):
        return [self.trunk]

    def predict(self, images):
        return Prediction({"main": self.head(self.trunk(self.normalise(images)))})

    def losses(self, batch):
        return {"pixel": pixel_loss(self.predict(batch.images).scores["main"], batch)}


def seeded(kind=Small):
    torch.manual_seed(0)
    return kind()
