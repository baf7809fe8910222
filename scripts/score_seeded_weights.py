"""Prints the demo scores of a Holistic FCN+ whose weights are the same, bit for bit, on every machine.

Training works around a broken layer, and hides it in the seeds' spread. Fixed weights cannot.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from segrepro.adapters.support.build import build
from segrepro.adapters.support.weights import save_weights
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.models import specify
from segrepro.cli.main import main
from segrepro.readers.dataset import open_dataset

SEED = 2
"""Under this one, a filter that is dropped, inverted, shifted, summed or hardened moves pAcc by 10 points."""


def write(path: Path) -> None:
    catalog = Catalog()
    spec = specify(catalog, catalog.model("holistic-fcn-plus"), "demo")
    classes = open_dataset(catalog.dataset("demo"), None).classes
    model = build(spec, len(classes), pretrained=False)
    # RandomState's stream is frozen, whereas torch's may change with its version.
    random = np.random.RandomState(SEED)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            if weight.dim() > 1:
                reach = np.sqrt(6 / weight[0].numel())  # He's: the signal neither fades nor grows
                weight.copy_(torch.from_numpy(random.uniform(-reach, reach, weight.shape)))
            elif name.endswith("bias"):
                weight.zero_()
    save_weights(model, path, spec, classes)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        weights = Path(scratch, "holistic.safetensors")
        write(weights)
        options = "--dataset", "demo", "--set", "precision=float32", "--store", f"{scratch}/runs", "--json"
        main(["evaluate", str(weights), *options])
