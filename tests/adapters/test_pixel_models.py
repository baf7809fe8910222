"""What the holistic models and the baselines on VGG-16 must all do."""

import pytest
import torch

from catalog_models import CLASSES, build_model, random_batch, with_random_scorers
from segrepro.catalog.catalog import Catalog
from segrepro.hardware import Hardware
from segrepro.networks.layers import Scorer
from segrepro.protocols import VOID, Batch

# (version, loss). If a loss moves, raise the version in models/ too, or stored results will be reused.
PINNED = {
    "fcn-plus": (1, 1.69845),
    "holistic-fcn-plus": (1, 3.41249),
    "dilatednet-plus": (1, 1.64179),
    "holistic-dilatednet-plus": (1, 3.26067),
    "fcn-32s": (1, 2.44993),
    "fcn-16s": (1, 4.09602),
    "fcn-8s": (1, 4.46415),
    "fcn-32s-rgbd": (1, 2.80815),
    "fcn-32s-hha": (1, 2.44993),
    "fcn-32s-rgb-hha": (1, 2.20594),
    "dilatednet": (1, 2.15810),
    "deeplab-largefov": (1, 2.49840),
}

pytestmark = pytest.mark.parametrize("name", PINNED)


def total_loss(model, batch):
    return sum(model.losses(batch).values())


def test_the_numbers_change_only_with_the_version(name):
    as_in_the_paper = {"head_norm": False} if name.endswith("-plus") else {}
    model = with_random_scorers(build_model(name, **as_in_the_paper))
    loss = total_loss(model, random_batch(name, (75, 100))).item()
    version, pinned = PINNED[name]
    assert (Catalog().model(name).version, loss) == (version, pytest.approx(pinned, rel=1e-4))


def test_the_published_form_runs_on_the_meta_device(name):
    images = random_batch(name, (375, 500), images=1).images.to("meta")
    with torch.device("meta"):
        model = build_model(name, "paper")
    stride = 32 if "32s" in name else 16 if "16s" in name else 8
    assert model.predict(images).scores["main"].shape == (1, CLASSES, -(-375 // stride), -(-500 // stride))


@pytest.mark.parametrize("size", [(1, 1), (3, 131)])
def test_a_tiny_image_trains_and_predicts(name, size):
    model, batch = with_random_scorers(build_model(name)), random_batch(name, size, images=1)
    batch.labels.fill_(1)
    total_loss(model, batch).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.eval().predict(batch.images).scores["main"].shape[:3] == (1, CLASSES, 1)


def test_a_void_batch_costs_nothing(name):
    batch = random_batch(name)
    batch.labels.fill_(VOID)
    assert total_loss(build_model(name), batch).item() == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_stays_close_to_float32(name, device):
    model, batch = with_random_scorers(build_model(name)), random_batch(name, (75, 100))
    expected = total_loss(model, batch).item()
    hardware = Hardware.choose(device, "bfloat16" if device == "cpu" else "auto")
    hardware.place(model)
    batch = Batch(batch.images.to(device), batch.labels.to(device))
    with hardware.autocast():
        loss, scores = total_loss(model, batch), model.predict(batch.images).scores["main"]
    assert loss.dtype == scores.dtype == torch.float32
    assert loss.item() == pytest.approx(expected, rel=0.03)


def test_no_scorer_counts_as_pretrained(name):
    layers = [layer for trunk in build_model(name).trunks() for layer in trunk.modules()]
    assert layers
    assert not any(isinstance(layer, Scorer) for layer in layers)
