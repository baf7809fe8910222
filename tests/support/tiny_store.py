"""The store in fixtures/store-v1, and the model that filled it.

Run as a script with a FOLDER, it makes such a store in the current format. Never edit an existing fixture.
"""

import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from click.testing import CliRunner
from torch import nn

from segrepro.adapters.base import TorchAdapter, pixel_loss
from segrepro.cli.main import main
from segrepro.protocols import Prediction

FIXTURE = Path(__file__).parents[1] / "fixtures" / "store-v1"
CATALOG = ("--catalog", FIXTURE / "catalog")


class Pixelwise(TorchAdapter):
    def __init__(self, classes, pretrained, width, notes_path):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(3, width, 1), nn.Tanh(), nn.Conv2d(width, classes, 1))

    def predict(self, images):
        return Prediction({"main": self.network(self.normalise(images))})

    def losses(self, batch):
        return {"pixel": pixel_loss(self.predict(batch.images).scores["main"], batch)}


def segrepro(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def make(folder):
    from segrepro.training.trainer import Trainer

    step = Trainer.step

    def stop_half_way(trainer, batch, number):
        if number == 6:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, batch, number)

    store = folder / "store"
    shared = (*CATALOG, "--store", store, "--set", "precision=float32")
    with TemporaryDirectory() as out, patch.object(sys, "argv", ["segrepro", "reproduce", "tiny"]):
        segrepro("reproduce", "tiny:table1", *shared, "--seeds", 2, "--out", out)
        with patch.object(Trainer, "step", stop_half_way):
            segrepro("reproduce", "tiny:table2", *shared, "--out", out, exit_code=130)
        segrepro("train", "pixelwise", "--dataset", "tiny", "--name", "my run", *shared)
        segrepro("report", "tiny", *CATALOG, "--store", store, "--out", out)
        shutil.copyfile(Path(out) / "results.csv", folder / "results.csv")
    segrepro("runs", "clean", "--store", store, "--yes")
    for local in [*store.rglob("*lock"), *store.rglob("log.txt")]:
        local.unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
