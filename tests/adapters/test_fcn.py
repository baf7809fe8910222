import math

import pytest
import torch

from catalog_models import build_model, random_batch, with_random_scorers

VGG_CONVOLUTIONS = 14_714_688
VGG_FULLY_CONNECTED = 119_545_856


def count(name):
    with torch.device("meta"):
        return sum(weight.numel() for weight in build_model(name, "paper", classes=21).parameters())


def test_fcn_8s_has_the_published_size():
    assert count("fcn-8s") == VGG_CONVOLUTIONS + VGG_FULLY_CONNECTED + 102_207
    assert count("fcn-8s") * 4 / 2**20 == pytest.approx(513, rel=0.03)


def test_the_other_sizes_match_sums_by_hand():
    fcn_32s = VGG_CONVOLUTIONS + VGG_FULLY_CONNECTED + 4097 * 21
    assert count("fcn-32s") == count("dilatednet") == fcn_32s
    assert count("fcn-32s-rgbd") == fcn_32s + 64 * 9
    assert count("fcn-32s-rgb-hha") == 2 * fcn_32s
    assert count("deeplab-largefov") == VGG_CONVOLUTIONS + (512 * 9 + 1) * 1024 + 1025 * 1024 + 1025 * 21


@pytest.mark.parametrize(("coarse", "fine", "new"), [("fcn-32s", "fcn-16s", 16), ("fcn-16s", "fcn-8s", 8)])
def test_a_stage_starts_from_the_one_before(coarse, fine, new):
    keys = build_model(fine).load_state_dict(build_model(coarse).state_dict(), strict=False)
    assert keys.missing_keys == [f"network.scorers.{new}.weight", f"network.scorers.{new}.bias"]
    assert keys.unexpected_keys == []


def test_the_depth_channel_is_log_millimetres_less_the_released_mean():
    images = torch.tensor([0, 255], dtype=torch.uint8).expand(1, 4, 1, 2)
    depth = build_model("fcn-32s-rgbd").normalise(images)[0, 3, 0]
    assert depth.tolist() == pytest.approx([math.log(500) - 7.844, math.log(10_000) - 7.844], abs=1e-5)


def test_fusion_averages_each_parts_scores_for_its_own_channels():
    model = with_random_scorers(build_model("fcn-32s-rgb-hha")).eval()
    images = random_batch("fcn-32s-rgb-hha").images
    rgb, hha = model.rgb.predict(images[:, :3]), model.hha.predict(images[:, 3:])
    expected = (rgb.scores["main"] + hha.scores["main"]) / 2
    torch.testing.assert_close(model.predict(images).scores["main"], expected)


def test_fusion_takes_parts_of_different_strides():
    model = build_model("fcn-32s-rgb-hha")
    model.rgb = build_model("fcn-8s")
    assert model.predict(random_batch("fcn-32s-rgb-hha").images).scores["main"].shape[-2:] == (8, 8)
