"""A result is reused only while all that decided it is unchanged, and never for another model."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open

import segrepro
from segrepro.adapters.support.weights import read_metadata, read_tensors, save_tensors
from segrepro.catalog.code import Code
from segrepro.catalog.identity import contents_digest
from user_folders import write

TRAIN = "train net.toml --dataset pets"


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize("name", ["net.toml", "net-pets"])
@pytest.mark.parametrize(
    ("file", "old", "new"), [("blocks.py", "ReLU", "Tanh"), ("net.py", "activation(),", "nn.Tanh(),")]
)
def test_editing_any_file_gives_a_new_score_and_undoing_it_the_old_one(user, name, file, old, new):
    """ReLU and Tanh have the same length, so Python's own bytecode check would miss the edit."""
    key = user.json(TRAIN)["key"]
    before = user.miou(name)
    edit(file, old, new)
    assert user.miou(name) != before
    edit(file, new, old)
    assert user.miou(name) == before
    edit(file, old, new)
    assert user.json(TRAIN)["key"] != key


IMPORT = "from blocks import activation"
WAYS_TO_BLOCKS = {
    "an import": (IMPORT, "blocks.py"),
    "in the factory": (f"def activation():\n    {IMPORT}\n    return activation()", "blocks.py"),
    "in a neighbour's forward": ("from late import activation", "blocks.py"),
    "by value": (
        "import importlib\ndef activation():\n    return importlib.import_module('blocks').activation()",
        "blocks.py",
    ),
    "from the folder above": (
        "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parents[1]))\n"
        "from common.blocks import activation",
        "../common/blocks.py",
    ),
    "a file in a named folder": (
        "import pathlib\nKIND = pathlib.Path(__file__).parent / 'configs' / 'kind.yaml'\n"
        "def activation():\n    return nn.ReLU() if 'ReLU' in KIND.read_text() else nn.Tanh()",
        "configs/kind.yaml",
    ),
}
LATE = f"""
from torch import nn
class activation(nn.Module):
    def forward(self, x):
        {IMPORT}
        return activation()(x)
"""


@pytest.mark.parametrize(("source", "file"), WAYS_TO_BLOCKS.values(), ids=WAYS_TO_BLOCKS)
def test_two_checkouts_each_run_their_own_code_and_an_edit_is_stale(user, monkeypatch, source, file):
    for home in Path("old/model"), Path("new/model"):
        write(home / "net.py", Path("net.py").read_text().replace(IMPORT, source))
        write(home / "late.py", LATE)
        shutil.copy("net.toml", home)
        write((home / file).resolve(), Path("blocks.py").read_text())
    edit(f"new/model/{file}", "ReLU", "Tanh")
    edit("study.toml", '"net.toml", dataset = "pets" }', '"old/model/net.toml", dataset = "pets" }')
    edit(
        "study.toml",
        '"net.toml", dataset = "pets", set = { arguments.width = 6 }',
        '"new/model/net.toml", dataset = "pets"',
    )
    # As in a notebook, the current folder has a module of the same name, which is loaded already.
    edit("blocks.py", "ReLU", "Sigmoid")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "blocks", None)
    del sys.modules["blocks"]
    mine, path = importlib.import_module("blocks"), list(sys.path)

    user("reproduce study.toml")
    images = torch.randn(1, 3, 4, 4)
    for run, activation in ("a", torch.relu), ("b", torch.tanh):
        layers = segrepro.load(run).adapter.network
        assert torch.equal(layers[1](images), activation(images))
    assert (
        sys.modules["blocks"] is mine
        and [each for each in sys.path if each in path or "project" in each] == path
    )
    edit(f"old/model/{file}", "ReLU", "Tanh")
    scores = {cell["row"]: cell["measured"] for cell in user.json("report study.toml")["cells"]}
    assert scores["A"] is None and scores["B"] is not None


CALLS = {
    "an import": ("import helper", "helper.py"),
    "an import in a function": ("def f():\n    from helper import x", "helper.py"),
    "a package's relative import": ("from pack.a import x", "pack/b.py"),
    "a package's __init__": ("import pack.b", "pack/__init__.py"),
    "an import by value": ("import importlib\nimportlib.import_module('hel' + 'per')", "helper.py"),
    "a folder put on the path": ("import sys\nsys.path.append('../lib')\nimport far", "../lib/far.py"),
    "a configuration file": ("open('depth.yaml')", "depth.yaml"),
    "a linked package": ("import linked.far", "../lib/far.py"),
}


