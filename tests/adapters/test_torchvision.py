import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from torchvision import models

from outside_models import assert_same_mask, built, calibrated, define, failures, mask_of, photo, spec_of
from segrepro.errors import InputError

TOML = """
adapter = "segrepro.adapters.torchvision:Torchvision"
weights = "theirs.pth"
[parameters]
architecture = "{}"
trunk = "{}"
aux = {}
shorter_side = 64
"""


@pytest.mark.parametrize(
    ("architecture", "trunk", "aux"),
    [
        ("deeplabv3", "mobilenet_v3_large", True),
        ("fcn", "resnet50", False),
        ("lraspp", "mobilenet_v3_large", False),
    ],
)
def test_it_gives_torchvisions_masks(tmp_path, architecture, trunk, aux):
    torch.manual_seed(0)
    name = f"{architecture}_{trunk}"
    theirs = calibrated(models.get_model(name, weights_backbone=None, num_classes=5, aux_loss=aux))
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    ours = built(define(tmp_path, TOML.format(architecture, trunk, str(aux).lower())), classes=5)
    prepare = models.get_model_weights(name).DEFAULT.transforms(resize_size=64)
    for images in photo(64, 85), photo(45, 70):
        with torch.no_grad():
            scores = F.interpolate(theirs(prepare(images))["out"], images.shape[2:], mode="bilinear")
        assert_same_mask(mask_of(ours, images), scores[0].argmax(0))
    assert ours.predict(photo(64, 88)).scores["main"].shape[2] <= 8


@pytest.mark.parametrize("architecture", ["deeplabv3", "fcn", "lraspp"])
def test_the_catalogs_models_keep_the_contract(architecture):
    name = f"torchvision-{architecture}"
    assert failures(built(name), spec_of(name)) == []
    with torch.device("meta"):
        own = built(name, pretrained=False, profile="paper").network
    assert type(own).__name__.lower() == architecture and type(own.backbone).__module__.startswith(
        "torchvision"
    )


def test_the_trunk_starts_from_a_classifiers_weights_or_not_at_all(tmp_path, monkeypatch):
    state = models.mobilenet_v3_large().state_dict()
    save_file(state, tmp_path / "w.safetensors")
    options = {"profile": "paper", "trunk_path": str(tmp_path / "w.safetensors")}
    backbone = built("torchvision-lraspp", **options).network.backbone
    assert torch.equal(backbone["16"][0].weight, state["features.16.0.weight"])

    del state["features.16.0.weight"]
    save_file(state, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"has no 16\.0\.weight"):
        built("torchvision-lraspp", **options)

    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(InputError, match=r"Cannot download.*trunk_path"):
        built("torchvision-lraspp", profile="paper")
