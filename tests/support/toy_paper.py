"""A paper that runs in a second, with a model that meets a mishap on request.

TOY_MISHAP is `RUN PHASE COUNT ACTION`: the COUNT-th `step` or `prediction` of that run's model in a process
raises (`raise`), sends itself a signal (`SIGTERM`), or leaves a file and waits until it is gone (`pause`).
"""

import os
import signal
import time
from collections import Counter
from pathlib import Path

from torch import nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.protocols import Prediction
from small_training import make_dataset
from user_folders import write

STEPS = 6

_MODEL = """
adapter = "toy_paper:Toy"
recipe = "toy"
parameters = { run = "", dropout = 0.2 }
"""
_PAPER = f"""
[recipes.toy]
lr = 0.02
batch_size = 3
steps = {STEPS}
validations = 2
holdout = 2
weight_average = 0.5
class_weight_power = 0.5
select = "best"

[runs.first]
model = "toy"
dataset = "few"
set = {{ run = "first", precision = "float32" }}

[runs.second]
model = "toy"
dataset = "few"
start_from = "first"
set = {{ run = "second", precision = "float32" }}

[runs.apart]
model = "toy"
dataset = "few"
set = {{ run = "apart", seed = 1, precision = "float32" }}

[tables.1]
rows = [{{ label = "First", run = "first" }}, {{ label = "Second", run = "second" }}]

[tables.2]
rows = [{{ label = "Apart", run = "apart" }}]
"""


def make_catalog(root):
    make_dataset(root / "data")
    write(root / "datasets" / "few.toml", 'reader = "auto"\nroot = "../data"')
    write(root / "models" / "toy.toml", _MODEL)
    write(root / "reproductions" / "toy" / "paper.toml", _PAPER)
    return root


class Toy(TorchAdapter):
    calls = Counter()

    def __init__(self, classes, pretrained, run, dropout):
        super().__init__()
        self.run = run
        self.trunk = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Conv2d(6, classes, 3, padding=1))
        self.unused = nn.Linear(1, 1)

    def trunks(self):
        return [self.trunk]

    def predict(self, images):
        self.reach("prediction")
        return Prediction({"main": self._scores(images)})

    def losses(self, batch):
        self.reach("step")
        scores = self._scores(batch.images)
        return {"pixel": pixel_loss(scores, batch), "each image": 0.1 * scores.float().square().mean()}

    def _scores(self, images):
        return self.head(self.trunk(self.normalise(images)))

    def reach(self, phase):
        self.calls[self.run, phase] += 1
        where, _, action = os.environ.get("TOY_MISHAP", "").rpartition(" ")
        if where != f"{self.run} {phase} {self.calls[self.run, phase]}":
            return
        if action == "raise":
            raise RuntimeError("the toy broke")
        if action == "pause":
            marker = Path("paused")
            marker.touch()
            while marker.exists():
                time.sleep(0.02)
        else:
            signal.raise_signal(signal.Signals[action])
