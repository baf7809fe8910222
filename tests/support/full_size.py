"""Takes full-size training steps of the shipped recipes on a GPU, and counts memory, launches and waits.

Usage: full_size.py [--all | FILE]. On the simulator, with no values, it adds new recipes to the table of
budgets in docs/gpu.md, or with --all measures every one again. Given a FILE, it writes the table there.
"""

import math
import os
import re
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch

from segrepro.adapters.support.build import build
from segrepro.catalog.catalog import Catalog
from segrepro.catalog.definitions import RunDefinition
from segrepro.catalog.runs import Resolver
from segrepro.hardware import Hardware
from segrepro.kernels.forms import triton_works
from segrepro.out_of_memory import OutOfMemoryError, advising
from segrepro.protocols import CHANNELS, Proposer
from segrepro.store.features import FeatureCache
from segrepro.table import Table
from segrepro.training.batches import Batches
from segrepro.training.loop import sampling_recipe
from segrepro.training.sampling import Sampler
from segrepro.training.trainer import Trainer

DOCS = Path(__file__).parents[2] / "docs" / "gpu.md"
HEADER = ("Profile", "Run", "Batch", "Classes", "GiB", "Launches")
SIMULATED = "SIMULATED_NAME" in os.environ
LARGE_IMAGES = {"ade20k": (1024, 1368), "nyudv2": (480, 640), "sift-flow": (256, 256)}
PASCAL_IMAGE = (500, 500)

