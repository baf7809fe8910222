"""The commands that run jobs, as a user types them."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from segrepro.cli.main import main
from small_training import make_dataset
from user_folders import write

TWO_ROWS = "holistic:table6 --rows '*FCN+' --set steps=3"


@pytest.fixture
def segrepro(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


def statuses(profile, table, column="pAcc"):
    with Path("reports", profile, "results.csv").open(encoding="utf-8-sig") as file:
        cells = [cell for cell in csv.DictReader(file) if (cell["table"], cell["column"]) == (table, column)]
    return {cell["row"]: cell["status"] for cell in cells}


def trainings():
    return list(Path("runs").glob("jobs/*/weights.safetensors"))


def test_a_narrowed_command_keeps_the_other_cells_and_a_repeat_runs_nothing(segrepro):
    segrepro("reproduce holistic:table6 --rows FCN+ --set steps=3")
    assert statuses("demo", "T6")["Holistic FCN+"] == "missing"
    second = segrepro("reproduce holistic:table6 --rows 'Holistic FCN+' --set steps=3")
    found = statuses("demo", "T6")
    assert (found["FCN+"], found["Holistic FCN+"], found["ParseNet"]) == ("stand-in", "stand-in", "quoted")
    assert "train sift-holistic-fcn-plus" in second.stderr
    assert "train " not in segrepro(f"reproduce {TWO_ROWS}").stderr
    assert "stand-in" in Path("reports/demo/holistic/table6.md").read_text().splitlines()[0].lower()
    assert {job["state"] for job in json.loads(segrepro(f"plan {TWO_ROWS} --json").stdout)["jobs"]} == {
        "done"
    }

    commands = [f"reproduce {TWO_ROWS}", "plan", "report", "--help", "models list", "data list"]
    commands.append("compare holistic:sift-fcn-plus holistic:sift-holistic-fcn-plus")
    script = (
        "import shlex, sys; from segrepro.cli.main import main\n"
        f"for line in {commands!r}: assert not main(shlex.split(line), standalone_mode=False), line\n"
        "assert 'torch' not in sys.modules"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_a_missing_dataset_exits_2_with_the_path_and_the_fix(segrepro, tmp_path):
    (tmp_path / "data").mkdir()
    message = segrepro("reproduce holistic:table6 --data data", 2).stderr
    assert "SiftFlowDataset" in message
    assert "segrepro data fetch sift-flow" in message
    assert "--data absent" in segrepro("reproduce --data absent", 2).stderr
    assert not Path("reports").exists()


def test_rows_that_lack_data_are_marked_missing_and_exit_3(segrepro, tmp_path):
    make_dataset(tmp_path / "pets")
    runs = "".join(
        f'[runs.{name}]\nmodel = "fcn-plus"\ndataset = "{name}.toml"\n' for name in ("here", "gone")
    )
    rows = '[tables.1]\nrows = [{ label = "Here", run = "here" }, { label = "Gone", run = "gone" }]'
    write(tmp_path / "mine.toml", runs + rows)
    write(tmp_path / "here.toml", 'reader = "auto"\nroot = "pets"')
    write(tmp_path / "gone.toml", 'reader = "folder"\nroot = "nowhere"')
    assert "nowhere" in segrepro("reproduce mine.toml --profile demo --set steps=2", 3).stderr
    assert statuses("demo", "T1") == {"Here": "stand-in", "Gone": "missing"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trunk_path=absent.safetensors", "absent.safetensors"),
        ("patch_size=-1", "patch_size"),
        ("lr=fast", "lr"),
    ],
)
def test_bad_weights_or_settings_exit_2_before_any_training(segrepro, setting, message):
    assert message in segrepro(f"reproduce {TWO_ROWS} --set {setting}", 2).stderr
    assert not trainings()


@pytest.mark.parametrize("name", ["train/003.png", "val/011.png"])
def test_a_faulty_file_exits_2_before_any_training(segrepro, tmp_path, name):
    mask = make_dataset(tmp_path / "pets") / "masks" / name
    mask.write_bytes(mask.read_bytes()[:45])
    write(
        tmp_path / "mine.toml",
        '[runs.a]\nmodel = "fcn-plus"\ndataset = "pets"\n[tables.1]\nrows = [{ label = "A", run = "a" }]',
    )
    assert name in segrepro("reproduce mine.toml --profile demo --set steps=2", 2).stderr
    assert not trainings()


def test_a_trained_model_is_found_by_its_name_its_run_its_key_or_its_weights(segrepro, tmp_path):
    make_dataset(tmp_path / "pets")
    assert "segrepro train fcn-plus" in segrepro("evaluate fcn-plus --dataset pets", 2).stderr
    run = json.loads(segrepro("train fcn-plus --profile demo --dataset pets --set steps=3 --json").stdout)
    Path("copy.safetensors").write_bytes(Path(run["weights"]).read_bytes())
    references = ["fcn-plus", "fcn-plus --set steps=3", "fcn-plus-pets", run["key"][:6], "copy.safetensors"]
    results = [json.loads(segrepro(f"evaluate {name} --dataset pets --json").stdout) for name in references]
    assert len({result["miou"] for result in results}) == 1
    assert results[0]["images"] == 3
    assert "has these settings" in segrepro("evaluate fcn-plus --dataset pets --set steps=4", 2).stderr
    assert "No weights at" in segrepro("evaluate absent.safetensors --dataset pets", 2).stderr
    assert "predicts 3 classes" in segrepro("evaluate fcn-plus-pets --dataset demo", 2).stderr


def test_a_composed_model_trains_its_parts_in_turn(segrepro, tmp_path):
    make_dataset(tmp_path / "pets")
    log = segrepro("train oa-seg --profile demo --dataset pets --set steps=2").stderr
    stages = ["train oa-seg.proposer", "propose oa-seg.proposer", "train oa-seg.segmenter"]
    assert sorted(stages, key=log.index) == stages
    assert json.loads(segrepro("evaluate oa-seg --dataset pets --json").stdout)["images"] == 3


@pytest.mark.parametrize("name", ["jobs/*/done.json", "jobs/*/evaluation.npz", "index/*/*/*.json"])
def test_a_damaged_store_is_named_by_report(segrepro, name):
    segrepro(f"reproduce {TWO_ROWS}")
    for path in Path("runs").glob(name):
        path.write_bytes(path.read_bytes()[:40])
    assert "is damaged" in segrepro("report", 2).stderr
