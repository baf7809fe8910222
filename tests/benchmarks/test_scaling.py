"""Every command and Python entry point on one input and on ten times as much; and start-up times.

Each case prepares an input of size `n` in a folder, and returns the call to measure. Commands run inside
this process, because the seconds that imports take would hide how the work itself grows.
"""

import hashlib
import json
import math
import shutil
import subprocess
import sys
import time
import zipfile
from functools import partial

import numpy as np
import pytest
import torch

import segrepro
from benchmarking import SMALL, command, peak_mib, scenes, sized, write_pairs
from catalog_models import build_model
from gate_files import as_csv, cell
from segrepro.cli.main import COMMANDS, main
from segrepro.store.results import Evaluation, Protocol
from toy_paper import make_catalog
from user_folders import write

GROWTH = sized(10, 2)
TOLERATED = 15
"""The larger input no longer fits the processor's caches. Anything quadratic would show near 100."""
UNRESOLVED_SECONDS, UNRESOLVED_MIB = 0.01, 4
CLASSES, SIZE = 12, (120, 160)
CASES = {}


def case(name, n, unit):
    def register(prepare):
        CASES[name] = prepare, n, unit
        return prepare

    return register


def dataset(folder, n, split="val"):
    return write_pairs(folder / "data", scenes(n, SIZE), CLASSES, split)


@case("score", 50, "pairs")
def _(folder, n):
    masks = dataset(folder, n) / "masks/val"
    return partial(command, "score", masks, masks, "--classes", CLASSES)


@case("score --boundary --hd95 --out", 20, "pairs")
def _(folder, n):
    root = dataset(folder, n)
    options = ["--boundary", "--hd95", "--images", root / "images/val", "--out", folder / "out"]
    return partial(command, "score", root / "masks/val", root / "masks/val", "--classes", CLASSES, *options)


@case("train", 20, "images")
def training(folder, n):
    one_epoch = ["--set", "steps=1", "--set", "epochs=1", "--set", "validations=1", "--device", "cpu"]
    # Upside down, so that no image that is scored has been trained on.
    pairs = ((image[::-1], labels[::-1]) for image, labels in scenes(n, SIZE))
    root = write_pairs(folder / "data", pairs, CLASSES, "train")
    data = ["--dataset", root, "--store", folder / "runs", "--profile", "demo"]
    return partial(command, "train", "holistic-fcn-plus", *data, *one_epoch, "--json")


@case("train --set loss=dice+focal+lovasz+ohem", 10, "images")
def _(folder, n):
    return partial(training(folder, n), "--set", "loss=dice+focal+lovasz+ohem")


def weights(folder):
    return json.loads(training(folder / "trained", 8)())["weights"]


@case("evaluate", 20, "images")
def _(folder, n):
    data = ["--dataset", dataset(folder, n), "--store", folder / "runs"]
    return partial(command, "evaluate", weights(folder), *data, "--device", "cpu")


@case("predict", 10, "images")
def _(folder, n):
    images = dataset(folder, n) / "images/val"
    return partial(command, "predict", weights(folder), images, "--out", folder / "out", "--device", "cpu")


@case("rank", 20, "images")
def _(folder, n):
    data = ["--dataset", dataset(folder, n, "train"), "--store", folder / "runs", "--profile", "demo"]
    write_pairs(folder / "data", ((image[::-1], labels[::-1]) for image, labels in scenes(n, SIZE)), CLASSES)
    return partial(command, "rank", "narrow-resnet", *data, "--set", "epochs=1", "--device", "cpu")


@case("segrepro.load", 1, "calls")
def _(folder, n):
    path = weights(folder)
    return lambda: [segrepro.load(path).class_names for _ in range(n)]


@case("export", 1, "files")
def _(folder, n):
    path = weights(folder)
    return lambda: [command("export", path, "--to", folder / f"{index}.safetensors") for index in range(n)]


@case("compare", 500, "images")
def _(folder, n):
    protocol = Protocol(dataset="d", split="val", average="union", images=n, classes=150)
    for seed, name in enumerate("ab"):
        counts = np.random.default_rng(seed).integers(500, 1000, (n, 3, 150))
        counts[:, 0], counts[:, 2] = counts[:, 0] - 500, 750
        ids, classes = (tuple(map(str, range(count))) for count in (n, 150))
        Evaluation(ids, classes, protocol, {"plain": counts}, {}).save(folder / name)
    return partial(command, "compare", folder / "a", folder / "b")