@pytest.mark.parametrize(("source", "changed"), CALLS.values(), ids=CALLS)
def test_code_identity_follows_each_way_to_load_a_file(tmp_path, source, changed):
    home = tmp_path / "model"
    for name in "helper.py", "pack/__init__.py", "pack/b.py", "../lib/far.py", "depth.yaml":
        write(home / name, "x = 1")
    write(home / "pack/a.py", "from .b import x")
    (home / "linked").symlink_to(tmp_path / "lib")

    def identity():
        return Code().add("net:make", str(home / "net.py")).identity(training=True)

    write(home / "net.py", source)
    before = identity()
    write(home / changed, "x = 2")
    assert identity() != before


def test_code_identity_leaves_out_what_does_not_run_and_what_is_written(tmp_path):
    source = "import torch\nopen('calls.txt', 'a')\nif __name__ == '__main__':\n    import script"
    for name in "calls.txt", "script.py", "unused.py":
        write(tmp_path / name, "")
    code = Code().add("net:make", str(write(tmp_path / "net.py", source)))
    assert code.identity(training=True) == []
    assert any(line.startswith("torch 2.") for line in code.identity(training=False))


def test_an_importable_module_is_followed_and_loaded_again(user, monkeypatch):
    for old, new in ("net.py", "importable_net.py"), ("blocks.py", "importable_blocks.py"):
        write(Path("source", new), Path(old).read_text().replace("from blocks", "from importable_blocks"))
    monkeypatch.syspath_prepend(Path("source").resolve())
    edit("net.toml", 'code_path = "net.py"\nfactory = "net:', 'factory = "importable_net:')
    run = segrepro.train("net.toml", "pets", catalogs="shelf")
    before = segrepro.evaluate(run, "pets").miou
    edit("source/importable_blocks.py", "ReLU", "Tanh")
    assert segrepro.evaluate(run, "pets").miou != before


def test_a_folders_digest_follows_links_and_survives_a_circle(tmp_path):
    write(tmp_path / "elsewhere/a.txt", "one")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "folder")
    before = contents_digest(tmp_path / "folder")
    write(tmp_path / "elsewhere/a.txt", "two")
    assert contents_digest(tmp_path / "folder") != before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("blocks.py", "ReLU", "Tanh"), ("net.py", "activation(),", "nn.Tanh(),"), ("net.toml", "8", "7")],
)
def test_models_whose_files_share_a_name_never_share_a_run(user, file, old, new):
    for name in "net.py", "blocks.py", "net.toml":
        write(Path("other", name), Path(name).read_text())
    edit(f"other/{file}", old, new)
    user(TRAIN)
    own = user.miou("net.toml")
    assert "no run has this definition" in user("evaluate other/net.toml --dataset pets", 2).stderr
    user("train other/net.toml --dataset pets")
    assert user.miou("net.toml") == own != user.miou("other/net.toml")
    assert user.unreferenced() == []


def test_a_definition_finds_only_a_run_on_this_data_and_in_this_profile(user):
    user(f"{TRAIN} --set steps=5")
    assert "in the paper profile" in user("evaluate net.toml --dataset pets --profile paper", 2).stderr
    user(f"{TRAIN} --set lr=0.01 --name second")
    several = user("evaluate net.toml --dataset pets", 2).stderr
    assert "Several runs" in several and "steps=5" in several and "second" in several
    assert user.json("evaluate net.toml --dataset pets --set steps=5")["run"] == "net-pets"
    assert "has these settings" in user("evaluate net.toml --dataset pets --set schedule_factor=2", 2).stderr
    for kind in "images", "masks":
        Path(f"pets/{kind}/train/000.png").unlink()
    assert "trained on pets as it is now" in user("evaluate net.toml --dataset pets --set steps=5", 2).stderr


@pytest.mark.parametrize(
    "command", [TRAIN, "evaluate net.toml --dataset pets", "reproduce study.toml --rows a"]
)
def test_a_reused_result_says_so_and_fresh_runs_it_again(user, command):
    if command.startswith("evaluate"):
        user(TRAIN)
    assert user.json(command)["reused"] is False
    again = user(f"{command} --json")
    assert json.loads(again.stdout)["reused"] is True and "--fresh" in again.stderr
    fresh = user(f"{command} --json --fresh")
    assert json.loads(fresh.stdout)["reused"] is False
    assert ("] train" in fresh.stderr) == (not command.startswith("evaluate"))


