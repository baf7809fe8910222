import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from segrepro.cli.main import main
from user_folders import IDS, make_folder, save, save_photo, write


def run(*arguments):
    return CliRunner().invoke(main, ["data", *map(str, arguments)], catch_exceptions=False)


def test_check_counts_the_classes_of_a_sound_dataset(tmp_path):
    make_folder(tmp_path, classes="<b>\n=1+1\n007\nnever")
    text, found = run("check", tmp_path), json.loads(run("check", tmp_path, "--json").stdout)
    assert text.exit_code == 0 and "No faults." in text.stdout
    assert re.search(r"^007 +16\.67% +2 +16\.67% +1$", text.stdout, re.MULTILINE)
    train = found["splits"]["train"]
    assert (train["class_pixels"], train["class_images"], train["void_pixels"]) == (
        [12, 6, 4, 0],
        [2, 2, 2, 0],
        2,
    )
    assert found["overlap"] == {"train/val": []} and "no pixel in train: never" in found["notes"][0]


def test_check_finds_every_faulty_file_in_one_pass(tmp_path):
    names = ["range", "size", "cut", "lossy", "lonely", "twice", "both", "sound"]
    make_folder(tmp_path, [*(f"train/{name}" for name in names), "val/sound"])
    images, masks = tmp_path / "images/train", tmp_path / "masks/train"
    save(masks / "range.png", IDS + 7)
    save(masks / "size.png", IDS[:2])
    (masks / "cut.png").write_bytes((masks / "cut.png").read_bytes()[:50])
    save(masks / "lossy.png", IDS, format="JPEG")
    (masks / "lonely.png").unlink()
    save(masks / "orphan.png", IDS + 9)
    save(masks / "twice.tif", IDS)
    write(images / "both.jpg", "")
    write(masks / "both.png", "")
    result = run("check", tmp_path, "--json")
    faults = json.loads(result.stdout)["faults"]
    assert result.exit_code == 2
    for expected in [
        "range.png holds the id 7",
        "size.png is 4×2",
        "cut.png is damaged",
        "lossy.png is a JPEG",
        "lonely.png is missing",
        "orphan.jpg is missing",
        "orphan.png holds the id 9",
        "twice.tif name the same image",
        "both.jpg is damaged",
        "both.png is damaged",
    ]:
        assert sum(expected in fault for fault in faults) == 1, expected
    assert not any("sound." in fault for fault in faults)


def test_check_lists_rotated_photos_and_copies_across_splits(tmp_path):
    make_folder(tmp_path)
    rotated = save_photo(tmp_path / "images/train/a.jpg", (4, 3), orientation=6)
    copy = shutil.copy(tmp_path / "images/train/b.jpg", tmp_path / "images/val/c.jpg")
    found = json.loads(run("check", tmp_path, "--json").stdout)
    assert found["rotated"] == [str(rotated)] and "share 1 images (b = c)" in found["faults"][0]
    assert found["copies"] == [[str(tmp_path / "images/train/b.jpg"), str(copy)]]


def test_check_refuses_overlap(tmp_path):
    make_folder(tmp_path, "ab")
    write(tmp_path / "train.txt", "a\nb")
    write(tmp_path / "val.txt", "b")
    result = run("check", tmp_path, "--json")
    assert result.exit_code == 2 and json.loads(result.stdout)["overlap"] == {"train/val": ["b"]}


def test_check_notices_binary_masks_of_two_kinds(tmp_path):
    make_folder(tmp_path, ids=np.uint8([[0, 1]]), classes="road\ncrack")
    save(tmp_path / "masks/train/b.png", np.uint8([[0, 255]]))
    assert 'hold void but no "crack": b.' in run("check", tmp_path).stdout


def test_check_accepts_a_subset_only_when_asked(tmp_path):
    (make_folder(tmp_path) / "masks/train/a.png").unlink()
    assert run("check", tmp_path).exit_code == 2
    result = run("check", tmp_path, "--allow-partial")
    assert result.exit_code == 0 and "train 1 of 2" in result.stdout


def test_list(tmp_path):
    for name, extra in [
        ("whole", ""),
        ("short", "splits.train = 9"),
        ("absent", ""),
        ("wrong", "colour = 1"),
    ]:
        write(tmp_path / f"datasets/{name}.toml", f'reader = "folder"\n{extra}')
        if name != "absent":
            make_folder(tmp_path / "data" / name)
    arguments = "list", "--catalog", tmp_path, "--data", tmp_path / "data"
    statuses = {row["name"]: row["status"] for row in json.loads(run(*arguments, "--json").stdout)}
    expected = {"whole": "complete", "short": "partial", "absent": "missing", "wrong": "faulty"}
    assert statuses.items() >= (expected | {"demo": "generated", "sift-flow": "missing"}).items()
    assert re.search(r"short +partial +3 +2 of 9 +1 ", run(*arguments).stdout)
    assert run("list", "--data", tmp_path / "nowhere").exit_code == 2


def test_fetch_takes_a_local_archive(tmp_path):
    make_folder(tmp_path / "source/pets")
    archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "source")
    fields = 'reader = "folder"\nterms = "For study."\n[[archives]]\nurls = []\nfilename = "pets.zip"'
    definition = write(tmp_path / "pets.toml", fields)
    result = run("fetch", definition, "--data", tmp_path / "data", "--archive", archive)
    assert result.exit_code == 0 and "For study." in result.stderr
    assert run("check", definition, "--data", tmp_path / "data").exit_code == 0


@pytest.mark.parametrize("command", ["check", "fetch"])
def test_a_mistyped_dataset_gets_a_suggestion(command):
    result = run(command, "siftflow")
    assert result.exit_code == 2 and 'Did you mean "sift-flow"' in result.stderr


def test_the_examples_of_the_how_to_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/add-a-dataset.md").read_text(encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, code in re.findall(r"^```(python|toml|sh)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if named := re.match(r"# (\S+\.(?:py|toml))\n", code):
            write(tmp_path / named[1], code)
        else:
            command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
            printed += subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.count("No faults.") == 3 and re.search(r"boxes +complete +2 ", printed)
