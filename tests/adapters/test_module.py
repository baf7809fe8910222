from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outside_models import (
    CPU,
    Trap,
    assert_same_mask,
    built,
    define,
    failures,
    mask_of,
    normalised,
    photo,
    spec_of,
)
from segrepro.adapters.module import Module
from segrepro.adapters.support import wrapped
from segrepro.adapters.support.weights import load_weights, save_tensors
from segrepro.errors import InputError
from user_folders import write

CODE = """
from torch import nn

def make(num_classes, width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, num_classes, 1))
"""
TOML = """
adapter = "segrepro.adapters.module:Module"
{top}
[parameters]
code_path = "model.py"
factory = "model:make"
{parameters}
"""
Pair = namedtuple("Pair", ["aux", "main"])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels):
        return self.function(pixels)


def wrapping(function, classes=3, **parameters):
    return Module(classes, False, factory=lambda: Calling(function), **parameters)


def scores_of(adapter, images):
    return adapter.predict(images).scores["main"]


def own_model(folder, top="", parameters="", code=CODE):
    write(folder / "model.py", code)
    return define(folder, TOML.format(top=top, parameters=parameters))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("cut", [2, 8, 20])
def test_scores_short_by_a_margin_stop_and_the_advice_aligns_them(cut, stride):
    def unpadded(pixels):
        return F.avg_pool2d(pixels[..., cut:-cut, cut:-cut], stride)

    images = photo(128, 160)
    with pytest.raises(InputError, match=rf"only the centre.*margin = {cut}\..*whole image, set margin = 0"):
        scores_of(wrapping(unpadded), images)
    expected = F.avg_pool2d(normalised(images), stride)
    assert torch.allclose(scores_of(wrapping(unpadded, margin=cut), images), expected, atol=1e-5)
    assert torch.allclose(
        scores_of(wrapping(unpadded, margin=0), images), unpadded(normalised(images)), atol=1e-5
    )


