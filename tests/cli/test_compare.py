import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import segrepro
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.cli.main import main
from segrepro.scoring.folders import score_split
from segrepro.scoring.result import result
from segrepro.store.results import JobRecord
from segrepro.store.store import Store
from toy_segmenters import NearestColour, evaluated, painted_split

TRUTHS = np.tile([0, 0, 1, 1], (20, 1, 1))


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keep(folder, predictions=TRUTHS, truths=TRUTHS, classes=("sky", "a|b", "absent"), **options):
    evaluation = segrepro.score(predictions, truths, classes, **options).evaluation
    evaluation.save(Path(folder))
    return evaluation


def run(arguments):
    return CliRunner().invoke(main, ["compare", *arguments.split()], catch_exceptions=False)


def test_the_difference_is_given_overall_by_class_and_by_image():
    worse = TRUTHS.copy()
    worse[:10, 0, 3] = worse[7, 0, 2] = 0
    keep("good")
    keep("bad", worse)
    facts = json.loads(run("good bad --json --out out").stdout)
    assert facts["difference"]["pacc"]["difference"] == 100 * 11 / 80
    miou = facts["difference"]["miou"]
    assert 0 < miou["low"] < miou["difference"] == facts["a"]["miou"] - facts["b"]["miou"] < miou["high"]
    assert [row["difference"] for row in facts["per_class"]] == [pytest.approx(1100 / 51), 27.5, None]
    assert facts["changed_images"][0] == {"id": "7", "a": 100, "b": 25, "difference": 75}
    assert json.loads(Path("out/comparison.json").read_text()) == facts
    assert "a\\|b" in Path("out/comparison.md").read_text()
    assert "IoU,a|b,100.0,72.5,27.5," in Path("out/comparison.csv").read_text()
    text = run("bad good").stdout
    assert re.search(r"A: bad .*\n\| B: good .*\n\| A − B +\| -13\.75", text) and "B has the higher" in text
    assert "includes 0" in run("bad bad").stdout


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"classes": 60}, "classes is 3 in a and 60 in b"),
        ({"average": "all"}, "average is 'union' in a and 'all' in b"),
        ({"predictions": TRUTHS[:9], "truths": TRUTHS[:9]}, "images is 20 in a and 9 in b"),
        ({"truths": [*TRUTHS[:19], [[0, 1, 1, 1]]]}, "the truth differs in 19"),
    ],
)
def test_different_protocols_exit_3_saying_what_differs(other, message):
    keep("a")
    keep("b", **other)
    outcome = run("a b --out out")
    assert (outcome.exit_code, outcome.stdout) == (3, "")
    assert message in outcome.stderr and not Path("out").exists()


def test_an_evaluation_without_counts_exits_3():
    replace(keep("a"), counts={}).save(Path("b"))
    assert run("a b").exit_code == 3


def test_masks_under_a_dataset_compare_with_a_stored_model():
    split = painted_split(Path("data"), [(12, 12)] * 4)
    evaluation, store = evaluated(NearestColour(), split, test_flip=True), Store(Path("runs"))
    evaluation.save(store.folder("abcd1234"))
    conditions = {"device": "cpu", "precision": "float32", "finished": "", "wall_seconds": 0}
    store.finish(JobRecord(key="abcd1234", kind="evaluate", label="", identity={}, **conditions))
    store.name("mine", "evaluate", "abcd1234")
    score_split(Path("data/masks/val"), split, EvaluationOptions()).save(Path("masks"))
    for name in ("mine", "abcd"):
        facts = json.loads(run(f"masks {name} --json").stdout)
        assert facts["difference"]["miou"]["difference"] == 100 - result(evaluation).miou > 0
    assert "test_flip=True" in run("masks mine").stdout


def test_what_is_not_an_evaluation_exits_2():
    keep("a")
    keep("cut")
    Path("cut/evaluation.npz").write_bytes(Path("cut/evaluation.npz").read_bytes()[:50])
    Path("masks").mkdir()
    for name, message in [("masks", "score` with --out"), ("cut", "damaged"), ("nobody", "unknown")]:
        outcome = run(f"a {name}")
        assert outcome.exit_code == 2 and message in outcome.stderr
