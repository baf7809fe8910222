"""Training, from files to updated weights. Weights are random, which changes no step's cost."""

import importlib.util
import time
from contextlib import ExitStack

import pytest

from benchmarking import DEVICES, SMALL, real_split, scenes, sized, write_pairs
from segrepro.catalog.catalog import Catalog
from segrepro.hardware import Hardware
from segrepro.training.compiled import WATCHED_STEPS
from training_race import MMSegmentation, Ours, Race, Stock, apart

IMAGES = sized(32, 8)
DATASETS = {"sift-flow": ("SIFT-Flow", "train", 33, (256, 256)), "ade20k": ("ADE20K", "val", 150, (512, 683))}


@pytest.fixture
def race(versus, tmp_path):
    def run(work, peer, targets, *, device, dataset, model, trunk, form, repeats, **changes):
        title, split, classes, size = DATASETS[dataset]
        if real := real_split(dataset, split):
            pairs = ((real.image(index), real.labels(index)) for index in range(min(IMAGES, len(real))))
        else:
            pairs, title = scenes(IMAGES, size), f"generated {size[1]}×{size[0]} images of {classes} classes"
        recipe = Catalog().recipe("holistic", form).model_copy(update=changes)
        entry = Race(
            write_pairs(tmp_path, pairs, classes, "train"), model, trunk, classes, recipe, device, repeats
        )
        with ExitStack() as stack:
            sides = [(Ours, entry), (peer, entry, False), (peer, entry, True)]
            ours, *peers = (stack.enter_context(apart(*side)) for side in sides)
            assert ours("parameter_count") == peers[0]("parameter_count")

            started = time.perf_counter()
            losses, flops = ours("first_steps")
            steps = len(losses) * repeats
            shape = "{}² crops".format(*recipe.crop) if recipe.crop else f"{len(losses)} scales"
            note = (
                f"{model} on {trunk}, {title}, {shape}, batch {recipe.batch_size}; steps in a round: {steps}"
            )
            if device == "cuda" and not SMALL:
                for _ in range(WATCHED_STEPS // steps + 2):
                    ours()
                note += f"; after {time.perf_counter() - started:.0f} s of compiling and warming up"
            for side in peers:
                first_loss = side()[0]
                assert peer is not Stock or first_loss == pytest.approx(losses[0], rel=0.03)

            name = "a stock loop" if peer is Stock else "mmsegmentation"
            named = dict(zip((f"{name}, float32", f"{name}, mixed precision"), peers, strict=True))
            if Hardware.choose(device).precision == "float32":
                targets = {device: (1, 1)}
            versus(work, ours, named, targets[device], 3, note, warmups=0, device=device, flops=flops)

    return run


@pytest.mark.parametrize("device", DEVICES)
def test_one_image_a_step(race, device):
    # A GPU compiles each scale apart, and three show as much as seven.
    fewer = {"scales": sized((0.7, 1.0, 1.3), (0.25, 0.3))} if SMALL or device == "cuda" else {}
    race(
        "Training, batch 1, the paper's recipe",
        Stock,
        {"cpu": (2, 1), "cuda": (5, 3)},
        device=device,
        dataset="sift-flow",
        model="holistic-fcn-plus",
        trunk=sized("resnet50", "narrow-resnet"),
        form="paper",
        repeats=sized(20, 1) if device == "cuda" else 1,
        **fewer,
    )


BATCHED = {
    "cpu": {"dataset": "sift-flow", "form": "quick", "repeats": 1},
    "cuda": {"dataset": "ade20k", "form": "fast", "repeats": sized(30, 1)},
}
BATCHED_TARGETS = {"cpu": (2, 1), "cuda": (3, 2)}
TINY = sized({}, {"batch_size": 2, "crop": (64, 64)})


@pytest.mark.parametrize("device", DEVICES)
def test_batches(race, device):
    network = {"model": "holistic-fcn-plus", "trunk": sized("resnet50", "narrow-resnet")}
    race("Training, batched", Stock, BATCHED_TARGETS, device=device, **network, **BATCHED[device], **TINY)


@pytest.mark.skipif(not importlib.util.find_spec("mmseg"), reason="needs mmsegmentation")
@pytest.mark.parametrize("device", DEVICES)
def test_batches_against_mmsegmentation(race, device):
    """A dilated ResNet and one 3×3 layer on both sides, with crops and flips alone."""
    smaller = {"batch_size": 4, "crop": (192, 192)} if device == "cpu" else {}
    race(
        "Training, batched, FCN at equal trunk and head",
        MMSegmentation,
        BATCHED_TARGETS,
        device=device,
        model="torchvision-fcn",
        trunk=sized("resnet50", "resnet18"),
        scales=(1.0,),
        class_weight_power=0.0,
        **BATCHED[device] | {"dataset": "ade20k"} | smaller | TINY,
    )
