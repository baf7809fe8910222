"""OA-Seg's inference at full width, beside a loop over the crops.

Weights are random: all but a few percent of the time is convolution, whose cost they do not change.
"""

import copy

import pytest
import torch

from benchmarking import DEVICES, sized
from oaseg_models import model, photos, plain_oa_seg
from segrepro.hardware import Hardware
from segrepro.kernels.argmax import upsample_argmax
from segrepro.profiling.flops import count_flops

SIZE = sized((375, 500), (72, 96))


@pytest.mark.parametrize("device", DEVICES)
def test_inference(versus, device):
    hardware = Hardware.choose(device)
    stock = model("oa-seg", sized("paper", "demo"), classes=21).eval().to(device)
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

    peers = {"a float32 loop over the crops": loop, "the loop, mixed precision": mixed_loop}
    target = {"cpu": 2, "cuda": 5}[device] if hardware.precision != "float32" else 1
    note = f"one 500×375 image, 20 proposals, 21 classes, {hardware.precision}"
    with torch.inference_mode():
        flops = count_flops(ours).total
        # On a CPU a round takes so long that the median must do without a warm-up of the peers.
        versus("OA-Seg inference", ours, peers, (target, 1), 3, note, device=device, flops=flops)
