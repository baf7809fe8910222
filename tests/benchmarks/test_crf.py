"""The dense CRF beside pydensecrf. Set SEGREPRO_DATA to a folder that holds VOC 2012 to use real photos."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from crf_reference import coarse_probabilities, scene
from segrepro import dense_crf
from segrepro.catalog.catalog import Catalog
from segrepro.readers.dataset import open_dataset

densecrf = pytest.importorskip("pydensecrf.densecrf")

DATA = os.environ.get("SEGREPRO_DATA")
CLASSES, IMAGES = 21, 20
WORK = "Dense CRF"
NOTE = f"{'VOC' if DATA else 'generated'} images, {CLASSES} classes, 10 iterations"


@pytest.fixture(scope="module")
def cases():
    if DATA:
        split = open_dataset(Catalog().dataset("voc2012"), Path(DATA), allow_partial=True).split("val")
        indices = np.linspace(0, len(split) - 1, IMAGES, dtype=int).tolist()
        pairs = [(split.image(index).copy(), split.labels(index)) for index in indices]
    else:
        pairs = [scene(375, 500, CLASSES, seed)[::2] for seed in range(IMAGES)]
    return [
        (image, coarse_probabilities(labels, CLASSES, stride=16, seed=seed))
        for seed, (image, labels) in enumerate(pairs)
    ]


def pydensecrf(image, probabilities):
    crf = densecrf.DenseCRF2D(image.shape[1], image.shape[0], CLASSES)
    crf.setUnaryEnergy(-np.log(probabilities).reshape(CLASSES, -1))
    crf.addPairwiseGaussian(sxy=3, compat=3)
    crf.addPairwiseBilateral(sxy=49, srgb=5, rgbim=image, compat=4)
    return np.asarray(crf.inference(10)).reshape(probabilities.shape)


def _over(cases, crf, **settings):
    return lambda: [crf(image, probabilities, **settings) for image, probabilities in cases]


def test_agrees_with_pydensecrf_on_every_image(cases, capsys):
    agreed, changed = [], []
    for image, probabilities in cases:
        labels = dense_crf(image, probabilities).argmax(0)
        agreed.append((labels == pydensecrf(image, probabilities).argmax(0)).mean())
        changed.append((labels != probabilities.argmax(0)).mean())
    with capsys.disabled():
        print(f"\n{WORK} ({NOTE}): agrees with pydensecrf on at least {min(agreed):.4%} of the pixels,")
        print(f"  and changes {min(changed):.1%} to {max(changed):.1%} of them")
    assert min(changed) > 0.05
    assert min(agreed) >= 0.995


def test_speed_on_two_cores(cases, versus):
    some = cases[::4]
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(WORK, _over(some, dense_crf, threads=2), peers, target=3, rounds=5, note=NOTE)


def test_speed_on_one_core(cases, versus):
    """pydensecrf uses one core, so this is the ratio for someone who runs a process on each."""
    some = cases[::4]
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(f"{WORK}, one thread", _over(some, dense_crf, threads=1), peers, target=2, rounds=5, note=NOTE)


@pytest.mark.cuda
def test_speed_on_a_gpu(cases, versus):
    some = cases[::4]
    resident = [[torch.from_numpy(array).cuda() for array in case] for case in some]
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(f"{WORK}, GPU", _over(resident, dense_crf), peers, target=30, rounds=5, note=NOTE)