@pytest.mark.parametrize("stride", [2, 3, 8, 14, 32])
@pytest.mark.parametrize("rounds_up", [False, True])
def test_a_stride_is_never_taken_for_a_margin(stride, rounds_up):
    adapter = wrapping(lambda pixels: F.max_pool2d(pixels, stride, ceil_mode=rounds_up))
    for side in range(32, 140, 3):
        assert scores_of(adapter, photo(side, 65)).shape[2] in (side // stride, side // stride + 1)


def test_a_margin_is_not_taken_for_an_odd_stride():
    with pytest.raises(InputError, match="margin = 16"):
        scores_of(wrapping(lambda pixels: F.avg_pool2d(pixels[..., 16:-16, 16:-16], 8)), photo(256, 256))


def test_weights_that_were_trained_on_the_first_output_keep_it(tmp_path):
    adapter = wrapping(lambda pixels: (pixels, -pixels))
    save_tensors(adapter.state_dict(), tmp_path / "w.safetensors", {"classes": ["a", "b", "c"]})
    load_weights(adapter, tmp_path / "w.safetensors")
    assert torch.allclose(scores_of(adapter, photo()), normalised(photo()), atol=1e-5)


def test_the_network_gets_normalised_pixels():
    images = torch.tensor([0, 51, 255], dtype=torch.uint8).view(1, 3, 1, 1)
    adapter = wrapping(lambda pixels: pixels, mean=[0.5, 0.1, 0], std=[0.25, 0.1, 1])
    assert scores_of(adapter, images).flatten().tolist() == pytest.approx([-2, 1, 1])


@pytest.mark.parametrize(
    ("returning", "output"),
    [
        (lambda x: x, None),
        (lambda x: {"aux": -x, "out": x}, None),
        (lambda x: {"anything": x, "loss": None}, None),
        (lambda x: {"a": -x, "b": x}, "b"),
        (lambda x: (x[:, :1], x, x.mean()), None),
        (lambda x: Pair(-x, x), 1),
        (lambda x: [-x, x], 1),
        (lambda x: Pair(-x, x), "main"),
        (lambda x: SimpleNamespace(hidden=-x, logits=x), None),
    ],
)
def test_logits_are_found_in_what_networks_return(returning, output):
    assert torch.allclose(
        scores_of(wrapping(returning, output=output), photo()), normalised(photo()), atol=1e-5
    )


@pytest.mark.parametrize(
    ("returning", "parameters", "message"),
    [
        (lambda x: {"a": x, "b": x}, {}, "output = 'a' takes.*output = 'b' takes"),
        (lambda x: [F.avg_pool2d(x, 8), x, x[:, :1]], {}, "2 outputs.*output = 0 .*output = 1 "),
        (lambda x: {"a": x, "b": x}, {"output": "c"}, "one of: a, b"),
        (lambda x: x.argmax(1), {}, "before any argmax"),
        (lambda x: x[:, :2], {}, "scores 2 classes, and 3"),
        (lambda x: x[:, :1], {"classes": 2}, "one channel for two classes"),
        (lambda x: x + F.interpolate(F.max_pool2d(x, 2), scale_factor=2), {}, "size_multiple"),
        (lambda x: x, {"mean": [123.7, 116.3, 103.5]}, "Divide them by 255"),
        (lambda x: x, {"std": [0, 1, 1]}, "parameter std"),
        (lambda x: x, {"trunk": ["encoder"]}, 'unknown submodule "encoder"'),
    ],
)
def test_faults_name_their_fix(returning, parameters, message):
    with pytest.raises(InputError, match=message):
        wrapping(returning, **parameters).predict(photo())


@pytest.mark.parametrize("probabilities", [False, True])
def test_one_channel_is_the_second_of_two_classes(probabilities):
    finish = torch.sigmoid if probabilities else torch.clone
    adapter = wrapping(lambda x: finish(x[:, :1]), classes=2, probabilities=probabilities)
    expected = normalised(photo())[:, 0].sigmoid()
    assert torch.allclose(scores_of(adapter, photo()).softmax(1)[:, 1], expected, atol=1e-5)


def test_padding_is_cut_off_again():
    def halving(pixels):
        assert pixels.shape[2:] == (64, 96)
        return F.avg_pool2d(pixels, 2)

    padded = F.pad(normalised(photo()), (0, 26, 0, 19))
    expected = F.interpolate(halving(padded), scale_factor=2, mode="bilinear")[0, :, :45, :70].argmax(0)
    assert_same_mask(mask_of(wrapping(halving, size_multiple=32), photo()), expected)


def test_a_large_image_loses_its_padding_at_the_networks_resolution(monkeypatch):
    monkeypatch.setattr(wrapped, "MAX_UPSAMPLED_SCORES", 0)

    def cell_centres(pixels):
        rows, columns = torch.meshgrid(torch.arange(2.0, 64, 4), torch.arange(2.0, 96, 4), indexing="ij")
        return torch.stack([rows, columns])[None]

    rows, columns = scores_of(wrapping(cell_centres, classes=2, size_multiple=32), photo(45, 70))[0]
    assert rows.shape == (12, 18)
    assert torch.allclose(rows[1:, 0], (torch.arange(1, 12) + 0.5) * 45 / 12, atol=1e-4)
    assert torch.allclose(columns[0, 1:], (torch.arange(1, 18) + 0.5) * 70 / 18, atol=1e-4)


def test_a_fixed_input_size_leaves_the_scores_at_that_size():
    assert scores_of(wrapping(lambda x: x, input_size=[16, 24]), photo()).shape == (1, 3, 16, 24)


def test_a_network_that_calls_view_survives_the_channels_last_layout():
    flatten = Calling(lambda maps: maps.view(len(maps), -1).view(maps.shape))
    network = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), flatten)
    expected = network(normalised(photo()))
    adapter = CPU.place(Module(3, False, factory=lambda: network))
    assert torch.allclose(scores_of(adapter, photo()), expected, atol=1e-5)
    assert not network[0]._forward_hooks