_TABLE = re.compile(r"^\| *Profile *\| *Run *\|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Case:
    """A model and recipe, on images of one size."""

    model: object
    recipe: object
    classes: int
    size: tuple[int, int]


@dataclass(frozen=True)
class Cost:
    shape: tuple[int, int, int]
    """Of a batch's labels."""
    gib: float
    """The most that torch had reserved."""
    launches: int | None
    waits: int | None


def shipped_runs(profile):
    """Each paper's runs, and then each model as `train MODEL --dataset ade20k` takes it."""
    catalog = Catalog()
    for paper in map(catalog.paper, catalog.paper_sources):
        resolver = Resolver(catalog, paper, profile)
        yield from ((f"{paper.name}:{name}", resolver.named(name)) for name in paper.runs)
    for name in catalog.model_files:
        dataset = "nyudv2" if catalog.model(name).modality != "rgb" else "ade20k"
        yield name, Resolver(catalog, None, profile).resolve(name, RunDefinition(model=name, dataset=dataset))


def shipped_cases():
    """By (profile, run). A run whose step is the same in `fast` and `paper` is under "both"."""
    fast, paper = _heaviest("fast"), _heaviest("paper")
    same = {name for name in fast.keys() & paper.keys() if _step_of(fast[name]) == _step_of(paper[name])}
    return {
        **{("fast", name): case for name, case in fast.items() if name not in same},
        **{("paper", name): case for name, case in paper.items() if name not in same},
        **{("both", name): case for name, case in paper.items() if name in same},
    }


def _heaviest(profile):
    """Of the runs that share a network and its kind of batch, the paper's one that needs most."""
    heaviest = {}
    for name, run in shipped_runs(profile):
        if recipe := run.recipe:
            case = Case(
                run.model, recipe, len(run.dataset.classes), LARGE_IMAGES.get(run.dataset.name, PASCAL_IMAGE)
            )
            demand = ":" in name, math.prod(recipe.crop or recipe.resize or case.size), case.classes
            kind = _step_of(case)[0]
            if kind not in heaviest or demand > heaviest[kind][0]:
                heaviest[kind] = demand, name, case
    return {name: case for _, name, case in heaviest.values()}


def _step_of(case):
    """Its kind, and its size."""
    model, recipe = case.model, case.recipe
    batch = recipe.batch_size, recipe.optimizer, recipe.freeze_norm, recipe.cache_features
    return (model.adapter, repr(model.parameters), batch), recipe.crop or (recipe.resize, recipe.scales)


@contextmanager
def no_values():
    """The trial of Triton needs them, so it comes first."""
    triton_works(torch.device("cuda"))
    with sys.modules["simulated_state"].without_values() if SIMULATED else nullcontext():
        yield


def empty_model(spec, classes):
    with torch.device("meta"):
        model = build(spec, classes, pretrained=False)
    return model.to_empty(device="cuda")


def batches_of(case, model, hardware, folder):
    """The real sampler and batches, over one blank image that holds one object, at the largest scale."""
    channels, (height, width) = CHANNELS[case.model.modality], case.size
    pixels, box = np.zeros((height, width, channels + 3), np.uint8), np.float32([[0, 0, width, height]])
    pixels.tofile(folder / "pixels")
    decoded = SimpleNamespace(
        path=folder / "pixels",
        offsets=np.array([0, pixels.nbytes]),
        sizes=np.array([case.size]),
        class_pixels=np.array([[0, 0, 1]]),
        boxes=lambda _: box,
        classes=case.classes,
        channels=channels,
        label_bytes=1,
    )
    recipe = case.recipe.model_copy(update={"scales": (max(case.recipe.scales),), "region_max_aspect": 9})
    sampler = Sampler(decoded, np.array([0]), sampling_recipe(model, recipe, decoded), 0, [box])
    caches = [FeatureCache(folder)] * 2 if recipe.cache_features else []
    if caches:
        image = torch.zeros(1, channels, *sampler.draws(0)[0].size, dtype=torch.uint8, device="cuda")
        with torch.no_grad(), hardware.autocast():
            shapes = [(*maps.shape[2:], maps.shape[1]) for maps in model.frozen_features(image)]
        caches[0].append([("blank", [np.zeros(shape, np.float16) for shape in shapes])])
    return Batches(decoded, sampler, hardware.device, boxes=isinstance(model, Proposer), features=caches)


def step_cost(case, hardware):
    """As one job. The first step allocates the optimiser's state, so the second is the one counted."""
    with no_values(), TemporaryDirectory() as folder, advising(hardware, "a step", ""), hardware.occupied():
        torch.cuda.reset_peak_memory_stats()
        return _second_step(case, hardware, Path(folder))


def _second_step(case, hardware, folder):
    model = hardware.place(empty_model(case.model, case.classes))
    stream = batches_of(case, model, hardware, folder).stream(range(2), workers=0)
    trainer = Trainer(model, case.recipe, hardware, steps=9)
    trainer.step(next(stream), 0)
    state = sys.modules["simulated_state"].state if SIMULATED else None
    before = state and (state.launches, state.waits)
    trainer.step(batch := next(stream), 1)
    counts = (state.launches - before[0], state.waits - before[1]) if state else (None, None)
    return Cost(tuple(batch.labels.shape), torch.cuda.max_memory_reserved() / 2**30, *counts)


def documented_rows():
    lines = _TABLE.search(DOCS.read_text(encoding="utf-8"))[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {(row[0], row[1]): row for row in rows}


def budgets():
    """The documented (GiB, launches) of each (profile, run)."""
    return {key: (float(row[4]), int(row[5])) for key, row in documented_rows().items()}


def measured_row(key, case):
    try:
        cost = step_cost(case, Hardware.choose("cuda"))
    except OutOfMemoryError:
        return *key, case.recipe.batch_size, case.classes, "out of memory", None
    return *key, "×".join(map(str, cost.shape)), case.classes, f"{cost.gib:.1f}", cost.launches


def main(argument=None):
    to_docs = argument in (None, "--all")
    if to_docs and not SIMULATED:
        sys.exit(__doc__)
    kept = {} if argument else documented_rows()
    rows = [kept.get(key) or measured_row(key, case) for key, case in shipped_cases().items()]
    table = re.sub(r"-{4,}", "---", re.sub(r" +", " ", Table(HEADER, rows).markdown())).strip() + "\n"
    if to_docs:
        DOCS.write_text(_TABLE.sub(lambda _: table, DOCS.read_text(encoding="utf-8")), encoding="utf-8")
    else:
        Path(argument).write_text(table, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
