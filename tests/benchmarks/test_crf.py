"""The dense CRF beside pydensecrf. Set SEGREPRO_DATA to a folder that holds VOC 2012 to use real photos."""

import numpy as np
import pytest
import torch

from benchmarking import real_split, sized
from crf_reference import coarse_probabilities, scene
from segrepro import dense_crf

densecrf = pytest.importorskip("pydensecrf.densecrf")

VOC = real_split("voc2012", "val")
CLASSES, IMAGES, TIMED = 21, sized(20, 1), slice(None, None, 7)
WORK = "Dense CRF"
NOTE = f"{'VOC' if VOC else 'generated'} images, {CLASSES} classes, 10 iterations"


@pytest.fixture(scope="module")
def cases():
    if VOC:
        indices = np.linspace(0, len(VOC) - 1, IMAGES, dtype=int).tolist()
        pairs = [(VOC.image(index).copy(), VOC.labels(index)) for index in indices]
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


@pytest.mark.long
def test_agrees_with_pydensecrf_on_every_image(cases, benchmark, record):
    agreed, changed, remaining = [], [], iter(cases)

    def compare():
        image, probabilities = next(remaining)
        labels = dense_crf(image, probabilities).argmax(0)
        agreed.append((labels == pydensecrf(image, probabilities).argmax(0)).mean())
        changed.append((labels != probabilities.argmax(0)).mean())

    benchmark.pedantic(compare, rounds=len(cases))
    note = f"{len(cases)} {NOTE}; it changes {min(changed):.1%} to {max(changed):.1%} of the pixels"
    record(f"{WORK}, least agreement with pydensecrf", note, measured=f"{min(agreed):.4%}", limit="99.5%")
    assert min(changed) > 0.05
    assert min(agreed) >= 0.995


@pytest.mark.headline
def test_speed_on_two_cores(cases, versus):
    some = cases[TIMED]
    assert (dense_crf(*some[0]).argmax(0) == pydensecrf(*some[0]).argmax(0)).mean() >= 0.995
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(WORK, _over(some, dense_crf, threads=2), peers, target=3, rounds=3, note=f"{len(some)} {NOTE}")


@pytest.mark.long
def test_speed_on_one_core(cases, versus):
    """pydensecrf uses one core, so this is the ratio for someone who runs a process on each."""
    some = cases[TIMED]
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(
        f"{WORK}, one thread",
        _over(some, dense_crf, threads=1),
        peers,
        target=2,
        rounds=3,
        note=f"{len(some)} {NOTE}",
    )


@pytest.mark.cuda
def test_speed_on_a_gpu(cases, versus):
    some = cases[TIMED]
    resident = [[torch.from_numpy(array).cuda() for array in case] for case in some]
    peers = {"pydensecrf": _over(some, pydensecrf)}
    versus(
        f"{WORK}, GPU",
        _over(resident, dense_crf),
        peers,
        target=30,
        device="cuda",
        rounds=3,
        note=f"{len(some)} {NOTE}",
    )
