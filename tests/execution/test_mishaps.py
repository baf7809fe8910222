"""Whatever happens to a command, it ends in a clear message or a right result, and loses no work."""

import fcntl
import os
import shutil
import signal

import pytest

import faults
from forked import Project, wait_until
from segrepro.store.store import CHECKPOINT
from toy_paper import STEPS


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def started(command):
    return [
        line.partition("] ")[2].partition(" on ")[0] for line in command.err.splitlines() if line[:1] == "["
    ]


@pytest.fixture
def finished(project, undisturbed):
    for name in ("runs", "out"):
        shutil.copytree(undisturbed.folder / name, project.folder / name)
    return project


@pytest.mark.parametrize(
    ("mishap", "step"),
    [
        ("first step 2 SIGINT", 2),
        ("first step 4 SIGTERM", 4),
        ("first prediction 1 SIGTERM", STEPS // 2),
        ("first prediction 3 SIGINT", STEPS),
    ],
    ids=["Ctrl-C in a step", "SIGTERM in a step", "SIGTERM in a validation", "Ctrl-C in the last validation"],
)
def test_a_signal_checkpoints_at_once(project, undisturbed, mishap, step):
    stopped = project.reproduce(mishap=mishap).ends(130)
    assert "Run the same command" in stopped.err
    assert started(stopped) == ["train first"]
    assert f"Resuming from step {step}." in project.reproduce().ends().err
    assert project.differences(undisturbed) == []
    log = project.log("train", "first")
    assert log.index("interrupted") < log.index(f"Resuming from step {step}.") < log.index("finished")


def test_sigterm_ends_an_evaluation_that_is_busy(project, undisturbed):
    command = project.reproduce(mishap="first prediction 5 pause")
    project.wait_for_pause()
    os.kill(command.process.pid, signal.SIGTERM)
    assert started(command.ends(130)) == ["train first", "evaluate first"]
    assert started(project.reproduce().ends())[0] == "evaluate first"
    assert project.differences(undisturbed) == []


def test_a_failed_job_fails_its_own_cells_and_is_tried_again(project, undisturbed):
    failed = project.reproduce(mishap="first step 2 raise").ends(1)
    assert "RuntimeError: the toy broke" in failed.err
    assert "train second on few/train: It needs train first on few/train, which failed." in failed.err
    assert project.statuses() == {"First": "failed", "Second": "failed", "Apart": "stand-in"}
    assert "Apart" in (project.folder / "out" / "toy" / "table2.md").read_text()
    assert "the toy broke" in project.log("train", "first")
    assert not (project.job("train", "first") / CHECKPOINT).exists(), "half a step was saved"

    assert "train apart" not in started(project.reproduce().ends())
    assert project.differences(undisturbed) == []


@pytest.mark.parametrize(
    ("name", "after", "resumed"),
    [(CHECKPOINT, STEPS + 2, "Resuming from step 2."), ("done.json", 6, ""), ("store.json", 1, "")],
    ids=["a checkpoint", "the reports", "the cache"],
)
def test_a_full_disk_stops_the_command_and_keeps_its_work(project, undisturbed, name, after, resumed):
    full = project.reproduce(before=faults.fill_disk, values=[name, after]).ends(1)
    assert "No space left on device" in full.err and "Free some space" in full.err
    assert not [*project.folder.rglob("*.partial")]
    done = len([*project.store.records()])
    again = project.reproduce().ends()
    assert resumed in again.err and len(started(again)) == 6 - done
    assert project.differences(undisturbed) == []


def test_a_truncated_checkpoint_restarts_the_training(project, undisturbed):
    project.reproduce(mishap="first step 2 SIGTERM").ends(130)
    cut_short(project.job("train", "first") / CHECKPOINT)
    assert "is damaged, so this training starts again" in project.reproduce().ends().err
    assert project.differences(undisturbed) == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("train", "done.json"),
        *(("evaluate", name) for name in ("done.json", "evaluation.npz", "evaluation.json")),
    ],
)
def test_a_truncated_result_is_made_again(finished, undisturbed, kind, name):
    cut_short(finished.job(kind, "first") / name)
    again = finished.reproduce().ends()
    redone = ["train first", "evaluate first"] if kind == "train" else ["evaluate first"]
    assert f"{name} is damaged" in again.err and started(again) == redone
    assert finished.differences(undisturbed) == []


def test_truncated_weights_are_made_again_when_they_are_needed(finished, undisturbed):
    cut_short(finished.job("train", "second") / "weights.safetensors")
    assert started(finished.reproduce().ends()) == []
    shutil.rmtree(finished.job("evaluate", "second"))
    assert started(finished.reproduce().ends()) == ["train second", "evaluate second"]
    assert finished.differences(undisturbed) == []


def test_damage_outside_the_target_does_not_stop_it(finished, undisturbed):
    cut_short(finished.job("evaluate", "first") / "evaluation.npz")
    cut_short(next(finished.folder.glob("runs/index/*/toy/second.json")))
    assert "second.json is damaged" in finished.reproduce(target="toy:table2").ends().err
    assert finished.statuses() == {"First": "missing", "Second": "missing", "Apart": "stand-in"}
    assert started(finished.reproduce().ends()) == ["evaluate first"]
    assert finished.differences(undisturbed) == []


def test_a_loader_thread_that_dies_fails_the_job_after_a_checkpoint(project, undisturbed):
    options = {"target": "toy:table2", "before": faults.break_loader, "values": [6]}
    assert "Reading training data from" in project.reproduce("--workers", "1", **options).ends(1).err
    assert "Resuming from step 2." in project.reproduce().ends().err
    assert project.differences(undisturbed) == []


def test_a_read_only_data_folder_is_only_read(tmp_path, toy_catalog, undisturbed):
    project = Project(tmp_path / "project", shutil.copytree(toy_catalog, tmp_path / "catalog"))

    def stamps():
        # Permissions do not bind root, so these show a write that they would have refused.
        return {path: path.stat().st_ctime_ns for path in [project.catalog, *project.catalog.rglob("*")]}

    for path in stamps():
        path.chmod(0o555)
    before = stamps()
    project.reproduce().ends()
    assert stamps() == before
    assert project.differences(undisturbed) == []


def test_two_commands_share_the_work(project, undisturbed):
    first = project.reproduce(mishap="first step 2 pause")
    project.wait_for_pause()
    second = project.reproduce()
    wait_until(lambda: "Waiting for another command, which is running train first" in second.err)
    assert started(second) == ["train apart", "evaluate apart"]
    with (project.store.root / "lock").open() as lock:
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        project.end_pause()
        first.ends(), second.ends()
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert [path.read_text().count(": started") for path in project.folder.glob("runs/jobs/*/log.txt")] == [
        1
    ] * 6
    assert project.differences(undisturbed) == []


def test_a_command_takes_over_the_job_of_one_that_is_killed(project, undisturbed):
    first = project.reproduce(mishap="first step 3 pause", before=faults.checkpoint_every_step)
    project.wait_for_pause()
    second = project.reproduce()
    wait_until(lambda: "Waiting for another command" in second.err)
    first.kill()
    assert "Resuming from step 2." in second.ends().err
    assert project.differences(undisturbed) == []


def test_a_command_waits_while_the_store_is_cleaned(finished):
    with (finished.store.root / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = finished.reproduce()
        wait_until(lambda: "to be cleaned" in command.err)
        assert command.out == ""
    assert "Apart" in command.ends().out


def test_a_file_system_without_locks_is_refused(project):
    assert "has no file locks" in project.reproduce(before=faults.without_locks).ends(2).err
    assert project.store.keys() == []
