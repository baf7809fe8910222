import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from handmade_store import Study, counts, read_csv, training
from segrepro.cli.main import main
from segrepro.errors import InputError
from segrepro.formatting import significant
from segrepro.outputs import Outputs
from segrepro.profiling.rows import Row
from segrepro.reporting.profile import tables as speed
from segrepro.reporting.profile.accuracy import stored_scores
from segrepro.reporting.profile.curves import families, table
from segrepro.reporting.profile.files import profile_files
from segrepro.reporting.profile.tensorboard import write_events
from segrepro.store.results import Binding
from segrepro.workflows.curves import default_folder
from segrepro.workflows.request import Request

HOUR = 3600


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


def changed(study, key, **fields):
    study.store.finish(study.store.record(key).model_copy(update=fields))
    return key


def trained(study, name, *scores, needs=(), **identity):
    key = changed(study, study.trained(*scores), identity=identity, needs=needs, label="m on beach/train")
    study.store.name(name, "train", key)
    return key


def summary(study, name, target=None):
    return families(study.store, [name])[0].summary(target)


def row(model="m", **fields):
    conditions = {"batch_size": 1, "size": "8x8", "precision": "float32", "mode": "eager", "device": "CPU"}
    return Row(model=model, **conditions | fields)


def test_seeds_are_gathered_by_name_with_their_spread(study):
    trained(study, "a", 50, 50, 50, seed=0)
    trained(study, "a-seed1", 10, 60, 60, 60, seed=1)
    trained(study, "a-seed2", 10, 20, 70, 70, 70, seed=2)
    trained(study, "a-seed3", 90, 90, seed=3, recipe={"lr": 1})
    trained(study, "ab-seed1", 90, 90, seed=1)
    found = summary(study, "a")
    assert [found[f"seconds{end}"] / HOUR for end in ("", "_sd", "_low", "_high")] == [2, 1, 1, 3]
    assert [seed["seed"] for seed in found["seeds"]] == [0, 1, 2]
    assert [run.name for run in families(study.store, [])] == ["a", "a-seed3", "ab-seed1"]


def test_one_seed_that_misses_the_target_leaves_no_mean(study):
    trained(study, "a", 50, 50, 50, seed=0)
    trained(study, "a-seed1", 10, 60, 60, 60, seed=1)
    assert (summary(study, "a", 55)["state"], summary(study, "a", 55)["seconds"]) == ("not reached", None)
    assert [summary(study, "a", 50)[unit] for unit in ("seconds", "steps", "gflop")] == [1.5 * HOUR, 15, None]
    assert "1 of 2 | not reached" in table(families(study.store, ["a"]), 55)


def test_by_default_a_weak_run_and_a_strong_one_are_timed_to_the_same_score(study):
    trained(study, "weak", 5, 10, 20, 20, 20)
    trained(study, "strong", 25, 40, 50, 60, 70)
    found = [run.summary(None) for run in families(study.store, ["weak", "strong"])]
    assert [(run["target"], run["steps"]) for run in found] == [(20, 30), (20, 10)]


def test_a_papers_run_has_its_bindings_seeds_and_sums_its_stages(study):
    joined, stages = [], []
    for seed, scores in enumerate([(10, 40, 40, 40), (10, 20, 40, 40, 40)]):
        boxes = trained(study, f"boxes{seed}", 80, 80, seed=seed)
        masks = trained(study, f"masks{seed}", *scores, needs=(boxes,), seed=seed)
        joined.append(changed(study, study.job("train"), needs=(boxes, masks)))
        stages.append((boxes, masks))
    study.store.bind(
        Binding(paper="p", run="r", profile="quick", digest="", weights=joined, trainings=stages)
    )
    found = summary(study, "p:r")
    assert [seed["seconds"] / HOUR for seed in found["seeds"]] == [4, 5]
    assert [seed["train_seconds"] / HOUR for seed in found["seeds"]] == [6, 7]
    assert default_folder(Request(study.store.root), ["p:r"], "paper").name == "quick"
    assert default_folder(Request(study.store.root), ["p:r", "fcn-8s"], "paper").name == "paper"


