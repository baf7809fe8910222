import itertools
import json

import pytest
from click.testing import CliRunner

from handmade_store import read_csv
from segrepro.catalog import libraries
from segrepro.cli.main import main
from segrepro.profiling import measure
from segrepro.profiling.timing import Stopwatch
from segrepro.store.store import Store
from segrepro.workflows import profile as profiles

QUICKLY = ("--size", "32", "--seconds", "0.001", "--device", "cpu")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "matmul_peak", lambda hardware: 1e11)


def run(*arguments, code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def rows(*arguments, code=0):
    return json.loads(run("profile", "--json", *arguments, code=code).stdout)


def test_size_only_counts_the_full_width_and_writes_nothing(tmp_path):
    vgg16 = 14_714_688 + (512 * 49 + 1) * 4096 + 4097 * 4096
    (default,), (wide,) = rows("fcn-32s", "--size-only"), rows("fcn-32s", "--size-only", "--classes", "150")
    assert (default["parameters"], wide["parameters"]) == (vgg16 + 4097 * 21, vgg16 + 4097 * 150)
    assert default["size_mib"] == 4 * default["parameters"] / 2**20
    assert not list(tmp_path.iterdir())


def test_patience_repeats_a_measure(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(Stopwatch, "now", lambda _: next(ticks))
    (row,) = rows("fcn-plus", "--profile", "demo", "--measure", "forward", *QUICKLY, "--patience", "60")
    assert row["settings"]["attempts"]["forward"] > 1


@pytest.mark.parametrize("name", ["profile.md", "profile-accuracy.csv"])
def test_a_users_file_in_the_output_folder_is_refused_before_anything_is_timed(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert "Profiling" not in run("profile", "fcn-plus", "--out", ".", code=2).output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_profile_never_overwrites_its_baseline(tmp_path):
    arguments = ("profile", "fcn-plus", "--profile", "demo", "--measure", "forward", *QUICKLY)
    run(*arguments)
    before = (tmp_path / "reports/demo/profile.json").read_text()
    assert "would overwrite" in run(*arguments, "--baseline", "reports/demo/profile.json", code=2).output
    assert (tmp_path / "reports/demo/profile.json").read_text() == before


def test_each_command_measures_afresh_and_keeps_its_samples(tmp_path):
    arguments = ("fcn-plus", "--profile", "demo", "--batch-size", "1", "--batch-size", "2", *QUICKLY)
    first, second = rows(*arguments), rows(*arguments)
    assert [(row["batch_size"], row["weights"], row["status"]) for row in second] == [
        (1, "random", "ok"),
        (2, "random", "ok"),
    ]
    assert first[0]["samples"] != second[0]["samples"]
    assert second[0]["gflops"] == second[1]["gflops"]
    store, out = Store(tmp_path / "runs"), tmp_path / "reports/demo"
    assert [record.kind for record in store.records()] == ["profile"] * 2
    assert store.record(store.names("profile")["fcn-plus"]).result["rows"] == second
    assert json.loads((out / "profile.json").read_text()) == second
    assert [float(line["latency_ms"]) for line in read_csv(out / "profile.csv")] == [
        row["latency_ms"] for row in second
    ]
    assert "multiply-add counts as 2" in (out / "profile.md").read_text()
    assert (out / "profile.png").read_bytes().startswith(b"\x89PNG")


def test_a_stored_run_keeps_its_classes_and_is_plotted_with_its_score(tmp_path):
    run(
        "train",
        "fcn-plus",
        "--dataset",
        "demo",
        "--name",
        "mine",
        "--set",
        "steps=2",
        "--set",
        "validations=1",
    )
    score = json.loads(run("evaluate", "mine", "--dataset", "demo", "--json").stdout)
    (row,) = rows("mine", "--out", "out", *QUICKLY)
    assert (row["model"], row["weights"], row["classes"]) == ("mine", "trained", 8)
    assert float(read_csv(tmp_path / "out/profile-accuracy.csv")[0]["miou"]) == score["miou"]
    assert "trained for 8 classes" in run("profile", "mine", "--classes", "21", code=2).stderr
    assert [curve["data"] for curve in rows("--curves", "mine")] == ["demo/train"]


def test_a_model_that_cannot_be_built_fails_its_row_and_not_the_others(tmp_path):
    (tmp_path / "broken.toml").write_text('adapter = "absent:Model"')
    broken, fine = rows(
        "broken.toml", "fcn-plus", "--profile", "demo", "--measure", "forward", *QUICKLY, code=1
    )
    assert "cannot import absent:Model" in broken["status"] and fine["status"] == "ok"
    assert "cannot import" in run("profile", "broken.toml", code=2).stderr


def test_the_whole_catalog_leaves_out_models_whose_library_is_absent(monkeypatch):
    monkeypatch.setattr(libraries, "find_spec", lambda module: None)
    monkeypatch.setattr(profiles, "size_without_weights", lambda spec, classes: None)
    result = run("profile", "--all", "--size-only", "--json")
    names = {row["model"] for row in json.loads(result.stdout)}
    assert {"oa-seg", "holistic-fcn-plus"} <= names and "smp-unet" not in names
    assert "Leaving out smp-unet" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fcn-9s", "Did you mean"),
        ("fcn-8s --all", "not both"),
        ("fcn-8s --target 50", "needs --curves"),
        ("--curves --size 64", "does not go with"),
        ("--curves --target nan", "percentage"),
        ("fcn-8s --size 0", "size"),
        ("fcn-8s --seconds 0", "seconds"),
        ("fcn-8s --device cuda:99", "--device cpu"),
        ("fcn-8s --set widht=2", '"width"'),
        ("fcn-8s --dataset voc2012", "--data"),
        ("fcn-8s --dataset demo --classes 3", "Leave out --classes"),
    ],
)
def test_bad_input_is_explained_before_any_work(arguments, message, tmp_path):
    assert message in run("profile", *arguments.split(), code=2).stderr
    assert not (tmp_path / "reports").exists()
