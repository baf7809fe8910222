import os
import re
import signal

import pytest
import torch
from rich.console import Console

from forked import is_gone, wait_until
from segrepro.catalog.definitions import RunDefinition
from segrepro.catalog.models import ModelSpec
from segrepro.errors import InputError, SegreproError
from segrepro.execution import cores, devices, execute
from segrepro.execution.backends import local
from segrepro.execution.devices import listed_devices
from segrepro.execution.logs import LOG, copied_to_log
from segrepro.execution.resources import Resources
from segrepro.execution.schedule import Schedule
from segrepro.execution.status import table
from segrepro.planning.jobs import Job
from segrepro.store.store import Store
from segrepro.workflows.request import Request


def workers_of(command):
    return [
        child for child in command.family() if "segrepro.execution.backends.local_worker" in child.cmdline()
    ]


def pid_in(log):
    return int(log.rpartition(", process ")[2].partition(":")[0])


def job(label, *needs):
    upstream = {f"parts.{need.label}": need.key for need in needs}
    model = ModelSpec(name="toy", adapter="")
    return Job(
        kind="train", label=label, identity={"label": label}, model=model, classes=2, upstream=upstream
    )


def schedule_of(folder, *jobs):
    return Schedule({each.key: each for each in jobs}, Store(folder))


@pytest.mark.slow
def test_two_workers_overlap_stop_with_a_checkpoint_and_match_one_process(project, undisturbed):
    command = project.reproduce(device="cpu,cpu", mishap="second prediction 1 pause")
    project.wait_for_pause()
    wait_until(
        lambda: all((project.job("evaluate", run) / "done.json").exists() for run in ("first", "apart"))
    )
    workers = workers_of(command)
    logs = [path.read_text() for path in project.folder.glob(f"runs/jobs/*/{LOG}")]
    assert (
        len(logs) == 5 and set(map(pid_in, logs)) == {worker.pid for worker in workers} and len(workers) == 2
    )

    for pid in (command.process.pid, *(worker.pid for worker in workers)):  # as a terminal sends Ctrl-C
        os.kill(pid, signal.SIGINT)
    command.ends(130)
    assert all(map(is_gone, workers))
    assert "Resuming from step 3." in project.reproduce().ends().err
    assert project.differences(undisturbed) == []


@pytest.mark.slow
def test_a_worker_that_dies_fails_its_job_alone(project):
    command = project.reproduce(device="cpu,cpu", mishap="first step 2 SIGKILL").ends(1)
    assert "The worker on cpu was killed by SIGKILL, perhaps for lack of memory. See runs" in command.err
    assert project.statuses() == {"First": "failed", "Second": "failed", "Apart": "stand-in"}


def test_no_worker_outlives_a_command_that_is_killed(project):
    command = project.reproduce(device="cpu,cpu", mishap="first step 1 pause")
    wait_until(lambda: len(workers_of(command)) == 2)
    workers = workers_of(command)
    command.process.kill()
    wait_until(lambda: all(map(is_gone, workers)), seconds=20)
    assert not (project.folder / "paused").exists(), "they went on to their jobs"


def test_auto_lists_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert listed_devices("auto") == ["cuda:0", "cuda:1", "cuda:2"]
    assert listed_devices("cuda:2, cuda:0") == ["cuda:2", "cuda:0"]
    with pytest.raises(InputError, match="torch sees 3 GPUs"):
        listed_devices("cuda:0,cuda:3")
    for name in ("1", "cuda:", "cuda:01"):
        with pytest.raises(InputError, match=f'unknown device "{name}"'):
            listed_devices(f"cuda:0,{name}")


@pytest.mark.parametrize(("built", "cause"), [(True, "nvidia-smi"), (False, "built without CUDA")])
def test_a_gpu_that_torch_counts_and_cannot_use_is_not_chosen(monkeypatch, built, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(built))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    assert listed_devices("auto") == ["cpu"]
    with pytest.raises(InputError, match=cause):
        listed_devices("cuda")