def test_a_run_without_held_out_scores_is_refused(study):
    trained(study, "a", None, None)
    with pytest.raises(InputError, match="holdout"):
        families(study.store, ["a"])


def test_curves_are_written_without_torch(study):
    trained(study, "=a|$b$", 10, 50, 50, 50)
    script = (
        "import sys; from segrepro.cli.main import main; "
        "main(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = ["profile", "--curves", "=a|$b$", "--store", study.store.root, "--out", study.out]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    assert r"=a\|\$b\$" in done.stdout and "2.0 h" in done.stdout
    points = [
        (line["run"], line["train_seconds"], line["score"]) for line in read_csv(study.out / "curves.csv")
    ]
    assert points[1] == ("'=a|$b$", "7200.0", "50.0")
    assert (study.out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_an_empty_store_has_no_curves(tmp_path):
    assert CliRunner().invoke(main, ["profile", "--curves", "--store", str(tmp_path)]).exit_code == 3


def test_tensorboard_reads_the_events_once_however_often_they_are_written(study):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trained(study, "..", 10, 50)
    for _ in range(2):
        write_events(families(study.store, [".."]), study.out)
    (folder,) = study.out.glob("*/seed0")
    events = reader.EventAccumulator(str(folder)).Reload()
    first, second = events.Scalars("held_out_score")
    assert [(first.step, first.value), (second.step, second.value)] == [(10, 10), (20, 50)]
    assert second.wall_time - first.wall_time == HOUR
    assert [event.value for event in events.Scalars("loss")] == [point.loss for point in training(1, 2).curve]


def test_scores_are_never_mixed_across_protocols_or_with_work_that_was_not_timed(study):
    def scored(run, correct, **protocol):
        key = study.evaluation(counts(correct, correct), **protocol)
        changed(study, key, identity={"upstream": {"weights": run}})

    scored("a", 100)
    scored("b", 0)
    scored("b", 100, options={"test_flip": True})
    scored("b", 100, fingerprint="other truth")
    scored("unprofiled", 100)
    speeds = {"latency_ms": 1, "forward_images_per_second": 1000, "size_mib": 3}
    rows = [row(run, run=run, batch_size=batch, **speeds) for run in "ab" for batch in (1, 2)]
    groups = stored_scores(rows, study.store)
    assert [[(each.row.model, each.miou) for each in group] for group in groups] == [
        [("a", 100), ("b", 0)],
        [("b", 100)],
    ]
    Outputs(study.out).write(profile_files(rows, study.store))
    assert len(read_csv(study.out / "profile-accuracy.csv")) == 3
    assert (study.out / "profile-accuracy.png").exists()


def test_files_keep_names_as_text_and_say_what_broke(study):
    rows = [
        row("=a|$b", latency_ms=2, forward_images_per_second=500, samples={"forward": [0.002]}),
        row("=a|$b", batch_size=8, status="out of memory at batch 8"),
    ]
    Outputs(study.out).write({"profile-accuracy.png": "of an earlier profile"})
    Outputs(study.out).write(profile_files(rows, study.store))
    assert [Row(**each) for each in json.loads(study.text("profile.json"))] == rows
    first, _ = read_csv(study.out / "profile.csv")
    assert (first["model"], json.loads(first["samples"])) == ("'=a|$b", {"forward": [0.002]})
    assert any(
        r"| =a\|\$b |" in line and "| out of memory at batch 8 |" in line
        for line in study.text("profile.md").splitlines()
    )
    assert not (study.out / "profile-accuracy.png").exists()


@pytest.mark.parametrize(
    ("value", "text"), [(0.012345, "0.0123"), (9.996, "10.0"), (12345.6, "12346"), (0, "0.00")]
)
def test_figures_have_three_digits(value, text):
    assert significant(value) == text


def test_a_note_is_said_of_all_only_if_every_row_has_it():
    noted = [row(name, notes=["No training."]) for name in "ab"]
    assert "- All: No training." in speed.tables(noted)
    assert "- a, b: No training." in speed.tables([*noted, row("c")])
