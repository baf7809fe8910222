import numpy as np
import pytest

from outside_models import built, define, failures, run, run_json, spec_of
from segrepro.errors import InputError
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
    for name, ids, message in ("other", IDS, "no prediction for c"), ("c", IDS[:2], "4×2"):
        save(tmp_path / f"theirs/{name}.png", ids)
        refused = run("evaluate", toml, "--dataset", pets, "--store", tmp_path / "runs")
        assert refused.exit_code == 2 and message in refused.stderr


def test_one_file_never_serves_two_images(tmp_path):
    save(tmp_path / "theirs/frame.png", PREDICTED)
    masks = built(define(tmp_path, TOML))
    assert np.array_equal(masks.mask("east/frame"), PREDICTED)
    with pytest.raises(InputError, match="east/frame or for west/frame"):
        masks.mask("west/frame")


@pytest.mark.parametrize("own_map", [False, True])
def test_colours_mean_the_datasets_classes_whatever_their_ids(tmp_path, own_map):
    classes = "1,background,0,0,0\n2,cat,200,0,0\n3,dog,0,0,200\n"
    pets = make_folder(tmp_path / "pets", ids=PREDICTED + 1, classes=classes)
    save(tmp_path / "theirs/c.png", 2 - PREDICTED, palette=[[0, 0, 200], [200, 0, 0], [0, 0, 0]])
    write(tmp_path / "map.txt", "background:0,0,0\ncat:200,0,0\ndog:0,0,200\n")
    toml = define(tmp_path, TOML + ('label_map_path = "map.txt"' if own_map else ""))
    assert run_json("evaluate", toml, "--dataset", pets, "--store", tmp_path / "runs")["miou"] == 100
