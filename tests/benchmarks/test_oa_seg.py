"""OA-Seg's inference at full width, beside a loop over the crops.

Weights are random: all but a few percent of the time is convolution, whose cost they do not change.
"""

import copy

import pytest
import torch

from oaseg_models import model, photos, plain_oa_seg
from segrepro.hardware import Hardware
from segrepro.kernels.argmax import upsample_argmax

SIZE = (375, 500)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inference(versus, benchmark, device):
    hardware = Hardware.choose(device)
    stock = model("oa-seg", "paper", classes=21).eval().to(device)
    tuned = hardware.place(copy.deepcopy(stock))
    image = photos(1, *SIZE).to(device)

    def ours():
        with hardware.autocast():
            return upsample_argmax(tuned.predict(image).scores["merged"], SIZE)

    def loop():
        return plain_oa_seg(stock, image).argmax(dim=0)

    def mixed_loop():
        with hardware.autocast():
            return plain_oa_seg(tuned, image, torch.channels_last).argmax(dim=0)

    peers = {"a float32 loop over the crops": loop, "the loop in mixed precision, channels last": mixed_loop}
    target = {"cpu": 2, "cuda": 5}[device] if hardware.precision == "bfloat16" else None
    note = f"one 500×375 image, 20 proposals, 21 classes, {hardware.precision}"
    with torch.inference_mode():
        versus("OA-Seg inference", ours, peers, target, rounds=5, note=note)
    assert benchmark.extra_info["peers"][1]["ratio"]["median"] >= 1
