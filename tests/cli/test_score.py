import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from segrepro.cli.main import main
from user_folders import IDS, define, make_folder, save, write


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def masks(folder, named):
    for name, ids in named.items():
        save(Path(folder, name), np.atleast_2d(np.array(ids, np.uint8)))


def run(arguments):
    return CliRunner().invoke(main, ["score", *arguments.split()], catch_exceptions=False)


def scored(arguments):
    outcome = run(f"{arguments} --json")
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def refusal(arguments):
    outcome = run(arguments)
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    return outcome.stderr


def test_json_and_text_give_the_scores_and_their_protocol():
    masks("pred", {"a.png": [0, 0, 1, 2]})
    masks("true", {"a.png": [0, 0, 1, 1]})
    facts = scored("pred true --classes 4")
    expected = {"pacc": 75, "macc": 75, "miou": 50, "fwiou": 75, "images": 1, "classes_averaged": 3}
    assert facts.items() >= expected.items()
    assert [row["iou"] for row in facts["per_class"]] == [100, 50, 0, None]
    assert (facts["protocol"]["average"], facts["protocol"]["options"]) == ("union", {"void": 255})
    text = run("pred true --classes 4 --average truth").stdout
    assert re.search(r"mIU +\| +75\.00", text) and "n/a" in text and "average=truth" in text


def test_masks_are_paired_by_relative_stem_in_any_format():
    masks("true", {"x/a.png": [0, 0], "y/a.png": [1, 1], "é b.PNG": [2, 2], ".ipynb_checkpoints/a.png": [9]})
    masks("pred", {"y/a.bmp": [1, 1], "x/a.TIF": [0, 0], "._a.png": [9]})
    np.save("pred/e\u0301 b.npy", [[2, 2]])
    assert scored("pred true --classes 3").items() >= {"miou": 100, "images": 3}.items()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_masks_are_each_counted_once():
    masks("true", {f"{index}.png": [0, 1] for index in range(210)})
    masks("pred", {f"{index}.png": [0, index < 21] for index in range(210)})
    assert scored("pred true --classes 2").items() >= {"pacc": 55, "images": 210}.items()
    Path("pred/150.png").write_bytes(Path("pred/150.png").read_bytes()[:45])
    assert "pred/150.png is damaged" in refusal("pred true --classes 2")


def test_orphans_are_named_and_a_partial_score_says_so():
    masks("true", {"a.png": [0, 1], "b.png": [0, 1]})
    masks("pred", {"a.png": [0, 1], "c.png": [0, 1]})
    message = refusal("pred true --classes 2")
    assert "no prediction: true/b.png" in message and "no truth: pred/c.png" in message
    protocol = scored("pred true --classes 2 --allow-partial")["protocol"]
    assert (protocol["images"], protocol["partial"]) == (1, True)


def test_each_way_of_settling_0_and_255():
    masks("true", {"a.png": [0, 0, 255, 255], "b.png": [0, 0, 0, 0]})
    masks("pred", {"a.png": [0, 0, 0, 0], "b.png": [0, 0, 0, 0]})
    assert "--map 255=1" in refusal("pred true --classes 2")
    assert "--map 255=ID" in refusal("pred true --classes 2 --void none")
    assert scored("pred true --classes 2 --map 255=1")["miou"] == 37.5
    write(Path("classes.txt"), "0,ground\n255,road\n")
    assert scored("pred true --classes classes.txt")["miou"] == 37.5
    assert "only the class" in scored("pred true --classes 2 --void 255")["hints"][0]


def test_the_map_applies_to_both_sides_at_once_before_void():
    masks("true", {"a.png": [0, 1, 2, 2]})
    masks("pred", {"a.png": [1, 1, 2, 0]})
    facts = scored("pred true --classes 2 --map 0=255 --map 1=0 --map 2=1")
    assert [row["iou"] for row in facts["per_class"]] == [100, 50]


def test_colour_masks_are_read_through_a_label_map():
    masks("true", {"a.png": [[[9, 0, 0], [0, 9, 0]]]})
    masks("pred", {"a.png": [1, 0]})
    write(Path("labelmap.txt"), "grass:0,9,0::\nroof:9,0,0::\n")
    assert scored("pred true --classes labelmap.txt")["miou"] == 100


@pytest.mark.parametrize(
    ("named", "arguments", "message"),
    [
        ({"a.png": [0, 1, 1]}, "true --classes 2", "pred/a.png is 3×1, but true/a.png is 2×1"),
        ({"a.png": [0, 7]}, "true --classes 2", "pred/a.png holds the id 7"),
        ({"a.jpg": [0, 1]}, "true --classes 2", "pred/a.jpg is a JPEG"),
        ({"a.png": [0, 1], "a.bmp": [0, 1]}, "true --classes 2", "pred/a.bmp and pred/a.png"),
        ({"b.png": [0, 1]}, "true --classes 2 --allow-partial", "have no prediction"),
        ({}, "true --classes 2", "pred is not a folder"),
        ({}, "true --classes 20000", "Cannot score 20,000 classes"),
        ({}, "true --classes names.txt", "Cannot read names.txt"),
        ({}, "true --classes 2 --out true/report", "would pass for a mask"),
        ({}, "true --classes 2 --map 1=2 --map 1=0", "both 2 and 0"),
        ({}, "true --classes 2 --map 1:2", "not FROM=TO"),
        ({}, "true --classes 2 --void no", "neither"),
        ({}, "true", "TRUTH and --classes"),
        ({}, "--dataset demo --void 0", "drop TRUTH"),
    ],
)
def test_bad_input_exits_2_with_its_cause(named, arguments, message):
    masks("true", {"a.png": [0, 1]})
    masks("pred", named)
    assert message in refusal(f"pred {arguments}")


