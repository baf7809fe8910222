import pytest
import torch

from outside_models import built, define, run, spec_of
from segrepro.adapters.support.weights import save_tensors, save_weights
from segrepro.errors import InputError
from segrepro.workflows.models import resolve_model
from segrepro.workflows.request import Request
from user_folders import make_folder, write

MODULE = "segrepro.adapters.module:Module"
TOML = f"""
adapter = "{MODULE}"
[parameters]
code_path = "model.py"
factory = "model:make"
mean = [0.1, 0.2, 0.3]
"""
CODE = "from torch import nn\n\ndef make(classes, kernel=1):\n    return nn.Conv2d(3, classes, kernel)\n"


@pytest.fixture
def catalog(tmp_path):
    write(tmp_path / "mine/models/model.py", CODE)
    define(tmp_path / "mine/models", TOML)
    return tmp_path / "mine"


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """An importable module that leaves a mark when it is imported."""
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    for name in "stranger", "model":
        write(tmp_path / f"elsewhere/{name}.py", f"import os\nos.mkdir({str(tmp_path / 'ran')!r})\n{CODE}")
    yield tmp_path / "elsewhere"
    assert not (tmp_path / "ran").exists()


def checkpoint(folder, **model):
    metadata = {"model": {"name": "mine", "adapter": MODULE} | model, "classes": ["background", "cat", "dog"]}
    state = built(folder / "mine/models/mine.toml").state_dict()
    save_tensors(state, folder / "w.safetensors", metadata)
    return folder / "w.safetensors"


@pytest.mark.parametrize(
    "model",
    [
        {"adapter": "stranger:make"},
        {"adapter": "stranger.make"},
        {"adapter": "stranger:make\n"},
        {"adapter": "model:make"},
        {"parameters": {"factory": "stranger:make"}},
        {"parameters": {"factory": "stranger.make"}},
        {"parameters": {"factory": MODULE}},
        {"parameters": {"factory": "model:make", "arguments": {"kernel": 3}}},
        {"parameters": {"factory": "model:make", "other": ["stranger:make"]}},
        {"parameters": {"factory": "model:make"}, "parts": {"p": {"name": "p", "adapter": "stranger.make"}}},
    ],
)
def test_metadata_cannot_name_a_call_that_the_catalog_does_not(tmp_path, catalog, stranger, model):
    path, common = checkpoint(tmp_path, **model), ("--catalog", catalog, "--store", tmp_path / "runs")
    pets = make_folder(tmp_path / "pets")
    for command in ("evaluate", path, "--dataset", pets), ("predict", path, pets), ("models", "verify", path):
        refused = run(*command, *common)
        assert refused.exit_code == 2 and "which no model in the catalog names" in refused.stderr


def test_metadata_cannot_choose_the_file_that_runs(tmp_path, catalog, stranger):
    path = checkpoint(tmp_path, parameters={"factory": "model:make", "code_path": str(stranger / "model.py")})
    assert resolve_model(Request(tmp_path / "runs", [catalog]), str(path)).load(3).network.out_channels == 3
    builtin = spec_of("fcn-plus").model_dump(mode="json")
    builtin["parameters"] |= {"code_path": str(stranger / "model.py"), "trunk_path": str(stranger)}
    parameters = resolve_model(
        Request(tmp_path / "runs"), str(checkpoint(tmp_path, **builtin))
    ).spec.parameters
    assert parameters["code_path"] == parameters["trunk_path"] == ""


def test_a_checkpoint_brings_its_preprocessing_and_classes_once_its_catalog_is_given(tmp_path, catalog):
    toml, path = catalog / "models/mine.toml", tmp_path / "w.safetensors"
    save_weights(built(toml), path, spec_of(toml), ["sky", "sea:calm", "land"])
    with pytest.raises(InputError, match="--catalog"):
        resolve_model(Request(tmp_path / "runs"), str(path))
    write(toml, TOML.replace("mean = [0.1, 0.2, 0.3]", ""))
    loaded = resolve_model(Request(tmp_path / "runs", [catalog]), str(path)).load(3)
    assert loaded.class_names == ("sky", "sea:calm", "land")
    assert torch.allclose(loaded.pixel_mean.flatten(), torch.tensor([25.5, 51, 76.5]))
