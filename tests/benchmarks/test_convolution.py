"""The fast path beside torch's own convolutions: on seeded random shapes, and in trained models' scores."""

import math
import random
import statistics
import timeit
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from benchmarking import SMALL, scenes, sized
from catalog_models import build_model
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.fast_path import fast_path
from segrepro.protocols import Batch
from segrepro.training.trainer import total_loss

CPU = Hardware(torch.device("cpu"), "float32", fast_path=True)
CHANNELS = (24, 32, 64, 80, 128, 192, 320, 512, 768, 1280)
PRODUCTS = sized((2**25, 2**31), (2**22, 2**25))
SHAPES = sized(40, 2)
NO_SLOWER = 0.9
"""Many shapes run torch's code on both sides, and two timings of that differ by up to a tenth."""


def random_layer(seed):
    """A layer, its input and their description."""
    draw = random.Random(f"convolution {seed}")
    while True:
        images, inputs, outputs = draw.choice((1, 1, 2, 5, 9)), *draw.choices(CHANNELS, k=2)
        height = round(2 ** draw.uniform(2, 7.5))
        width = round(height * draw.uniform(0.6, 1.6))
        kernel, stride = draw.choice((1, 3, 3, 3, 3, 7)), draw.choice((1, 1, 1, 1, 2))
        dilation = draw.choice((1, 1, 1, 2, 3, 6, 18)) if kernel == 3 else 1
        kind = nn.ConvTranspose2d if stride == 1 and draw.random() < 0.15 else nn.Conv2d
        if (
            PRODUCTS[0]
            <= math.prod((images, inputs, outputs, height, width)) * (kernel / stride) ** 2
            <= PRODUCTS[1]
        ):
            break
    layer = kind(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation=dilation)
    features = torch.randn(images, inputs, height, width).contiguous(memory_format=torch.channels_last)
    return CPU.place(layer), features, f"{layer} on {images} of {height}×{width}"


def gain(seed, learns):
    """torch's time over ours, each the quickest of its turns, and the layer's description."""
    layer, features, description = random_layer(seed)
    upstream = torch.randn_like(layer(features.requires_grad_()))

    def run(context):
        with torch.set_grad_enabled(learns), context():
            result = layer(features)
        return torch.autograd.grad(result, (features, *layer.parameters()), upstream) if learns else [result]

    sides = partial(run, partial(fast_path, CPU)), partial(run, nullcontext)
    for found, expected in zip(*(side() for side in sides), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    turns = [[timeit.timeit(side, number=1) for side in sides] for _ in range(sized(9, 1))]
    ours, stock = np.min(turns, axis=0)
    return stock / ours, description


@pytest.mark.parametrize("learns", [False, True], ids=["inference", "training"])
def test_no_shape_is_slower_than_stock(benchmark, record, learns):
    gains = sorted(benchmark.pedantic(lambda: [gain(seed, learns) for seed in range(SHAPES)], rounds=1))
    (worst, layer), middle = gains[0], statistics.median(each for each, _ in gains)
    record(
        f"{SHAPES} random convolutions against torch's, {'forward and backward' if learns else 'forward'}",
        f"float32; the worst is {layer}",
        measured=f"worst {worst:.2f}×, median {middle:.2f}×, best {gains[-1][0]:.2f}×",
        limit=f"none under {NO_SLOWER}×",
    )
    assert SMALL or worst >= NO_SLOWER, gains[:5]


@pytest.mark.parametrize(
    ("name", "settings", "rate"),
    [
        ("light-dcnn", {"width": sized(0.5, 0.125), "input_size": 96}, 3e-4),
        ("dilatednet-plus", {"trunk": sized("resnet18", "narrow-resnet")}, 2e-3),
    ],
)
def test_a_trained_model_keeps_its_miu(benchmark, record, name, settings, rate):
    """Light-DCNN is the harder case: where two values nearly tie, rounding decides where it unpools to."""
    classes, size, tested = 12, (96, 96), sized(96, 4)
    images, labels = (
        torch.from_numpy(np.stack(each)) for each in zip(*scenes(tested + 96, size), strict=True)
    )
    images, labels = images.permute(0, 3, 1, 2), labels.short()
    model = CPU.place(build_model(name, "demo", classes, **settings))
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for chosen in torch.randint(tested, len(images), (sized(100, 1), 4), generator=torch.manual_seed(0)):
        optimiser.zero_grad()
        with fast_path(CPU):
            loss = total_loss(model, Batch(images[chosen], labels[chosen]))
        loss.backward()
        optimiser.step()

    def score(context):
        scores = []
        for batch in images[:tested].split(32):
            with evaluating(model, CPU), context():
                scores.append(next(iter(model.predict(batch).scores.values())))
        pairs = labels[:tested].long() * classes + upsample_argmax(torch.cat(scores), size)
        counts = pairs.flatten().bincount(minlength=classes**2).view(classes, classes)
        iu = counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())
        return 100 * iu.nanmean().item(), torch.cat(scores)

    ours, our_scores = benchmark.pedantic(score, (lambda: fast_path(CPU),), rounds=1)
    stock, stock_scores = score(nullcontext)
    note = f"{name}, trained on generated scenes to {stock:.1f} mIU"
    record(
        f"The fast path's change in mIU, {name}", note, measured=f"{ours - stock:+.4f}", limit="under 0.05"
    )
    assert SMALL or (stock > 30 and not torch.equal(our_scores, stock_scores))
    assert abs(ours - stock) < 0.05
