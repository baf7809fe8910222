import numpy as np
import pytest

from outside_models import built, define, failures, run, run_json, spec_of
from user_folders import IDS, make_folder, save, write

PREDICTED = np.array([[0, 0, 1, 1], [0, 2, 1, 1], [0, 0, 2, 0]], np.uint8)
TOML = 'adapter = "segrepro.adapters.masks:Masks"\n[parameters]\npath = "theirs"\n'


@pytest.mark.parametrize("coloured", [False, True])
def test_stored_masks_score_as_worked_by_hand(tmp_path, coloured):
    colours = np.array([[0, 0, 0], [200, 0, 0], [0, 0, 200]], np.uint8)
    save(tmp_path / "theirs/c.PNG", colours[PREDICTED] if coloured else PREDICTED)
    write(tmp_path / "map.txt", "background:0,0,0\ncat:200,0,0\ndog:0,0,200\n")
    toml = define(tmp_path, TOML + ('label_map_path = "map.txt"' if coloured else ""))
    scores = run_json(
        "evaluate", toml, "--dataset", make_folder(tmp_path / "pets"), "--store", tmp_path / "runs"
    )
    assert scores["miou"] == pytest.approx(100 * (1 + 3 / 4 + 1 / 2) / 3)
    assert failures(built(toml), spec_of(toml)) == []


def test_a_missing_or_misfitting_mask_is_refused(tmp_path):
    toml, pets = define(tmp_path, TOML), make_folder(tmp_path / "pets")
    for name, ids, message in ("other", IDS, "have no prediction: c"), ("c", IDS[:2], "4×2"):
        save(tmp_path / f"theirs/{name}.png", ids)
        refused = run("evaluate", toml, "--dataset", pets, "--store", tmp_path / "runs")
        assert refused.exit_code == 2 and message in refused.stderr


def test_one_file_never_serves_two_images(tmp_path):
    save(tmp_path / "theirs/frame.png", PREDICTED)
    for number, name in enumerate(["train/a", "val/east/frame", "val/west/frame"]):
        save(tmp_path / f"pets/images/{name}.png", np.full((*IDS.shape, 3), number, np.uint8))
        save(tmp_path / f"pets/masks/{name}.png", IDS)
    write(tmp_path / "pets/classes.txt", "background\ncat\ndog\n")
    refused = run(
        "evaluate", define(tmp_path, TOML), "--dataset", tmp_path / "pets", "--store", tmp_path / "runs"
    )
    assert refused.exit_code == 2 and "east/frame" in refused.stderr


@pytest.mark.parametrize(
    ("listed", "ids"), [("background\ncat\ndog", [0, 1, 2]), ("9,background\n5,cat\n1,dog", [9, 5, 1])]
)
def test_masks_hold_the_ids_of_their_own_class_list(tmp_path, listed, ids):
    pets = make_folder(tmp_path / "pets", ids=PREDICTED + 1, classes="1,background\n2,cat\n3,dog\n")
    for name in ("c", "of another split"):
        save(tmp_path / f"theirs/{name}.png", np.array(ids, np.uint8)[PREDICTED])
    write(tmp_path / "map.txt", listed)
    toml = define(tmp_path, TOML + 'label_map_path = "map.txt"')
    assert run_json("evaluate", toml, "--dataset", pets, "--store", tmp_path / "runs")["miou"] == 100


@pytest.mark.parametrize("own_map", [False, True])
def test_colours_mean_the_datasets_classes_whatever_their_ids(tmp_path, own_map):
    classes = "1,background,0,0,0\n2,cat,200,0,0\n3,dog,0,0,200\n"
    pets = make_folder(tmp_path / "pets", ids=PREDICTED + 1, classes=classes)
    save(tmp_path / "theirs/c.png", 2 - PREDICTED, palette=[[0, 0, 200], [200, 0, 0], [0, 0, 0]])
    write(tmp_path / "map.txt", "background:0,0,0\ncat:200,0,0\ndog:0,0,200\n")
    toml = define(tmp_path, TOML + ('label_map_path = "map.txt"' if own_map else ""))
    assert run_json("evaluate", toml, "--dataset", pets, "--store", tmp_path / "runs")["miou"] == 100