def test_a_dataset_gives_the_ids_and_the_rule():
    ids = np.array([[0, 1, 2, 3]], np.uint8)
    make_folder(Path("data"), ["val/a", "val/b"], ids, classes="1,wall\n2,sky\n3,floor\n4,tree\n")
    define(Path("data"), 'average = "all"\n[options]\nvoid = 0\n')
    masks("pred", {"a.png": [1, 1, 2, 3], "b.png": [1, 1, 2, 3]})
    facts = scored("pred --dataset data/mine.toml --split val")
    assert (facts["miou"], facts["protocol"]["dataset"], facts["protocol"]["partial"]) == (75, "mine", False)
    facts = scored("pred --dataset data/mine.toml --average truth")
    assert (facts["miou"], facts["protocol"]["average"]) == (100, "truth")

    masks("pred", {"a.png": [0, 0, 1, 2], "b.png": [0, 0, 1, 2]})
    outcome = run("pred --dataset data/mine.toml --json")
    assert json.loads(outcome.stdout)["miou"] == 0 and "--shift 1" in outcome.stderr
    assert scored("pred --dataset data/mine.toml --shift 1")["pacc"] == 100


def test_a_dataset_needs_every_prediction_unless_it_may_be_partial():
    make_folder(Path("data"), ["val/city/a", "val/city/b"])
    masks("pred", {"a.png": IDS})
    assert "1 of the 2 truths have no prediction: city/b" in refusal("pred --dataset data")
    protocol = scored("pred --dataset data --allow-partial")["protocol"]
    assert (protocol["images"], protocol["partial"]) == (1, True)
    masks("pred", {"city/b.png": IDS, "stray.png": IDS})
    assert "no truth: pred/stray.png" in refusal("pred --dataset data")


def test_details_name_the_worst_images_and_keep_names_as_text():
    write(Path("classes.txt"), "<b>\na|b\n=1+1\n$\\frac$ 50%\n")
    masks("true", {"good.png": [0, 1, 2, 3], "=bad.png": [1, 1, 1, 3], "void.png": [255] * 4})
    masks("pred", {"good.png": [0, 1, 2, 3], "=bad.png": [2, 2, 1, 3], "void.png": [0] * 4})
    facts = scored("pred true --classes classes.txt --out out")
    assert json.loads(Path("out/summary.json").read_text()) == facts
    classes, images = (
        list(csv.reader(Path(f"out/{name}.csv").read_text().splitlines())) for name in ("classes", "images")
    )
    assert [row[1] for row in classes[1:4]] == ["<b>", "a|b", "'=1+1"]
    assert [(row[0], row[2]) for row in images[1:]] == [("'=bad", "50.0"), ("good", "100.0"), ("void", "")]
    details = Path("out/details.md").read_text()
    assert "<b>" not in details and re.search(r"a\\\|b +\| =1\+1 +\| +2 \| +50\.00", details)
    assert Image.open("out/confusion.png").width > 300


def test_scoring_and_comparing_import_no_torch():
    make_folder(Path("data"), ["val/a"])
    script = (
        "import sys, segrepro; from segrepro.cli.main import main\n"
        "segrepro.score([[0, 1]], [[0, 1]])\n"
        "main('score data/masks/val --dataset data --out o'.split(), standalone_mode=False)\n"
        "main('compare o o'.split(), standalone_mode=False)\n"
        "sys.exit(bool({'torch', 'numba'} & set(sys.modules)))"
    )
    assert "A − B" in subprocess.check_output(
        [sys.executable, "-c", script], encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"}
    )


def test_the_how_to_runs_as_written():
    page = (Path(__file__).parents[2] / "docs" / "score-masks.md").read_text(encoding="utf-8")
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            outcome = CliRunner().invoke(main, line.split()[1:], catch_exceptions=False)
            assert outcome.exit_code == 0, outcome.output
    assert "A has the higher mIU" in Path("scores/new-vs-old/comparison.md").read_text(encoding="utf-8")
    assert all(
        Path("scores/new", name).exists() for name in re.findall(r"`(\w+\.(?:md|csv|png|json|npz))`", page)
    )


def test_masks_that_never_reach_the_last_name_reveal_a_title():
    masks("true", {"a.png": [0, 1]})
    masks("pred", {"a.png": [1, 1]})
    write(Path("names.txt"), "Streets\nsky\nroad")
    assert '"Streets" may be a heading' in refusal("pred true --classes names.txt")
    masks("pred", {"a.png": [2, 1]})
    assert scored("pred true --classes names.txt")["pacc"] == 50
