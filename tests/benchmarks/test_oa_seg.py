"""OA-Seg's and Light-DCNN's inference at full width, beside stock layers and ONNX Runtime.

Weights are random: all but a few percent of the time is convolution, whose cost they do not change.
"""

import pytest
import torch

from benchmarking import ON_CPU, on, on_cpu_and_gpu, peer_autocast, sized
from oaseg_models import model, photos, plain_oa_seg, plain_scores
from peers import has_onnx_runtime, in_onnx_runtime, in_stock_layers
from segrepro.evaluation.predictor import evaluating
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.fast_path import forward_pass
from segrepro.profiling.flops import count_flops

SIZE, PROFILE = sized((375, 500), (72, 96)), sized("paper", "demo")
TARGETS = {"float32": 2, "bfloat16": 1.5}


def oa_seg_in_onnx_runtime(oa_seg, image):
    """The same loop, with the proposer's trunk and the segmenter as ONNX graphs."""
    oa_seg, side = in_stock_layers(oa_seg), oa_seg.segmenter.input_size
    opn, scale = oa_seg.proposer.network, oa_seg.proposer.shorter_side / min(SIZE)
    large = torch.zeros(1, 3, *(round(scale * each) for each in SIZE))
    trunk = in_onnx_runtime(opn, lambda opn, pixels: opn._features(pixels, None), large)
    segmenter = in_onnx_runtime(oa_seg.segmenter.network, plain_scores, torch.zeros(1, 3, side, side))
    opn._features = lambda pixels, _: trunk(pixels)[0]
    return lambda: plain_oa_seg(oa_seg, image, scores=lambda _, crop: segmenter(crop)[0]).max(dim=0).indices


@on_cpu_and_gpu
def test_oa_seg(versus, hardware):
    oa_seg = hardware.place(model("oa-seg", PROFILE, classes=21).eval())
    stock, image = in_stock_layers(oa_seg), photos(1, *SIZE).to(hardware.device)

    def ours():
        with evaluating(oa_seg, hardware), forward_pass(hardware):
            return upsample_argmax(oa_seg.predict(image).scores["merged"], SIZE)

    def loop():
        with peer_autocast(hardware):
            return plain_oa_seg(stock, image, torch.channels_last).max(dim=0).indices

    peers = {"a channels-last loop": loop}
    if has_onnx_runtime(hardware):
        peers["ONNX Runtime"] = oa_seg_in_onnx_runtime(oa_seg, image)
    if hardware.is_gpu:
        peers["the loop in float32"] = lambda: plain_oa_seg(stock, image).max(dim=0).indices
    targets = (1, 5) if hardware.is_gpu else (TARGETS[hardware.precision],) * len(peers)
    note = "one 500×375 image, 20 proposals, 21 classes"
    with torch.inference_mode():
        facts = on(hardware) | {"flops": count_flops(ours).total}
        # On a CPU a round takes so long that the median must do without a warm-up.
        versus("OA-Seg inference", ours, peers, targets, 3, note, warmups=int(hardware.is_gpu), **facts)


@pytest.mark.parametrize("hardware", ON_CPU)
def test_light_dcnn(versus, hardware):
    light = hardware.place(model("light-dcnn", PROFILE, classes=21).eval())
    stock, images = in_stock_layers(light), photos(4, light.input_size, light.input_size)

    def ours():
        with forward_pass(hardware):
            return next(iter(light.predict(images).scores.values()))

    def loop(batch):
        with peer_autocast(hardware):
            parts = images.split(batch)
            return torch.cat([plain_scores(stock.network, stock.normalise(each)) for each in parts])

    def in_graph(batch):
        graph = in_onnx_runtime(stock.network, plain_scores, stock.normalise(images[:batch]))
        return lambda: torch.cat([graph(stock.normalise(each))[0] for each in images.split(batch)])

    peers = {"a channels-last loop": lambda: loop(1), "a channels-last batch": lambda: loop(4)}
    if has_onnx_runtime(hardware):
        peers |= {"ONNX Runtime": in_graph(1), "ONNX Runtime, batched": in_graph(4)}
    with evaluating(light, hardware):
        own = ours()
        for peer in peers.values():  # Rounding moves a few pooling indices, and with them a few scores.
            assert (peer() - own).norm() < (0.02 if hardware.precision == "float32" else 0.5) * own.norm()
        targets, note = (TARGETS[hardware.precision],) * len(peers), f"four {light.input_size}² images"
        facts = on(hardware) | {"flops": count_flops(ours).total}
        versus("Light-DCNN inference", ours, peers, targets, 3, note, warmups=0, **facts)
