import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from gate_files import as_csv, cell
from segrepro.readers.split import Split
from tiny_store import CATALOG, FIXTURE, segrepro

GOOD = [cell(50.125), cell(60.125, row="<b>a|b\x01</b>"), cell(column="model_size_mib", measured=113.25)]


def check(folder, results, *options, exit_code=0, baseline=GOOD):
    (folder / "new.csv").write_text(results if isinstance(results, str) else as_csv(results))
    (folder / "old.csv").write_text(as_csv(baseline))
    return segrepro(
        "check", folder / "new.csv", "--baseline", folder / "old.csv", *options, exit_code=exit_code
    )


@pytest.mark.parametrize(
    ("results", "code", "words"),
    [
        ([cell(48), *GOOD[1:]], 1, "FCN+ / mIU: changed"),
        ([cell(measured="nan"), *GOOD[1:]], 1, "FCN+ / mIU: the result is NaN"),
        ([*GOOD, cell(row="New", measured="inf")], 1, "New / mIU: the result is infinite"),
        ([cell(status="failed", note="diverged"), *GOOD[1:]], 1, "FCN+ / mIU: failed: diverged"),
        ([*GOOD[:2], GOOD[2] | {"measured": 113.5}], 1, "model_size_mib: larger"),
        ([*GOOD[:2], GOOD[2] | {"measured": 112.5}], 1, "model_size_mib: smaller"),
        ([cell(), *GOOD[1:]], 3, "FCN+ / mIU: its status is measured, but its value is empty"),
        (GOOD[1:], 3, "FCN+ / mIU: the results have no such row"),
        ([cell(status="missing", note="lacks data"), *GOOD[1:]], 3, "FCN+ / mIU: missing: lacks data"),
        ([cell(status="quoted"), *GOOD[1:]], 3, "FCN+ / mIU: quoted"),
        ([cell(50.125, protocol="59 classes"), *GOOD[1:]], 3, "FCN+ / mIU: another protocol"),
        ([cell(50.125, status="stand-in"), *GOOD[1:]], 3, "FCN+ / mIU: another protocol"),
        ([cell(50.125, profile="quick"), *GOOD[1:]], 3, "FCN+ / mIU: another protocol"),
        ([cell(48), *GOOD[2:]], 1, "1 regression, 1 missing"),
        ("", 2, "is empty"),
        ("[]", 2, "is empty"),
        ([], 2, "is empty"),
    ],
)
def test_each_fault_has_its_exit_code_and_names_its_cell(tmp_path, results, code, words):
    outputs = "--markdown", tmp_path / "gate.md", "--junit", tmp_path / "gate.xml", "--json"
    ran = check(tmp_path, results, *outputs, exit_code=code)
    assert words in ran.stderr
    assert json.loads(ran.stdout)["exit_code"] == code
    assert (tmp_path / "gate.md").read_text().startswith("## Regression gate: failed")
    suite = ElementTree.parse(tmp_path / "gate.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) == (code == 1)
    assert int(suite.get("errors")) == len(suite.findall("*/error")) >= (code != 1)


def test_a_new_row_passes_and_labels_stay_text(tmp_path):
    ran = check(tmp_path, GOOD, baseline=[GOOD[0], cell(row="No data", status="missing")])
    assert "1 passed, 2 new" in ran.stdout
    assert r"\<b\>a\|b" in ran.stdout


def test_a_gate_that_compared_nothing_does_not_pass(tmp_path):
    hours = cell(column="convergence_hours", measured=1.5)
    check(tmp_path, [hours | {"device": "CPU B"}], baseline=[hours], exit_code=3)


def test_accepting_replaces_the_baseline_and_says_what_got_weaker(tmp_path):
    ran = check(tmp_path, [cell(40)], "--accept", baseline=[cell(50, 51), *GOOD[1:]])
    assert (tmp_path / "old.csv").read_text() == as_csv([cell(40)])
    assert "No longer gated: 2 results" in ran.stdout
    assert "seed spread" in ran.stdout


def test_a_wide_tolerance_is_told_when_it_is_accepted_and_when_it_is_used(tmp_path):
    # With five seeds, eight deviations: 8 × 2 × √(1/5 + 1) points.
    scattered, steady = [cell(58, 58, 60, 62, 62)], [cell(60, 60, 60.25, 60.5, 60.5)]
    assert "FCN+ / mIU may fall by 17.5 points" in check(tmp_path, scattered, "--accept").stdout
    assert "seeds disagree" not in check(tmp_path, steady, "--accept").stdout
    assert " 17.5" in check(tmp_path, [cell(45, trained="there")], baseline=scattered, exit_code=3).stdout


@pytest.mark.parametrize(
    "results",
    [
        "",
        [cell(status="missing")],
        *([GOOD[1], bad] for bad in (cell(), cell(measured="nan"), cell(status="failed"))),
    ],
)
def test_broken_results_are_never_accepted(tmp_path, results):
    check(tmp_path, results, "--accept", exit_code=2)
    assert (tmp_path / "old.csv").read_text() == as_csv(GOOD)


@pytest.mark.parametrize("option", ["--markdown", "--junit"])
@pytest.mark.parametrize("name", ["old.csv", "new.csv", "README.md", "gate.out"])
def test_an_output_never_replaces_an_input_a_users_file_or_the_other_output(tmp_path, option, name):
    (tmp_path / "README.md").write_text("# Mine")
    other = {"--markdown": "--junit", "--junit": "--markdown"}[option], tmp_path / "gate.out"
    check(tmp_path, GOOD, option, tmp_path / name, *other, exit_code=2)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"# Mine", as_csv(GOOD)}


