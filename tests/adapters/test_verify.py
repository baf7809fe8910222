import pytest

from outside_models import CPU, built, define, spec_of
from segrepro.adapters.support.verify import verify
from user_folders import write

SOUND = """
import torch
from torch import nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.protocols import Prediction


class Mine(TorchAdapter):
    def __init__(self, classes, pretrained):
        super().__init__()
        self.network = nn.Conv2d(3, classes, 1)
        self.class_names = [str(index) for index in range(classes)]
        self.gain = 1

    def predict(self, images):
        scores = self.gain * self.network(self.normalise(images))
        return Prediction({"main": scores})

    def losses(self, batch):
        loss = pixel_loss(self.network(self.normalise(batch.images)), batch)
        return {"pixel": loss}

    ids = ["only"]

    def mask(self, image_id):
        return [[0, 1]]
"""
SCORES, LOSS = '"main": scores', '"pixel": loss'
FAULTS = [
    ("protocol", "return [[0, 1]]", "return [[0, 1]]\n\ndel Mine.predict, Mine.mask"),
    ("shapes", SCORES, '"main": scores[:, :2]'),
    ("shapes", 'Prediction({"main": scores})', "scores"),
    ("shapes", "scores})", "scores}, scores.mean((1, 2, 3)))"),
    ("class names", "range(classes)", "range(classes + 1)"),
    ("stored masks", "[[0, 1]]", "[[0.5, 1]]"),
    ("losses backpropagate", LOSS, '"pixel": loss.detach()'),
    ("losses backpropagate", LOSS, '"pixel": 0 * loss'),
    ("losses backpropagate", LOSS, '"pixel": loss[None]'),
    ("losses fall", LOSS, '"pixel": 2 * loss.detach() - loss'),
    ("all-void batch", LOSS, '"pixel": loss / (batch.labels >= 0).float().mean()'),
    ("finite scores", SCORES, '"main": scores / images.float().std((1, 2, 3), keepdim=True)'),
    ("logits, not probabilities", SCORES, '"main": scores.softmax(1)'),
    ("odd sizes", SCORES, '"main": nn.PixelShuffle(2)(nn.PixelUnshuffle(2)(scores))'),
    ("tiny sizes", SCORES, '"main": nn.MaxPool2d(8)(scores)'),
    ("batch independence", SCORES, '"main": scores - scores.mean()'),
    (
        "input left unchanged",
        "        return Prediction",
        "        images.clamp_(max=99)\n        return Prediction",
    ),
    ("input left unchanged", "        loss = ", "        batch.labels.clamp_(min=0)\n        loss = "),
    ("determinism", SCORES, '"main": nn.functional.dropout(scores)'),
    ("weights round trip", "self.gain = 1", "self.gain = 1 + torch.rand(())"),
]


def statuses(folder, code):
    write(folder / "mine.py", code)
    toml = define(folder, 'adapter = "mine:Mine"\nparameters.code_path = "mine.py"')
    return {check.name: check.status for check in verify(built(toml), spec_of(toml), 3, CPU)}


def test_a_sound_adapter_passes_every_check_and_each_check_has_a_fault_below(tmp_path):
    assert statuses(tmp_path, SOUND) == {name: "ok" for name, _, _ in FAULTS}


@pytest.mark.parametrize(("check", "old", "new"), FAULTS)
def test_each_check_catches_its_fault(tmp_path, check, old, new):
    assert old in SOUND
    assert statuses(tmp_path, SOUND.replace(old, new))[check] == "FAILED"