def test_fresh_weights_never_keep_the_old_score(user):
    user(TRAIN)
    pasted = write(
        Path("runs/jobs", user.json("evaluate net-pets --dataset pets")["key"], "server-a.json"), "{}"
    )
    user(f"{TRAIN} --fresh")
    assert not pasted.exists() and pasted.with_suffix(".earlier").exists()
    assert user.listed()["net-pets"]["miou"] is None
    assert user.json("evaluate net-pets --dataset pets")["reused"] is False


@pytest.mark.parametrize("copied", [False, True])
def test_a_moved_or_copied_project_keeps_its_runs_and_runs_its_own_code(user, tmp_path, monkeypatch, copied):
    weights = user.json(TRAIN)["weights"]
    assert str(tmp_path) not in json.dumps(safe_open(weights, "np").metadata())
    expected = segrepro.evaluate("net-pets", "pets").miou
    (shutil.copytree if copied else shutil.move)(tmp_path / "project", tmp_path / "new/place")
    if copied:
        edit(tmp_path / "project/blocks.py", "ReLU", "Tanh")
    monkeypatch.chdir(tmp_path / "new/place")
    assert user.json(TRAIN)["reused"]
    assert user.miou("net-pets") == user.miou("net.toml") == expected
    user("predict net-pets pets/images/val")


def test_an_edit_shows_in_a_copy_of_a_project_from_version_0_1(user, tmp_path, monkeypatch):
    """That version kept no digest of code in its index, and absolute paths in its weights."""
    user("reproduce study.toml --rows a")
    before = user.miou("a")
    (index,), (weights,) = Path("runs").glob("index/*/*/a.json"), Path("runs").glob("jobs/*/weights.*")
    fields = json.loads(index.read_text())
    index.write_text(json.dumps({key: fields[key] for key in fields.keys() - {"code", "own_definitions"}}))
    metadata = read_metadata(weights)
    metadata["model"]["parameters"]["code_path"] = str(Path("net.py").resolve())
    save_tensors(read_tensors(weights), weights, metadata)
    weights.with_name("trained-here").write_text("")

    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy"))
    assert user.json("report study.toml")["cells"][0]["measured"] == pytest.approx(before)
    edit("net.py", "activation(),", "nn.Tanh(),")
    assert "stale" in user("report study.toml", 3).stderr
    assert user.miou("a") != before


def test_a_fine_tuned_run_is_not_listed_with_its_starting_weights_score(user):
    shutil.copy(user.json(f"{TRAIN} --set steps=1 --name start")["weights"], "start.safetensors")
    write(Path("tuned.toml"), 'weights = "start.safetensors"\n' + Path("net.toml").read_text())
    user("train tuned.toml --dataset pets")
    start = user.json("evaluate tuned.toml --dataset pets")
    assert user.listed()["tuned-pets"]["miou"] is None
    assert user.miou("tuned-pets") == user.listed()["tuned-pets"]["miou"] != start["miou"]
    assert user.listed()[start["run"]]["miou"] == start["miou"]


@pytest.mark.parametrize("model", ["net-pets", "tuned-others", "copy.safetensors"])
def test_a_run_is_never_scored_on_an_image_that_it_trained_on(user, model):
    shutil.copy(user.json(TRAIN)["weights"], "copy.safetensors")
    for name in "net.py", "blocks.py", "net.toml":
        write(Path("shelf/models", name), Path(name).read_text())
    shutil.copytree("pets", "others")
    for kind in "images", "masks":
        Image.open(f"others/{kind}/train/003.png").save(f"others/{kind}/val/renamed.tif")
        Path(f"others/{kind}/train/003.png").unlink()
    write(Path("tuned.toml"), 'weights = "copy.safetensors"\n' + Path("net.toml").read_text())
    user("train tuned.toml --dataset others")
    assert "trained on 1 of the 4 images" in user(f"evaluate {model} --dataset others", 2).stderr
    with pytest.raises(segrepro.InputError, match="renamed"):
        segrepro.evaluate(model, "others", catalogs="shelf")
    assert "no test of it" in user(f"evaluate {model} --dataset pets --split train").stderr