def test_a_failure_replaces_the_summary_of_an_earlier_pass(tmp_path):
    check(tmp_path, GOOD, "--markdown", tmp_path / "gate.md")
    check(tmp_path, "", "--markdown", tmp_path / "gate.md", exit_code=2)
    assert "gate: failed" in (tmp_path / "gate.md").read_text()


def test_accepting_never_replaces_a_file_that_is_no_baseline(tmp_path):
    (tmp_path / "new.csv").write_text(as_csv(GOOD))
    (tmp_path / "mine.csv").write_text("name,score\nmine,1\n")
    segrepro("check", tmp_path / "new.csv", "--baseline", tmp_path / "mine.csv", "--accept", exit_code=2)
    assert "mine,1" in (tmp_path / "mine.csv").read_text()


def test_it_needs_no_torch(tmp_path):
    (tmp_path / "old.csv").write_text(as_csv([cell(50, 50.1, 50.2)]))
    (tmp_path / "new.csv").write_text(as_csv([cell(50, trained="there")]))
    code = "import sys; sys.modules['torch'] = None; from segrepro.cli.main import main; main()"
    for arguments in (
        ["check", "new.csv", "--baseline", "old.csv"],
        ["runs", "list", "--store", FIXTURE / "store"],
    ):
        subprocess.run(
            [sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True, capture_output=True
        )


def test_scored_masks(tmp_path):
    truth = np.arange(64, dtype=np.uint8).reshape(8, 8) // 16
    flawed = truth.copy()
    flawed[0] = 1
    masks = {"truth": truth, "flawed": flawed, "shifted": (truth + 1) % 4}
    for name, mask in masks.items():
        (tmp_path / name).mkdir()
        Image.fromarray(mask).save(tmp_path / name / "a.png")

    def gated(predictions, against, *options, exit_code):
        scored = segrepro("score", tmp_path / predictions, tmp_path / against, "--classes", 4, "--json")
        (tmp_path / "new.json").write_text(scored.stdout)
        paths = tmp_path / "new.json", "--baseline", tmp_path / "old.json"
        return segrepro("check", *paths, *options, exit_code=exit_code).stderr

    assert "--accept" in gated("flawed", "truth", exit_code=2)
    gated("flawed", "truth", "--accept", exit_code=0)
    gated("flawed", "truth", exit_code=0)
    gated("truth", "truth", exit_code=0)
    assert "5 regressions" in gated("shifted", "truth", exit_code=1)
    assert "another protocol" in gated("flawed", "flawed", exit_code=3)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(None, "2 inconclusive, 1 passed"), ("labels", "Whole / pAcc"), ("width", "parameters")],
)
def test_faults_planted_in_a_reproduction(tmp_path, monkeypatch, fault, words):
    if fault == "labels":
        labels = Split.labels
        monkeypatch.setattr(Split, "labels", lambda split, image: (labels(split, image) + 1) % 8)
    store = shutil.copytree(FIXTURE / "store", tmp_path / "store")
    for evaluation in store.glob("jobs/*/evaluation.json"):
        shutil.rmtree(evaluation.parent)
    catalog = shutil.copytree(CATALOG[1], tmp_path / "catalog")
    if fault == "width":
        model = catalog / "models" / "pixelwise.toml"
        model.write_text(model.read_text().replace("width = 4", "width = 5"))
    places = "--catalog", catalog, "--store", store, "--out", tmp_path
    segrepro("reproduce", "tiny:table1", *places, "--set", "precision=float32")
    ran = segrepro(
        "check", tmp_path / "results.csv", "--baseline", FIXTURE / "results.csv", exit_code=1 if fault else 3
    )
    assert words in ran.output


def test_a_run_and_a_copy_of_its_weights_are_the_same_weights(tmp_path):
    store = shutil.copytree(FIXTURE / "store", tmp_path / "store")
    shared = *CATALOG, "--store", store, "--json"
    jobs = json.loads(segrepro("runs", "show", "my run", *shared).stdout)["jobs"]
    copy = shutil.copy(jobs[0]["weights"], tmp_path)
    for name, model in (("old", "my run"), ("new", copy)):
        (tmp_path / name).write_text(segrepro("evaluate", model, "--dataset", "tiny", *shared).stdout)
    assert "the same weights" in segrepro("check", tmp_path / "new", "--baseline", tmp_path / "old").stdout


def test_a_broken_holistic_filter_fails_on_the_same_weights(tmp_path, monkeypatch):
    data = "--dataset", "tiny", *CATALOG, "--json"
    trained = segrepro("train", "holistic-fcn-plus", *data, "--store", tmp_path / "a", "--set", "steps=8")

    def evaluated(name):
        ran = segrepro("evaluate", json.loads(trained.stdout)["weights"], *data, "--store", tmp_path / name)
        (tmp_path / f"{name}.json").write_text(ran.stdout)
        return tmp_path / f"{name}.json"

    baseline = evaluated("old")
    monkeypatch.setattr("segrepro.adapters.holistic.holistic_filter", lambda pixels, labels: pixels.float())
    assert (
        "changed (the same weights)"
        in segrepro("check", evaluated("new"), "--baseline", baseline, exit_code=1).stderr
    )