def test_a_factory_beside_its_definition_keeps_the_contract(tmp_path):
    toml = own_model(tmp_path, parameters='arguments = { width = 6 }\ntrunk = ["0"]')
    adapter = built(toml)
    assert adapter.trunks() == [adapter.network[0]] and adapter.network[0].out_channels == 6
    assert failures(adapter, spec_of(toml)) == []


def test_two_files_of_one_name_stay_apart(tmp_path):
    first = built(own_model(tmp_path / "a"))
    second = built(own_model(tmp_path / "b", code=CODE.replace("width=4", "width=5")))
    assert (first.network[0].out_channels, second.network[0].out_channels) == (4, 5)


def test_each_file_imports_its_own_neighbours(tmp_path):
    for width in 4, 5:
        write(tmp_path / f"{width}/layers.py", CODE.replace("width=4", f"width={width}"))
        adapter = built(own_model(tmp_path / str(width), code="from layers import make"))
        assert adapter.network[0].out_channels == width


IMPORTS_LATE = """
import importlib.util, pathlib, sys
from importlib import import_module
from torch import nn

sys.path.append(str(pathlib.Path(__file__).parent / "lib"))

class make(nn.Module):
    def __init__(self, num_classes):
        super().__init__()

    def forward(self, images):
        assert importlib.util.find_spec("json")
        return images * importlib.import_module("gain").GAIN + import_module(".offset", "deep").OFFSET
"""


def test_forward_may_import_its_own_neighbours_by_name(tmp_path):
    networks = {}
    for number in 2, 3:
        write(tmp_path / f"{number}/gain.py", f"GAIN = {number}")
        write(tmp_path / f"{number}/lib/deep/__init__.py", "")
        write(tmp_path / f"{number}/lib/deep/offset.py", f"OFFSET = {10 * number}")
        networks[number] = built(own_model(tmp_path / str(number), code=IMPORTS_LATE)).network
    assert [networks[number](torch.ones(1)).item() for number in (2, 3, 2)] == [22, 33, 22]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('code_path = "model.py"', "", 'add code_path = "model.py"'),
        ("model.py", "absent.py", "no Python file"),
        ("model:make", "model.make", "not of the form"),
        ("model:make", "model:absent", "cannot import model:absent"),
        ("factory =", "arguments = { depth = 2 }\nfactory =", "unexpected keyword argument 'depth'"),
        ("factory =", "meen = 0\nfactory =", 'Did you mean "mean"'),
        ("factory =", 'class_names = "a,b"\nfactory =', "list of names"),
    ],
)
def test_a_faulty_definition_names_its_fix(tmp_path, old, new, message):
    toml = own_model(tmp_path)
    with pytest.raises(InputError, match=message):
        built(write(toml, toml.read_text().replace(old, new)))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model."])
def test_another_programs_state_dict_loads(tmp_path, prefix):
    state = {name: tensor + 1 for name, tensor in built(own_model(tmp_path)).network.state_dict().items()}
    others = {"loss.weight": torch.ones(3)} if prefix == "model." else {}
    torch.save({"state_dict": {prefix + name: t for name, t in state.items()} | others}, tmp_path / "w.ckpt")
    loaded = built(own_model(tmp_path, top='weights = "w.ckpt"')).network.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())


def test_weights_that_cannot_be_had_are_an_error(tmp_path):
    toml = own_model(tmp_path, top='weights = "w.pt"')
    with pytest.raises(InputError, match="No weights at"):
        built(toml)
    torch.save({"0.weight": torch.ones(4, 3, 3, 3)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="does not fit"):
        built(toml)


def test_a_checkpoint_runs_no_pickled_code(tmp_path):
    torch.save({"0.weight": Trap(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="could run code"):
        built(own_model(tmp_path, top='weights = "w.pt"'))
    assert not (tmp_path / "ran").exists()
