from dataclasses import replace

import numpy as np
import pytest
import torch

from crf_reference import scene
from segrepro import InputError, dense_crf
from segrepro.kernels._crf import device
from segrepro.kernels._crf.geometry import GaussianKernel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SCENES = {
    "regions": scene(30, 41, classes=21)[:2],
    "one pixel": scene(1, 1, classes=3)[:2],
    "one row": scene(1, 9, classes=2)[:2],
    "one class": scene(5, 6, classes=1)[:2],
    # Every pixel lands on the same few vertices, and many on the boundary of a simplex.
    "black": (np.zeros((20, 20, 3), np.uint8), scene(20, 20, classes=3)[1]),
    "zeros": (scene(4, 4, classes=2)[0], np.stack([np.eye(4), 1 - np.eye(4)]).astype(np.float32)),
}


def _kernels(size):
    return GaussianKernel.over(size, 3, 3), GaussianKernel.over(size, 4, 49, 5)


def _filter_and_prior(where):
    image, probabilities = (torch.from_numpy(array).to(where) for array in SCENES["regions"])
    return device.build_filter(image, _kernels(image.shape[:2])), probabilities.flatten(1).T.log()


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", SCENES)
def test_the_torch_form_matches_the_numba_form(name, where):
    image, probabilities = SCENES[name]
    tensor = torch.tensor(probabilities, device=where)
    with torch.autocast(where, torch.bfloat16):
        refined = device.infer(image, tensor, _kernels(image.shape[:2]), iterations=10)
    np.testing.assert_allclose(refined.cpu(), dense_crf(image, probabilities), atol=1e-4)
    np.testing.assert_array_equal(tensor.cpu(), probabilities)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_comes_back_on_its_device(dtype, where):
    image, probabilities = SCENES["regions"]
    tensor = torch.tensor(probabilities, dtype=dtype, device=where, requires_grad=True)
    refined = dense_crf(torch.from_numpy(image), tensor)
    assert (refined.device, refined.dtype, refined.requires_grad) == (tensor.device, torch.float32, False)
    np.testing.assert_allclose(refined.cpu(), dense_crf(image, tensor.float().numpy(force=True)), atol=1e-4)
    assert torch.equal(refined, dense_crf(image, tensor))


@pytest.mark.parametrize("where", DEVICES)
def test_bad_tensors_are_refused(where):
    image, probabilities = (torch.from_numpy(array).to(where) for array in SCENES["regions"])
    for colours, scores, message in [
        (image, probabilities.log(), "softmax"),
        (image, probabilities * 2, "sum to 2,"),
        (image, probabilities * torch.nan, "NaN"),
        (image.float(), probabilities, "uint8"),
    ]:
        with pytest.raises(InputError, match=message):
            dense_crf(colours, scores)


def test_no_thread_of_a_gpu_sums_a_long_run_of_pixels():
    splat = device.build_filter(torch.zeros(40, 40, 3, dtype=torch.uint8), _kernels((40, 40)))[0]
    assert splat.offsets.diff().max() == device.RUN_LENGTH


def test_iterating_never_reads_a_value():
    # A meta tensor has no values, so whatever would wait for a GPU raises an error.
    stages, prior = _filter_and_prior("cpu")
    blind = [
        replace(stage, **{name: part.to("meta") for name, part in vars(stage).items() if part is not None})
        for stage in stages
    ]
    assert device.mean_field(prior.to("meta"), blind, iterations=2).shape == prior.shape


@pytest.mark.cuda
def test_iterating_never_waits_for_the_gpu():
    stages, prior = _filter_and_prior("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        beliefs = device.mean_field(prior, stages, iterations=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert beliefs.isfinite().all()
