"""Set SEGREPRO_EXPORT_ALL=1 to try every built-in segmenter, which takes several minutes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import segrepro
from catalog_models import build_model, with_random_scorers
from outside_models import as_array, assert_same_mask, built, define, photo, run, run_json, spec_of
from segrepro.adapters.support.weights import load_weights, save_weights
from segrepro.catalog.catalog import Catalog
from user_folders import make_folder, save, write

pytest.importorskip("onnxscript")

NAMES = ["sky", "röad", "a|b", "tree", "car"]
NOT_ONE_GRAPH = ["oa-seg", "deconvnet-regions", "opn"]
SEGMENTERS = [
    name
    for name in Catalog().model_files
    if name not in NOT_ONE_GRAPH and Catalog().model(name).modality == "rgb"
]
ELSEWHERE = """
import json, sys
sys.modules["segrepro"] = None
import numpy as np, onnxruntime, torch
from PIL import Image

session, extra = onnxruntime.InferenceSession("m.onnx"), {"class_names": ""}
network = torch.export.load("m.pt2", extra_files=extra).module()
for name in "ab":
    images = np.float32(Image.open(f"photos/{name}.png")).transpose(2, 0, 1)[None] / 255
    np.save(f"{name}.npy", [session.run(None, {"images": images})[0], network(torch.tensor(images)).detach()])
print(f"[{session.get_modelmeta().custom_metadata_map['class_names']}, {extra['class_names']}]")
"""
OWN = """
from torch import nn
class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)
    def forward(self, x):
        return {}
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def weights_of(name):
    """Random weights, with statistics and biases under which a photo has several classes."""
    model = with_random_scorers(build_model(name))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    if name not in NOT_ONE_GRAPH:
        model.train().predict(torch.cat([photo(seed=seed) for seed in range(3)]))
    save_weights(model, Path("w.safetensors"), spec_of(name), NAMES)
    return "w.safetensors"


def own(forward="super().forward(x)"):
    write(Path("net.py"), OWN.format(forward))
    torch.save({"weight": torch.eye(3).view(3, 3, 1, 1), "bias": torch.zeros(3)}, "w.pt")
    parameters = 'code_path = "net.py"\nfactory = "net:Net"\nclass_names = ["background", "cat", "dog"]'
    return define(
        Path(), f'adapter = "segrepro.adapters.module:Module"\nweights = "w.pt"\n[parameters]\n{parameters}'
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SEGMENTERS if os.environ.get("SEGREPRO_EXPORT_ALL") else ["light-dcnn"])
def test_a_graph_gives_predicts_masks_at_two_sizes_without_segrepro(name):
    weights = weights_of(name)
    for file, size in ("a", (45, 70)), ("b", (160, 96)):
        save(Path(f"photos/{file}.png"), as_array(photo(*size)))
    written = run_json("predict", weights, "photos", "--set", "precision=float32")
    assert run_json("export", weights, "--to", "m.onnx") == {"file": "m.onnx"}
    assert segrepro.export(weights, to="m.pt2") == Path("m.pt2")

    printed = subprocess.run([sys.executable, "-c", ELSEWHERE], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert json.loads(printed.stdout) == [NAMES, NAMES]
    for file, paths in zip("ab", written, strict=True):
        for [logits] in np.load(f"{file}.npy"):
            assert_same_mask(
                torch.tensor(logits.argmax(0)), torch.tensor(np.array(Image.open(paths["mask"])))
            )
    for file in "m.onnx", "m.pt2":
        assert os.fsencode(Path(segrepro.__file__).parent) not in Path(file).read_bytes()


def test_segrepro_scores_its_own_onnx_file_as_the_model():
    pets = make_folder(Path("pets"))
    segrepro.export(own(), "m.onnx")
    model, graph = (run_json("evaluate", each, "--dataset", pets) for each in ("mine.toml", "m.onnx"))
    assert 0 < graph["miou"] == model["miou"]


def test_a_loaded_network_scores_as_its_definition():
    pets = make_folder(Path("pets"))
    expected = run_json("evaluate", own("super().forward(x).flip(1)"), "--dataset", pets)["miou"]
    network = segrepro.load("mine.toml")
    assert torch.equal(network.predict(photo()).scores["main"], network.adapter.scores(photo()))
    assert segrepro.evaluate(network, pets).miou == pytest.approx(expected)


def test_a_state_dict_has_its_librarys_names():
    smp = pytest.importorskip("segmentation_models_pytorch")
    theirs = smp.Unet("tu-test_resnet", encoder_weights=None, classes=2)
    torch.save(theirs.state_dict(), "w.pt")
    parameters = 'encoder = "tu-test_resnet"\nclass_names = ["a", "b"]'
    toml = define(
        Path(), f'adapter = "segrepro.adapters.smp:SMP"\nweights = "w.pt"\n[parameters]\n{parameters}'
    )
    exported = load_file(segrepro.export(toml, "m.safetensors"))
    torch.testing.assert_close(exported, dict(theirs.state_dict()), rtol=0, atol=0)
    with safe_open("m.safetensors", "pt") as file:
        assert json.loads(file.metadata()["class_names"]) == ["a", "b"]


@pytest.mark.parametrize("name", ["holistic-fcn-plus", "oa-seg"])
def test_a_state_dict_holds_every_part(name):
    segrepro.export(weights_of(name), "m.safetensors")
    load_weights(again := built(name, classes=len(NAMES), pretrained=False), Path("m.safetensors"))
    torch.testing.assert_close(dict(again.state_dict()), load_file("w.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["m.onnx", "m.pt2"])
def test_a_network_that_branches_on_size_is_refused_until_it_has_one(file):
    toml = own("super().forward(x) if x.shape[3] < 200 else -x")
    refused = run("export", toml, "--to", file)
    assert refused.exit_code == 2 and "--size HEIGHT WIDTH" in refused.stderr and not Path(file).exists()
    run_json("export", toml, "--to", file, "--size", 40, 300)


@pytest.mark.parametrize(
    ("model", "file", "message"),
    [
        ("oa-seg", "m.onnx", "cannot be one graph. Export its segmenter's run"),
        ("opn", "m.pt2", "gives no scores for pixels"),
        ("fcn-plus", "m.pth", ".onnx, .pt2 or .safetensors"),
        ("fcn-plus", "w.safetensors", "would overwrite the input"),
        ("fcn-plus", "theirs.onnx", "which segrepro did not write"),
    ],
)
def test_what_cannot_be_exported_is_explained_and_nothing_is_lost(model, file, message):
    write(Path("theirs.onnx"), "mine")
    weights = weights_of(model)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    refused = run("export", weights, "--to", file)
    assert refused.exit_code == 2 and message in refused.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
