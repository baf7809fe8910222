import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from catalog_models import CLASSES, build_model, random_batch, with_random_scorers
from segrepro.adapters.support.resize import warp
from segrepro.errors import InputError
from segrepro.networks.plus import RandomProjection
from segrepro.protocols import VOID, Batch, OracleSegmenter

NAME = "holistic-fcn-plus"
TWINS = ["fcn-plus", "dilatednet-plus"]


def literal_filter(scores, label_logits):
    return torch.logit(scores.double().sigmoid() * label_logits.double().sigmoid()[..., None, None]).float()


@pytest.mark.parametrize("name", TWINS)
def test_twins_start_from_the_same_weights(name):
    baseline, holistic = build_model(name).state_dict(), build_model(f"holistic-{name}").state_dict()
    assert all(torch.equal(weight, holistic[key]) for key, weight in baseline.items())
    assert {key.split(".")[0] for key in holistic.keys() - baseline.keys()} == {"patch_network"}


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("name", TWINS)
def test_the_prediction_is_the_baselines_filtered_by_the_strongest_patch(name, after):
    images = random_batch(name, (72, 96)).images
    scores = with_random_scorers(build_model(name)).predict(images).scores["main"]
    model = with_random_scorers(build_model(f"holistic-{name}", filter_after_upsampling=after))
    maps = []
    model.patch_network.register_forward_hook(lambda _layer, _inputs, output: maps.append(output))
    prediction = model.predict(images)
    assert torch.equal(prediction.label_logits, maps[0].flatten(2).max(2).values)
    if after:
        scores = F.interpolate(scores, (72, 96), mode="bilinear")
    torch.testing.assert_close(prediction.scores["main"], literal_filter(scores, prediction.label_logits))


def test_the_two_losses_start_equal_unless_weighted():
    batch = random_batch(NAME)
    losses = {key: loss.item() for key, loss in build_model(NAME).losses(batch).items()}
    assert losses == pytest.approx({"pixel": math.log(CLASSES), "patch": math.log(CLASSES)}, rel=1e-4)
    assert build_model(NAME, patch_weight=5).losses(batch)["patch"].item() == pytest.approx(5 * math.log(2))


def test_the_pixel_loss_trains_the_patch_network_through_the_filter():
    model = with_random_scorers(build_model(NAME))
    model.losses(random_batch(NAME))["pixel"].backward()
    assert all(weight.grad.any() for weight in model.patch_network.parameters())


@pytest.mark.parametrize("name", [*TWINS, *(f"holistic-{name}" for name in TWINS)])
def test_zoom_equals_resizing_the_images_first(name):
    batch = random_batch(name, (144, 192))
    batch.labels[:] = batch.labels[:, ::2, ::2].repeat_interleave(2, 1).repeat_interleave(2, 2)
    halved = Batch(warp(batch.images, (72, 96)), batch.labels[:, ::2, ::2])
    zoomed, plain = (with_random_scorers(build_model(name, zoom=zoom)) for zoom in (0.5, 1))
    assert torch.equal(
        zoomed.predict(batch.images).scores["main"], plain.predict(halved.images).scores["main"]
    )
    losses = zoomed.losses(batch)
    assert losses.get("patch") == plain.losses(halved).get("patch")
    scores = F.interpolate(zoomed.predict(batch.images).scores["main"], (144, 192), mode="bilinear")
    torch.testing.assert_close(
        losses["pixel"], F.cross_entropy(scores, batch.labels.long(), ignore_index=VOID)
    )


def test_a_projection_is_the_same_under_every_seed_and_keeps_the_angles_between_cells():
    cells = torch.randn(1, 2048, 2, 4, generator=torch.Generator().manual_seed(0))
    cells[:, :, 1] += cells[:, :, 0] * torch.arange(4)
    projected = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        projected.append(RandomProjection(2048, 512)(cells))
    assert torch.equal(*projected)
    before, after = (F.cosine_similarity(each[:, :, 0], each[:, :, 1]) for each in (cells, projected[0]))
    torch.testing.assert_close(after, before, atol=0.1, rtol=0)


def test_a_projection_needs_a_frozen_trunk():
    with pytest.raises(InputError, match="frozen_stages=5"):
        build_model(NAME, projection=[4, 4, 4])


def test_an_oracle_trains_on_each_images_own_classes():
    model, batch = build_model(NAME, oracle=True), random_batch(NAME)
    batch.labels[0], batch.labels[1] = 4, 0
    batch.labels[1, 0, 0] = 2
    losses = model.losses(batch)
    # One image has a single candidate and the other has two, which start level.
    assert {key: loss.item() for key, loss in losses.items()} == pytest.approx(
        {"pixel": math.log(2) / 2}, rel=1e-4
    )
    losses["pixel"].backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.state_dict().keys() == build_model("fcn-plus").state_dict().keys()


def test_an_oracle_predicts_only_when_told_the_classes():
    model, images = with_random_scorers(build_model(NAME, oracle=True)), random_batch(NAME).images
    present = torch.tensor([[0, 1, 0, 1, 0], [1, 0, 0, 0, 0]], dtype=torch.bool)
    labels = model.predict_knowing(images, present).scores["main"].argmax(1)
    scores = with_random_scorers(build_model("fcn-plus")).predict(images).scores["main"]
    assert torch.equal(labels, scores.masked_fill(~present[..., None, None], -math.inf).argmax(1))
    assert isinstance(model, OracleSegmenter)
    with pytest.raises(InputError, match="true classes"):
        model.predict(images)


@pytest.mark.parametrize(
    ("trunk", "recorded"), [("resnet50", "resnet50.a1_in1k"), ("vgg16", "vgg16.tv_in1k")]
)
def test_a_bare_trunk_is_recorded_with_the_tag_of_its_weights(trunk, recorded):
    with torch.device("meta"):
        assert build_model(NAME, "paper", trunk=trunk).settings == {"trunk": recorded}


def test_images_are_normalised_as_the_trunk_expects():
    white = torch.full((1, 3, 1, 1), 255, dtype=torch.uint8)
    assert build_model(NAME, trunk="test_resnet").normalise(white).flatten().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("patch_weight", -1),
        ("patch_weight", "auto"),
        ("patch_size", 0),
        ("frozen_stages", 6),
        ("zoom", 0.0),
        ("head_channels", 1.5),
        ("trunk", 50),
    ],
)
def test_a_bad_value_is_refused_by_name(parameter, value):
    with pytest.raises(InputError, match=f"{parameter} is {value!r}, but should"):
        build_model(NAME, **{parameter: value})


def test_the_narrow_trunks_do_without_timm():
    program = (
        "import sys; import segrepro.adapters.fcn as f, segrepro.adapters.holistic as h;"
        "f.FCN(2, True, width=0.1, fc_channels=4); h.Holistic(2, True, trunk='narrow-resnet');"
        "h.Plus(2, True, trunk='narrow-vgg'); sys.exit('timm' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