@case("profile", 2, "images a batch")
def _(folder, n):
    conditions = ["--profile", "demo", "--size", 96, "--batch-size", n, "--seconds", 0.01, "--device", "cpu"]
    return partial(
        command, "profile", "fcn-plus", *conditions, "--store", folder / "runs", "--out", folder / "out"
    )


@case("check", 300, "cells")
def _(folder, n):
    results = write(folder / "results.csv", as_csv([cell(50, 51, 52, row=f"row {row}") for row in range(n)]))
    return partial(command, "check", results, "--baseline", write(folder / "old.csv", results.read_text()))


def toy(folder):
    return ["toy:table2", "--catalog", make_catalog(folder / "catalog"), "--store", folder / "runs"]


@case("plan", 20, "seeds")
def _(folder, n):
    return partial(command, "plan", *toy(folder), "--seeds", n, "--device", "cpu")


@case("reproduce", 2, "seeds")
def reproducing(folder, n):
    return partial(
        command, "reproduce", *toy(folder), "--seeds", n, "--out", folder / "out", "--device", "cpu"
    )


def filled_store(folder, n):
    """The options that name a store of `n` seeds, which the cases of one size share."""
    shared = folder.parents[1] / f"store-{n}"
    if not shared.exists():
        reproducing(shared, n)()
    return ["--catalog", shared / "catalog", "--store", shared / "runs"]


@case("report", 2, "seeds")
def _(folder, n):
    return partial(command, "report", "toy:table2", *filled_store(folder, n), "--out", folder / "out")


@case("runs list", 2, "seeds")
def _(folder, n):
    return partial(command, "runs", "list", *filled_store(folder, n))


@case("runs show", 2, "seeds")
def _(folder, n):
    return partial(command, "runs", "show", "apart", *filled_store(folder, n))


@case("runs forget", 2, "seeds")
def _(folder, n):
    store = shutil.copytree(filled_store(folder, n)[-1], folder / "runs")
    return partial(command, "runs", "forget", "apart", "--store", store)


@case("runs clean", 2, "seeds")
def _(folder, n):
    return partial(command, "runs", "clean", *filled_store(folder, n)[2:])


@case("runs export", 2, "seeds")
def exporting(folder, n):
    return partial(
        command, "runs", "export", "--weights", "--to", folder / "runs.zip", *filled_store(folder, n)
    )


@case("runs import", 2, "seeds")
def _(folder, n):
    exporting(folder, n)()
    return partial(command, "runs", "import", folder / "runs.zip", "--store", folder / "runs")


@case("models list", 30, "models")
def _(folder, n):
    for number in range(n):
        write(folder / f"models/toy{number}.toml", 'adapter = "toy_paper:Toy"\nrecipe = ""')
    return partial(command, "models", "list", "--catalog", folder)


@case("models verify", 20, "classes")
def _(folder, n):
    return partial(
        command, "models", "verify", "fcn-plus", "--profile", "demo", "--classes", n, "--device", "cpu"
    )


@case("data list", 10, "datasets")
def _(folder, n):
    dataset(folder, 4)
    for number in range(n):
        write(folder / f"datasets/own{number}.toml", 'reader = "auto"\nroot = "../data"')
    return partial(command, "data", "list", "--catalog", folder)


@case("data check", 30, "images")
def _(folder, n):
    return partial(command, "data", "check", dataset(folder, n))


@case("data fetch", 30, "images from an archive")
def _(folder, n):
    root, archive = dataset(folder, n), folder / "own.zip"
    with zipfile.ZipFile(archive, "w") as packed:
        for path in root.glob("*/val/*"):
            kind = "images" if path.suffix == ".jpg" else "annotations"
            packed.write(path, f"ADEChallengeData2016/{kind}/validation/{path.name}")
    definition = f"""
        reader = "ade20k"
        splits = {{ val = {n} }}
        classes = {[f"class {number}" for number in range(CLASSES)]}
        [[archives]]
        filename = "own.zip"
        urls = []
        checksum = "sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
        size_bytes = {archive.stat().st_size}
    """
    places = ["--archive", archive, "--data", folder / "fetched"]
    return partial(command, "data", "fetch", write(folder / "own.toml", definition), *places)


