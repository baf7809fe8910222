import pytest
import timm
import torch
from safetensors.torch import save_file

from outside_models import (
    as_array,
    assert_same_mask,
    built,
    calibrated,
    define,
    failures,
    mask_of,
    photo,
    spec_of,
)
from segrepro.errors import InputError

smp = pytest.importorskip("segmentation_models_pytorch")

ENCODER = "tu-test_resnet"
TOML = """
adapter = "segrepro.adapters.smp:SMP"
weights = "theirs.pth"
[parameters]
architecture = "{}"
encoder = "tu-test_resnet"
arguments = {{ classes = {} }}
"""


@pytest.mark.parametrize(
    ("architecture", "size", "channels"),
    [("Unet", (45, 70), 4), ("FPN", (64, 96), 4), ("DeepLabV3Plus", (48, 80), 4), ("Linknet", (64, 96), 1)],
)
def test_it_gives_smps_masks(tmp_path, architecture, size, channels):
    torch.manual_seed(0)
    theirs = calibrated(smp.create_model(architecture, ENCODER, None, classes=channels))
    images = photo(*size)
    prepared = smp.encoders.get_preprocessing_fn(ENCODER)(as_array(images))
    pixels = torch.tensor(prepared).float().permute(2, 0, 1)[None]
    theirs.segmentation_head[0].bias.data -= theirs.predict(pixels).mean((0, 2, 3))
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    scores = theirs.predict(pixels)[0]
    expected = scores.argmax(0) if channels > 1 else (scores[0].sigmoid() > 0.5).long()
    ours = built(define(tmp_path, TOML.format(architecture, channels)), classes=max(2, channels))
    assert_same_mask(mask_of(ours, images), expected)


def test_the_catalogs_model_keeps_the_contract():
    assert failures(built("smp-unet"), spec_of("smp-unet")) == []


@pytest.mark.parametrize(
    "architecture",
    ["unet++", "manet", "linknet", "fpn", "pspnet", "deeplabv3", "DeepLabV3+", "pan", "upernet", "segformer"],
)
def test_each_architecture_takes_any_size(architecture):
    adapter = built("smp-unet", architecture=architecture).eval()
    for size in (1, 1), (37, 53):
        assert adapter.predict(photo(*size)).scores["main"].shape == (1, 3, *size)


@pytest.mark.parametrize(
    ("architecture", "encoder", "arguments"),
    [
        ("dpt", "tu-test_vit", {}),
        ("dpt", "tu-test_vit", {"dynamic_img_size": True}),
        ("unet", "tu-swin_tiny_patch4_window7_224", {"img_size": 64, "depths": [1] * 4}),
        ("upernet", "tu-swin_tiny_patch4_window7_224", {"depths": [1] * 4}),
        ("unet", "tu-hrnet_w18_small", {}),
    ],
)
@torch.no_grad()
def test_encoders_that_take_only_some_sizes_get_those(architecture, encoder, arguments):
    adapter = built("smp-unet", architecture=architecture, encoder=encoder, arguments=arguments)
    for size in (50, 50), (37, 75):
        assert mask_of(adapter, photo(*size)).shape == size


def test_the_encoder_starts_from_a_classifiers_weights(tmp_path):
    torch.manual_seed(1)
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, tmp_path / "w.safetensors")
    adapter = built("smp-unet", imagenet=True, trunk_path=str(tmp_path / "w.safetensors"))
    assert all(torch.equal(t, state[name]) for name, t in adapter.network.encoder.model.state_dict().items())


def test_dpt_starts_from_a_whole_vit(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    save_file(state, tmp_path / "w.safetensors")
    settings = {
        "architecture": "dpt",
        "encoder": "tu-test_vit",
        "trunk_path": str(tmp_path / "w.safetensors"),
    }
    loaded = built("smp-unet", imagenet=True, **settings).network.encoder.model.state_dict()
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in state.items())


def test_weights_that_cannot_be_had_are_an_error(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(smp.encoders, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"Cannot download.*trunk_path"):
        built("smp-unet", encoder="mobilenet_v2", imagenet=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "unte"}, 'Did you mean "unet"'),
        ({"encoder": "resnet19"}, "Did you mean"),
        ({"encoder": "tu-local-dir:somewhere/else"}, "unknown encoder"),
        ({"trunk_path": "w.pt"}, "imagenet is false"),
    ],
)
def test_faults_name_their_fix(settings, message):
    with pytest.raises(InputError, match=message):
        built("smp-unet", **settings)
