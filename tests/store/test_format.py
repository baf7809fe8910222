"""A store that an earlier version wrote still opens whole."""

import json
import shutil

import pytest

from handmade_store import read_csv
from segrepro.catalog import catalog, staleness
from segrepro.store.store import Store
from tiny_store import CATALOG, FIXTURE, contents, segrepro


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(FIXTURE / "store", tmp_path / "store")


def test_it_reports_what_it_did_when_it_was_made(store, tmp_path):
    segrepro("report", "tiny", *CATALOG, "--store", store, "--out", tmp_path)
    then, now = read_csv(FIXTURE / "results.csv"), read_csv(tmp_path / "results.csv")
    for column in ("row", "column", "measured", "status", "seed_values", "weights"):
        assert [cell[column] for cell in now] == [cell[column] for cell in then]


def test_its_finished_jobs_are_reused_and_its_checkpoint_resumes(store, tmp_path):
    before = list(Store(store).records())
    ran = segrepro(
        "reproduce", "tiny", *CATALOG, "--store", store, "--out", tmp_path, "--set", "precision=float32"
    )
    assert "Resuming from step 7" in ran.stderr
    after = list(Store(store).records())
    assert [record.label for record in after if record not in before and record.kind == "train"] == [
        "interrupted on tiny/train"
    ]


def test_its_weights_score_as_they_did(store):
    options = "--dataset", "tiny", "--set", "precision=float32", "--scorer", "truth-filter", "--json"
    scored = json.loads(segrepro("evaluate", "my run", *CATALOG, "--store", store, *options).stdout)
    first_seed = read_csv(FIXTURE / "results.csv")[1]["seed_values"].partition(" ")[0]
    assert scored["miou"] == pytest.approx(float(first_seed), abs=0.05)


@pytest.mark.parametrize(
    "command",
    [
        ("reproduce", "tiny", *CATALOG),
        ("report", "tiny", *CATALOG),
        ("plan", "tiny", *CATALOG),
        ("train", "pixelwise", "--dataset", "tiny", *CATALOG),
        ("runs", "list"),
        ("runs", "show", "whole"),
        ("runs", "clean", "--unreferenced", "--yes"),
        ("runs", "export", "--to", "export"),
        ("runs", "import", FIXTURE / "store"),
    ],
)
def test_a_newer_format_is_refused_untouched(store, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (store / "store.json").write_text('{"format": 2}')
    before = contents(tmp_path)
    assert "store format 2" in segrepro(*command, "--store", store, exit_code=2).stderr
    assert contents(tmp_path) == before


def test_code_edited_after_the_upgrade_is_trained_again(store, tmp_path, monkeypatch):
    """Version 0.1 did not hash an importable adapter's code."""
    arguments = "plan", "tiny:table1", *CATALOG, "--store", store, "--set", "precision=float32", "--json"

    def state():
        return next(
            job["state"] for job in json.loads(segrepro(*arguments).stdout)["jobs"] if job["kind"] == "train"
        )

    assert state() == "done"
    (tmp_path / "tiny_store.py").write_text("# Another network.")
    monkeypatch.syspath_prepend(tmp_path)
    assert state() == "pending"


def test_the_committed_runs_keep_their_scores_after_a_built_in_definition_changes(tmp_path, monkeypatch):
    root, builtin = FIXTURE.parents[2], tmp_path / "builtin"
    for kind in "models", "datasets", "reproductions":
        shutil.copytree(root / kind, builtin / kind)
    changed = builtin / "models/fcn-plus.toml"
    changed.write_text(changed.read_text().replace("version = 1", "version = 2"))
    for module in catalog, staleness:
        monkeypatch.setattr(module, "builtin_folder", lambda: builtin)
    store = "--store", root / "reports/quick/runs"

    report = segrepro(
        "report", "holistic:table6", "--profile", "quick", *store, "--out", tmp_path / "r", "--json"
    )
    cells = [
        cell
        for cell in json.loads(report.stdout)["cells"]
        if cell["table"] == "T6" and cell["column"] == "mIU"
    ]
    plain, holistic = (
        next(cell for cell in cells if cell["row"] == row) for row in ("FCN+", "Holistic FCN+")
    )
    assert plain["measured"] == pytest.approx(43.99, abs=0.005)
    assert "earlier definition" in plain["deviations"] and "earlier definition" not in holistic["deviations"]

    listed = json.loads(segrepro("runs", "show", "sift-fcn-plus", *store, "--json").stdout)
    assert (listed["state"], listed["miou"]) == ("stale", pytest.approx(plain["measured"]))
    curves = json.loads(segrepro("profile", "--curves", *store, "--out", tmp_path / "c", "--json").stdout)
    assert {"holistic:sift-fcn-plus@quick", "oaseg:oa-seg@quick"} <= {run["run"] for run in curves}