@pytest.mark.parametrize("spoilt", [False, True])
def test_jobs_leave_a_process_whose_gpu_a_failure_has_spoilt(tmp_path, monkeypatch, spoilt):
    places = {}

    def run_here(job, _store, _resources):
        places[job.key] = "here"
        raise SegreproError("device-side assert triggered")

    def synchronize(_device):
        if spoilt:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def run_on_workers(schedule, _resources, names):
        places.update(dict.fromkeys(schedule.waiting, names))

    monkeypatch.setattr(execute, "run_job", run_here)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(devices, "listed_devices", lambda _text: ["cuda:0"])
    monkeypatch.setattr(local, "run_on_workers", run_on_workers)
    jobs = {each.key: each for each in (job("first"), job("second"))}
    execute.execute(jobs, Store(tmp_path), Resources())
    assert list(places.values()) == ["here", ["cuda:0"] if spoilt else "here"]


@pytest.mark.parametrize(("device", "steps", "shared"), [("auto", 9000, 4), ("auto", 1, 0), ("cpu", 9000, 0)])
def test_small_jobs_share_the_cores_once_the_large_ones_are_done(
    tmp_path, monkeypatch, device, steps, shared
):
    request = Request.parse(store=tmp_path, profile="quick", steps=steps)
    run = request.resolver().resolve("probe", RunDefinition(model="probe", dataset="demo"))
    for seed in range(2):
        request.planner.train_and_evaluate(run, seed, ())
    places = []

    def run_on_workers(schedule, _resources, names, among):
        while job := schedule.next(among):
            places.append((job.kind, names))
            schedule.end(job, None)

    monkeypatch.setattr(execute, "run_job", lambda job, *_: places.append((job.kind, "here")))
    monkeypatch.setattr(local, "run_on_workers", run_on_workers)
    monkeypatch.setattr(devices, "listed_devices", lambda _text: ["cpu"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(cores, "_WORKER_BYTES", 1)
    assert not execute.execute(request.planner.jobs, request.store, Resources(device))
    assert [place for _, place in places] == ["here"] * (6 - shared) + [["cpu", "cpu"]] * shared
    assert {place for kind, place in places if kind == "features"} == {"here"}


def test_a_chain_of_jobs_takes_one_device_and_a_fork_two(tmp_path):
    root = job("root")
    left, right = job("left", root), job("right", root)
    assert schedule_of(tmp_path, root, left, job("last", left)).width == 1
    assert schedule_of(tmp_path, root, left, right).width == 2
    assert schedule_of(tmp_path, root, left, right, job("apart")).width == 3


def test_the_view_shows_what_each_running_job_last_said(tmp_path, capsys):
    first = job("[bold]first")
    schedule = schedule_of(tmp_path, first, job("second", first))
    schedule.start(schedule.next(), "cuda:1")
    assert schedule.next() is None
    (schedule.store.folder(first.key) / LOG).write_text("Training: 1/9, 2 h left\nTraining: 8/9, 1 s left\n")
    Console(width=120).print(table(schedule))
    shown = " ".join(capsys.readouterr().out.split())
    assert re.fullmatch(
        r"cuda:1 train \[bold]first \S+ s Training: 8/9, 1 s left 1 running, 1 waiting", shown
    )


def test_a_log_holds_no_frames_of_a_progress_bar(tmp_path, capsys):
    written = "\x1b[?25l 10%\r\x1b[2K 20%\r\x1b[2Kstep 5\n 30%"
    with copied_to_log(tmp_path):
        Console(stderr=True).file.write(written)
    assert capsys.readouterr().err == written
    assert (tmp_path / LOG).read_text() == "step 5\n"


@pytest.mark.cuda
def test_workers_run_on_gpus(project):
    project.reproduce(device=f"cuda:0,cuda:{torch.cuda.device_count() - 1}").ends()
    assert {record.device for record in project.store.records()} == {torch.cuda.get_device_name(0)}
