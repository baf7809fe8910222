"""Training, from files to updated weights. Weights are random, which changes no step's cost."""

import importlib.util
import time
from contextlib import ExitStack

import pytest

from benchmarking import DEVICES, ON_CPU, SMALL, real_split, scenes, sized, write_pairs
from segrepro.catalog.catalog import Catalog
from segrepro.hardware import Hardware
from segrepro.training.compiled import WATCHED_STEPS
from training_race import Compiled, MMSegmentation, Ours, Race, Stock, apart

IMAGES = sized(32, 8)
DATASETS = {"sift-flow": ("SIFT-Flow", "train", 33, (256, 256)), "ade20k": ("ADE20K", "val", 150, (512, 683))}
HAS_MMSEG = importlib.util.find_spec("mmseg") is not None
NAMES = {Stock: "a stock loop", Compiled: "a stock loop, compiled", MMSegmentation: "mmsegmentation"}


@pytest.fixture
def race(versus, tmp_path):
    """`peers` gives each peer's name, its kind, whether it is tuned, and the target against it."""

    def run(work, peers, *, device, dataset, model, settings, form, repeats, precision="auto", **changes):
        title, split, classes, size = DATASETS[dataset]
        if real := real_split(dataset, split):
            pairs = ((real.image(index), real.labels(index)) for index in range(min(IMAGES, len(real))))
        else:
            pairs, title = scenes(IMAGES, size), f"generated {size[1]}×{size[0]} images of {classes} classes"
        recipe = Catalog().recipe(changes.pop("recipe", "holistic"), form).model_copy(update=changes)
        root = write_pairs(tmp_path, pairs, classes, "train")
        write_pairs(root, scenes(1, (8, 8)), classes)  # or a fifth of the others would become `val`
        entry = Race(root, model, settings, classes, recipe, device, repeats, precision)
        with ExitStack() as stack:
            ours = stack.enter_context(apart(Ours, entry))
            sides = {name: stack.enter_context(apart(kind, entry, tuned)) for name, kind, tuned, _ in peers}
            assert {side("parameter_count") for side in sides.values()} == {ours("parameter_count")}

            started = time.perf_counter()
            losses, flops = ours("first_steps")
            steps, side = len(losses) * repeats, recipe.crop or recipe.resize
            network = " on ".join([model, *filter(None, [settings.get("trunk")])])
            note = f"{network}, {title}, {f'{side[0]}²' if side else f'{len(losses)} scales'}, "
            note += f"batch {recipe.batch_size}" + f"; {steps} steps in a round" * (steps > 1)
            if device == "cuda" and not SMALL:
                for _ in range(WATCHED_STEPS // steps + 2):
                    ours()
                note += f"; after {time.perf_counter() - started:.0f} s of compiling and warming up"
            for name, kind, *_ in peers:
                first_loss = sides[name]()[0]
                assert kind is MMSegmentation or first_loss == pytest.approx(losses[0], rel=0.03)

            facts = {"device": device, "precision": precision, "flops": flops}
            versus(work, ours, sides, tuple(peer[-1] for peer in peers), 3, note, warmups=0, **facts)

    return run


def as_shipped_and_tuned(kind, device, targets):
    """The peer in float32 as it ships, and with mixed precision, channels last and a fused optimiser."""
    plain, tuned = (1, 1) if Hardware.choose(device).precision == "float32" else targets[device]
    return [(f"{NAMES[kind]} as it ships", kind, False, plain), (f"{NAMES[kind]}, tuned", kind, True, tuned)]


ON_VGG = {"float32": 2, "bfloat16": 1.5}, [Stock, Compiled]
ON_RESNET = {"float32": 1.7, "bfloat16": 1.7}, [Stock, Compiled, *[MMSegmentation] * HAS_MMSEG]
RESNET, NARROW = {"trunk": sized("resnet50", "resnet18")}, sized({}, {"width": 0.125})
SIDE = sized(256, 64)
HEADLINES = {
    "Light-DCNN": (
        *ON_VGG,
        "light-dcnn",
        "light-dcnn",
        NARROW | sized({}, {"input_size": 64}),
        sized(224, 64),
    ),
    "FCN-8s": (
        *ON_VGG,
        "fcn-8s",
        "fcn",
        NARROW | {"pad_input": False, "dropout": 0.0} | sized({}, {"fc_channels": 64}),
        SIDE,
    ),
    "FCN+": (*ON_RESNET, "fcn-plus", "holistic", RESNET, SIDE),
    "DilatedNet+": (*ON_RESNET, "dilatednet-plus", "holistic", RESNET, sized(192, 64)),
}
"""Each network's targets, peers, model, recipe, parameters, and the side of its samples.

Without dropout, whose masks would differ, the sides' first losses can be compared."""


@pytest.mark.parametrize("hardware", ON_CPU)
@pytest.mark.parametrize("network", HEADLINES)
def test_at_equal_precision(race, network, hardware):
    """Every layer trains. Compiling takes minutes, so a rehearsal leaves that peer out."""
    targets, kinds, model, recipe, settings, side = HEADLINES[network]
    kinds = [kind for kind in kinds if not (SMALL and kind is Compiled)]
    race(
        f"Training {network}",
        [(NAMES[kind], kind, True, targets[hardware.precision]) for kind in kinds],
        device="cpu",
        precision=hardware.precision,
        dataset="sift-flow",
        model=model,
        settings=settings,
        recipe=recipe,
        form="quick",
        repeats=1,
        batch_size=4,
        **{"resize" if model == "light-dcnn" else "crop": (side, side)},
    )


@pytest.mark.parametrize("device", DEVICES)
def test_one_image_a_step(race, device):
    # A GPU compiles each scale apart, and three show as much as seven.
    fewer = {"scales": sized((0.7, 1.0, 1.3), (0.25, 0.3))} if SMALL or device == "cuda" else {}
    race(
        "Training, batch 1, the paper's recipe",
        as_shipped_and_tuned(Stock, device, {"cpu": (2, 1), "cuda": (5, 3)}),
        device=device,
        dataset="sift-flow",
        model="holistic-fcn-plus",
        settings={"trunk": sized("resnet50", "narrow-resnet")},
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
    network = {"model": "holistic-fcn-plus", "settings": {"trunk": sized("resnet50", "narrow-resnet")}}
    peers = as_shipped_and_tuned(Stock, device, BATCHED_TARGETS)
    race("Training, batched", peers, device=device, **network, **BATCHED[device], **TINY)


@pytest.mark.skipif(not HAS_MMSEG, reason="needs mmsegmentation")
@pytest.mark.parametrize("device", DEVICES)
def test_batches_against_mmsegmentation(race, device):
    """A dilated ResNet and one 3×3 layer on both sides, with crops and flips alone."""
    smaller = {"batch_size": 4, "crop": (192, 192)} if device == "cpu" else {}
    race(
        "Training, batched, FCN at equal trunk and head",
        as_shipped_and_tuned(MMSegmentation, device, BATCHED_TARGETS),
        device=device,
        model="torchvision-fcn",
        settings=RESNET,
        scales=(1.0,),
        class_weight_power=0.0,
        **BATCHED[device] | {"dataset": "ade20k"} | smaller | TINY,
    )
