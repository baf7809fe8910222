from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from outside_models import as_array, define, photo, run, run_json
from user_folders import make_folder, save, write

TOML = """
adapter = "segrepro.adapters.module:Module"
weights = "w.pt"
[parameters]
factory = "torch.nn:Conv2d"
arguments = { in_channels = 3, out_channels = 3, kernel_size = 1, bias = false }
mean = [0]
std = [1]
class_names = ["red", "green", "blue"]
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": torch.eye(3).view(3, 3, 1, 1)}, "w.pt")
    define(tmp_path, TOML)
    for seed, name in enumerate(["photos/a.png", "photos/more/b.png"]):
        save(Path(name), as_array(photo(seed=seed)))


@pytest.mark.parametrize("options", [(), ("--set", "test_flip=true", "--set", "window=32")])
def test_it_writes_the_models_masks(options):
    written = run_json("predict", "mine.toml", "photos", "--set", "precision=float32", *options)
    assert [files["mask"] for files in written] == [f"predicted/predictions/{n}.png" for n in ("a", "more/b")]
    for seed, files in enumerate(written):
        assert (np.asarray(Image.open(files["mask"])) == as_array(photo(seed=seed)).argmax(2)).mean() > 0.99
        assert Image.open(files["overlay"]).size == (70, 45)
    assert not Path("runs").exists()


def test_a_trained_run_needs_no_class_list():
    pets = make_folder(Path("pets"))
    write(Path("mine.toml"), TOML.replace('weights = "w.pt"', "").partition("class_names")[0])
    assert "Run `segrepro train mine.toml` first" in run("predict", "mine.toml", "photos").stderr
    run_json("train", "mine.toml", "--dataset", pets, "--set", "steps=1")
    for name in "mine-pets", "mine.toml":
        assert len(run_json("predict", name, "photos/a.png")) == 1
    assert "predicts 3 classes, not 5" in run("predict", "mine-pets", "photos", "--classes", 5).stderr


def test_class_names_in_a_definition_are_held_against_the_dataset():
    refused = run("evaluate", "mine.toml", "--dataset", make_folder(Path("pets")))
    assert refused.exit_code == 2 and 'class 0 is "red" in the model and "background"' in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mine.toml", "absent.jpg"), "no image at absent.jpg"),
        (("absent.safetensors", "photos"), "No weights at"),
        (("absent.onnx", "photos"), "No ONNX file at"),
        (("photos", "mine.toml"), "Give the model first"),
        (("fcn-plus", "photos"), "no weights of its own"),
        (("mine.toml", "photos", "--set", "test_flop=true"), 'Did you mean "test_flip"'),
        (("mine.toml", "photos", "--set", "boundary=true"), "concerns scoring"),
        (("mine.toml", "photos", "--classes", "classes.txt"), 'class 1 is "green" in the model and "blue"'),
    ],
)
def test_faults_name_their_fix(arguments, message):
    write(Path("classes.txt"), "red\r\nblue\r\ngreen\r\n")
    refused = run("predict", *arguments)
    assert refused.exit_code == 2 and message in refused.stderr and not Path("predicted").exists()


@pytest.mark.parametrize(
    ("classes", "painted"),
    [
        ("1,red\n2,green\n3,blue", np.uint8([1, 2, 3])),
        ("0,red\n128,green\n255,blue", np.uint8([0, 128, 255])),
        ("0,red\n255,green\n1000,blue", np.uint16([0, 255, 1000])),
        ("red:128,0,0\ngreen:0,0,0\nblue:0,128,0", np.uint8([[128, 0, 0], [0, 0, 0], [0, 128, 0]])),
    ],
)
def test_masks_written_for_a_dataset_score_as_the_model_does(classes, painted):
    labels = np.arange(64).reshape(8, 8) % 3
    save(Path("own/images/val/a.png"), 255 * np.eye(3, dtype=np.uint8)[labels])
    save(Path("own/masks/val/a.png"), painted[labels])
    write(Path("own/classes.txt"), classes)
    run_json("predict", "mine.toml", "own/images/val", "--dataset", "own")
    assert run_json("score", "predicted/predictions", "--dataset", "own")["miou"] == 100
    refused = run("predict", "mine.toml", "photos", "--dataset", make_folder(Path("pets")))
    assert refused.exit_code == 2 and 'class 0 is "red" in the model' in refused.stderr
