"""Runs the demo with the luck of training taken out, so that any CPU gives the same numbers.

Rounding differs between processors, and a whole training amplifies that into many points. So each run
trains in float32 for a few steps only, while its losses still agree everywhere, and then takes committed
weights, which every later job scores, proposes with or starts from.
"""

import csv
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from segrepro.catalog.definitions import Recipe
from segrepro.cli.main import main
from segrepro.errors import InputError
from segrepro.files import digest
from segrepro.hardware import Hardware
from segrepro.readers.split import Split
from segrepro.store.results import Training
from segrepro.store.store import Store
from segrepro.table import Table
from segrepro.training.loop import train

WEIGHTS = Path(__file__).parents[1] / ".ci" / "weights"
SHORTENED = 20
"""A schedule is compressed by this factor, and not cut short, so that its warm-up and decay are covered."""

_QUANTUM = 0.4  # of a filter's root mean square, which compresses a weight to under four bits
_GATED_COLUMNS = (
    *("paper", "table", "dataset", "row", "column", "measured", "status"),
    *("profile", "protocol", "device", "run", "weights", "arithmetic"),
)


def run(targets: Sequence[str] = (), *, may_train: bool = False) -> tuple[str, dict[str, list[float]]]:
    """The text of a results.csv without its times, and the losses of each training, by its job's label.

    With `may_train`, a network that has no committed weights is trained in full, and they are written.
    """

    def train_briefly(model: nn.Module, split: Split, recipe: Recipe, hardware: Hardware, **rest: Any) -> Any:
        path = weights_path(model)
        if not path.exists():
            if not may_train:
                raise InputError(f"No {path.name}: its tensors are new. Run scripts/accept-demo-baseline.")
            with torch.random.fork_rng([]):
                train(twin := deepcopy(model), split, recipe, hardware, **rest)
            rest["checkpoint"].unlink(missing_ok=True)
            save_quantised(twin, path)
        steps = max(2, recipe.total_steps(len(split)) // SHORTENED)
        training = train(model, split, recipe.model_copy(update={"steps": steps}), hardware, **rest)
        load_quantised(model, path)
        return training

    with TemporaryDirectory() as scratch, patch("segrepro.execution.work.train", train_briefly):
        places = "--store", f"{scratch}/runs", "--out", scratch
        options = "--profile", "demo", "--device", "cpu", "--set", "precision=float32"
        with redirect_stdout(io.StringIO()):
            main(["reproduce", *targets, *places, *options], standalone_mode=False)
        losses = {
            record.label: [round(point.loss, 5) for point in Training.model_validate(record.result).curve]
            for record in Store(Path(scratch, "runs")).records()
            if record.kind == "train" and "curve" in record.result
        }
        with Path(scratch, "results.csv").open(encoding="utf-8", newline="") as file:
            cells = [row for row in csv.DictReader(file) if row["run"] and "hours" not in row["column"]]
    lines = ([cell[name] for name in _GATED_COLUMNS] for cell in cells)
    return Table(_GATED_COLUMNS, lines).csv(), dict(sorted(losses.items()))


def weights_path(model: nn.Module) -> Path:
    """Runs that train the same tensors share a file, which keeps the repository small."""
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    return WEIGHTS / f"{type(model).__name__}-{digest(shapes)[:8]}.npz"


def save_quantised(model: nn.Module, path: Path) -> None:
    """Each filter as small integers, and a step to multiply them by. Other tensors stay as they are."""
    integers, rest = [], []
    for _, tensor in sorted(model.state_dict().items()):
        if tensor.dim() > 1:
            filters = tensor.flatten(1)
            step = _QUANTUM * filters.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
            integers.append((filters / step).round().clamp(-127, 127).flatten().to(torch.int8))
            tensor = step
        rest.append(tensor.flatten().float())
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, integers=torch.cat(integers).numpy(), rest=torch.cat(rest).numpy())


def load_quantised(model: nn.Module, path: Path) -> None:
    with np.load(path) as stored:
        integers, rest = torch.from_numpy(stored["integers"]), torch.from_numpy(stored["rest"])
    for _, tensor in sorted(model.state_dict().items()):
        count = len(tensor) if tensor.dim() > 1 else tensor.numel()
        values, rest = rest[:count], rest[count:]
        if tensor.dim() > 1:
            values, integers = (
                values[:, None] * integers[: tensor.numel()].view(count, -1),
                integers[tensor.numel() :],
            )
        tensor.copy_(values.view(tensor.shape))
