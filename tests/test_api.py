import numpy as np
import pytest
import torch
from torch import nn

import segrepro
from outside_models import as_array, define, photo, run_json
from segrepro.protocols import Prediction
from user_folders import opened, save, write

PLAIN = {"mean": [0], "std": [1], "device": "cpu", "precision": "float32"}


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """Each pixel's class is its brightest channel."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train/a", "val/b", "val/c"]):
        pixels = as_array(photo(seed=seed)) // 4 * 4 + np.arange(3, dtype=np.uint8)
        save(tmp_path / f"colours/images/{name}.png", pixels)
        save(tmp_path / f"colours/masks/{name}.png", pixels.argmax(2).astype(np.uint8))
    write(tmp_path / "colours/classes.txt", "red\ngreen\nblue\n")
    return tmp_path / "colours"


class Brightest:
    def predict(self, images):
        return Prediction({"main": images.float()})


class WithItsOwnPredict(nn.Identity):
    def predict(self, pixels):
        raise AssertionError("this is no adapter")


def test_it_takes_modules_and_adapters_and_each_kind_of_dataset(colours):
    for dataset in colours, "colours", opened(colours):
        assert segrepro.evaluate(nn.Identity(), dataset, **PLAIN).miou == 100
    assert segrepro.evaluate(WithItsOwnPredict(), colours, **PLAIN).miou == 100
    assert segrepro.evaluate(Brightest(), colours, split="train").images == 1
    assert segrepro.evaluate(nn.Identity(), colours, **PLAIN | {"mean": [0.5, 0, 0]}).miou < 90


def test_options_and_scorers_reach_the_result(colours):
    scores = segrepro.evaluate(Brightest(), colours, boundary=True, scorers=["truth-filter"], out="first")
    assert scores.boundary_iou == 100 and scores.protocol.options == {"boundary": True}
    assert "truth-filter" in scores.evaluation.counts
    segrepro.evaluate(nn.Identity(), colours, boundary=True, out="second")
    assert run_json("compare", "first", "second")


def test_a_name_scores_as_the_command_does(colours):
    arguments = "arguments = { in_channels = 3, out_channels = 3, kernel_size = 1 }"
    adapter = 'adapter = "segrepro.adapters.module:Module"'
    toml = define(colours.parent, f'{adapter}\n[parameters]\nfactory = "torch.nn:Conv2d"\n{arguments}')
    with pytest.raises(segrepro.InputError, match="no weights of its own"):
        segrepro.evaluate(toml, colours)
    trained = run_json("train", toml, "--dataset", colours, "--set", "steps=2")
    expected = run_json("evaluate", trained["run"], "--dataset", colours)["miou"]
    assert (
        segrepro.evaluate(toml, colours).miou == segrepro.evaluate(trained["run"], colours).miou == expected
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("classes", [3, 4])
def test_the_callers_module_is_left_as_it_was_even_after_an_error(colours, device, classes):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout().eval(), nn.Conv2d(4, classes, 3)
    )
    network(torch.rand(2, 3, 8, 8)).sum().backward()

    def condition():
        tensors = [*network.parameters(), *network.buffers(), *(p.grad for p in network.parameters())]
        modes = [layer.training for layer in network.modules()]
        return modes, [(t.data_ptr(), t.device, t.stride(), t.requires_grad, t.tolist()) for t in tensors]

    before = condition()
    if classes == 3:
        assert segrepro.evaluate(network, colours, device=device, margin=0).images == 2
    else:
        with pytest.raises(segrepro.InputError, match="scores 4 classes"):
            segrepro.evaluate(network, colours, device=device)
    assert condition() == before
    network(torch.rand(2, 3, 8, 8)).sum().backward()


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (nn.Identity(), {"test_flop": True}, 'Did you mean "test_flip"'),
        (nn.Identity(), {"window": -1}, "window"),
        (Brightest(), {"mean": [0]}, "prepares its own input"),
        (nn.Identity(), {"mean": [0, 0], "std": 0.5}, "each of 3 channels"),
        ("demo", {"dataset": nn.Identity()}, "Give the model first"),
        (object(), {}, "predict"),
        (nn.Identity(), {"dataset": "sift-flow"}, "needs its files"),
    ],
)
def test_faults_name_their_fix(colours, model, keywords, message):
    with pytest.raises(segrepro.InputError, match=message):
        segrepro.evaluate(model, **{"dataset": colours} | keywords)
