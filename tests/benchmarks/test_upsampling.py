"""The upsampling kernels against stock torch.

SEGREPRO_BENCH_SCORES may name an .npy of a real model's (N, C, h, w) scores.
"""

import os
import timeit
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarking import DEVICES, SMALL, peak_mib, sized
from plain_kernels import LAYOUTS, plain_sweep, upsample
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.loss import upsample_cross_entropy
from segrepro.kernels.sweep import sweep_counts
from segrepro.protocols import VOID

CLASSES, CELLS, SIZE = 150, sized((64, 86), (8, 11)), sized((512, 683), (64, 85))
CROP = sized(384, 64)


def scenes(count, colours, side=256):
    """Noisy pictures of a few irregular regions each, and their labels."""
    fields = F.interpolate(torch.randn(count, 6, 4, 4), (side, side), mode="bicubic")
    regions = fields.max(1).indices
    labels = torch.randint(len(colours), (count, 6)).gather(1, regions.flatten(1)).view_as(regions)
    return (colours[labels] + 0.5 * torch.randn(count, side, side, 3)).permute(0, 3, 1, 2), labels


def tiny_network_scores(classes=33):
    colours = torch.randn(classes, 3)
    images, labels = scenes(sized(38, 8), colours)
    network = nn.Sequential(
        nn.Conv2d(3, 32, 8, 8),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, classes, 1),
    )
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(sized(150, 5)):
        batch = torch.randint(6, len(images), (4,))
        optimiser.zero_grad()
        upsample_cross_entropy(network(images[batch]), labels[batch]).backward()
        optimiser.step()
    return network(images[:6]).detach()


@pytest.fixture(scope="module")
def trained():
    """A mosaic of images' scores, with weaker copies of its classes up to 150, and where they came from."""
    torch.manual_seed(0)
    if path := os.environ.get("SEGREPRO_BENCH_SCORES"):
        scores, source = torch.from_numpy(np.load(path)).float(), "a trained model's scores"
    else:
        scores, source = tiny_network_scores(), "scores of a tiny network trained on generated scenes"
    count, classes, height, width = scores.shape
    down, across = -(-CELLS[0] // height), -(-CELLS[1] // width)
    tiles = scores[torch.arange(down * across) % count].unflatten(0, (down, across))
    mosaic = tiles.permute(2, 0, 3, 1, 4).reshape(classes, down * height, across * width)
    copies = torch.cat([mosaic - 2 * copy for copy in range(-(-CLASSES // classes))])
    note = source + (f", {classes} classes and weaker copies" if classes < CLASSES else "")
    return copies[None, :CLASSES, : CELLS[0], : CELLS[1]].contiguous(), note


def fastest_form(scores, *forms):
    """The scores in whichever layout suits torch best, and its quickest call on them."""

    def seconds(call):
        return min(timeit.repeat(lambda: call().cpu(), number=1, repeat=2 if scores.is_cuda else 1))

    layouts = [LAYOUTS[name](scores) for name in ("planar", "channels last")]
    call = min((partial(form, laid_out) for laid_out in layouts for form in forms), key=seconds)
    return call.args[-1], call


def race_argmax(versus, work, scores, target, note, device):
    scores, stock = fastest_form(
        scores.to(device), lambda x: upsample(x, SIZE).argmax(1), lambda x: upsample(x, SIZE).max(1).indices
    )
    ours = partial(upsample_argmax, scores, SIZE)
    full = upsample(scores, SIZE)
    shortfall = full.gather(1, stock()[:, None]) - full.gather(1, ours()[:, None])
    assert shortfall.max() <= 1e-5 * scores.abs().max()
    del full
    versus(work, ours, {"interpolate then argmax": stock}, target, 3, note, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_argmax_of_trained_scores(versus, trained, device):
    work = "Upsample and argmax, 150 classes, 64×86 to 512×683"
    race_argmax(versus, work, trained[0], 30 if device == "cpu" else 1, trained[1], device)


def test_argmax_of_noise(versus):
    noise = torch.randn(1, CLASSES, *CELLS, generator=torch.Generator().manual_seed(0))
    race_argmax(versus, "Upsample and argmax of noise, 150 classes", noise, 1, "little can be pruned", "cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("classes", "stride"), [(150, 8), (21, 8), (33, 2), (21, 1)])
def test_loss(versus, trained, device, classes, stride):
    scores = upsample(trained[0][:, :classes, :48, :48], (CROP // stride,) * 2).to(device)
    # The shift gives the labels a share of mistakes.
    labels = upsample_argmax(scores, (CROP, CROP)).roll(5, 2)
    harness_labels = labels.to(torch.int16)

    def gradient(loss, scores):
        scores = scores.detach().requires_grad_()
        return torch.autograd.grad(loss(scores), scores)[0]

    def stock_loss(scores):
        return F.cross_entropy(upsample(scores, (CROP, CROP)), labels, ignore_index=VOID)

    scores, stock = fastest_form(scores, partial(gradient, stock_loss))
    ours = partial(gradient, partial(upsample_cross_entropy, labels=harness_labels), scores)
    expected = stock()
    torch.testing.assert_close(ours(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())

    target, memory = 1, {}
    if classes == CLASSES:
        target = 4 if device == "cpu" else 3
        own_mib, stock_mib = (peak_mib(side, device) for side in (ours, stock))
        memory = {
            "measured": f"{own_mib:.0f} MiB against {stock_mib:.0f}",
            "limit": "a quarter of the memory",
        }
    work = f"Upsample and loss, forward and backward, {classes} classes, {CROP // stride}² to {CROP}²"
    versus(
        work, ours, {"interpolate then cross_entropy": stock}, target, 3, trained[1], device=device, **memory
    )
    assert SMALL or not memory or own_mib <= stock_mib / 4


def test_sweep(versus, trained):
    scores = LAYOUTS["channels last"](trained[0])[0]
    truth = upsample_argmax(scores[None], SIZE, dtype=torch.int16)[0].roll(5, 1).numpy()
    order = np.random.default_rng(0).permutation(CLASSES)
    arguments = scores, truth, order[np.isin(order, truth)], order[~np.isin(order, truth)], 10
    plain = []
    peers = {"masking and scoring each setting": lambda: plain.append(plain_sweep(*arguments))}
    ours = partial(sweep_counts, *arguments)
    counts = ours()
    work = "Label sweep, 11×11 settings, 150 classes, 512×683"
    versus(work, ours, peers, 50, rounds=3, warmups=0, note=trained[1], once=peers)
    # A floating-point tie may move the odd pixel.
    assert np.abs(counts - plain[0]).max() <= 1e-5 * truth.size


@pytest.mark.parametrize("stride", [4, 8])
def test_twelve_megapixels_need_little_memory(lean, stride):
    size = sized((3000, 4000), (96, 128))
    scores = torch.randn(1, CLASSES, size[0] // stride, size[1] // stride, dtype=torch.bfloat16)
    upsample_argmax(scores[:, :, :8, :8], (8, 8), dtype=torch.int16)  # loads the kernel
    work = f"Memory to upsample and argmax 12 megapixels of 150 classes, from stride {stride}"
    lean(work, partial(upsample_argmax, scores, size, dtype=torch.int16), 128 + 24 * torch.get_num_threads())