@case("segrepro.score", 300, "pairs")
def _(folder, n):
    masks = [labels for _, labels in scenes(3, (375, 500))] * (n // 3 + 1)
    return partial(segrepro.score, masks[:n], masks[1 : n + 1], classes=CLASSES)


@case("segrepro.Metric", 100, "updates")
def _(folder, n):
    masks, metric = [labels for _, labels in scenes(2, (375, 500))], segrepro.Metric(CLASSES)
    return lambda: ([metric.update(*masks) for _ in range(n)], metric.compute())


@case("segrepro.evaluate", 20, "images")
def _(folder, n):
    return partial(
        segrepro.evaluate, build_model("fcn-plus", classes=CLASSES), dataset(folder, n), device="cpu"
    )


@case("segrepro.profile", 2, "images a batch")
def _(folder, n):
    return partial(
        segrepro.profile, build_model("fcn-plus"), size=96, batch_size=n, seconds=0.01, device="cpu"
    )


def scores(thousands, classes, stride=1):
    """Smooth scores for a square image of so many thousand pixels, and its side."""
    side = math.isqrt(1000 * thousands)
    coarse = torch.randn(
        1, classes, side // 32 + 2, side // 32 + 2, generator=torch.Generator().manual_seed(0)
    )
    return torch.nn.functional.interpolate(coarse, side // stride, mode="bilinear"), side


@case("segrepro.upsample_argmax", 1000, "thousand pixels")
def _(folder, n):
    cells, side = scores(n, 150, stride=8)
    return partial(segrepro.upsample_argmax, cells, (side, side))


@case("segrepro.dense_crf", 100, "thousand pixels")
def _(folder, n):
    cells, side = scores(n, 21)
    return partial(segrepro.dense_crf, next(scenes(1, (side, side)))[0], cells[0].softmax(0).numpy())


@case("segrepro.holistic_filter", 60, "thousand pixels")
def _(folder, n):
    return partial(segrepro.holistic_filter, scores(n, 150)[0], torch.randn(1, 150))


def test_every_command_and_entry_point_has_a_case():
    names = {f"segrepro.{name}" for name in segrepro.__all__ if name != "InputError"}
    for name in COMMANDS:
        group = getattr(main.get_command(None, name), "commands", None)
        names |= {f"{name} {inner}" for inner in group} if group else {name}
    # A command is a call of the function with its name, so its case times both.
    assert (
        names - {f"segrepro.{name}" for name in COMMANDS} <= {name.split(" --")[0] for name in CASES} <= names
    )


@pytest.mark.parametrize("name", CASES)
def test_time_and_memory_grow_no_faster_than_the_work(benchmark, record, tmp_path, name):
    prepare, n, unit = CASES[name]
    n = sized(n, max(1, n // 10))

    def measure(label, size):
        (tmp_path / label).mkdir()
        call, seconds = prepare(tmp_path / label, size), []

        def work():
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)

        added_mib = peak_mib(work)
        return seconds[0], added_mib

    # At the larger size, or that alone would pay for memory that a virtual machine has never touched.
    measure("warm", n * GROWTH)
    seconds, mib = measure("small", n)
    more_seconds, more_mib = benchmark.pedantic(measure, ("large", n * GROWTH), rounds=1)
    record(
        f"{name}, from {n:,} to {GROWTH * n:,} {unit}",
        measured=f"{seconds:.2f} to {more_seconds:.2f} s, {mib:,.0f} to {more_mib:,.0f} MiB",
        limit=f"under {TOLERATED}× each",
    )
    assert SMALL or more_seconds < TOLERATED * max(seconds, UNRESOLVED_SECONDS)
    assert SMALL or more_mib < TOLERATED * max(mib, UNRESOLVED_MIB)


def whole_command(*arguments):
    words = [sys.executable, "-m", "segrepro", *map(str, arguments)]
    return partial(subprocess.run, words, check=True, capture_output=True)


def test_help(timed):
    timed("segrepro --help", whole_command("--help"), 0.3, rounds=5)


@pytest.mark.parametrize("target", ["holistic:table6", pytest.param("", marks=pytest.mark.long, id="all")])
def test_a_second_reproduce(timed, tmp_path, target):
    arguments = ["reproduce", *target.split(), "--store", tmp_path / "runs", "--out", tmp_path / "out"]
    arguments += ["--set", "max_steps=1", "--device", "cpu"]
    command(*arguments)
    timed(
        f"A second reproduce of {target or 'both papers'}", whole_command(*arguments), 3, note="demo profile"
    )
