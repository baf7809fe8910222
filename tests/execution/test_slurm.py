"""The Slurm executor, on submitit's local back end. scripts/slurm_demo.py runs it on Slurm itself."""

import json
import os
import re
import signal
import sys
from contextlib import suppress

import click
import psutil
import pytest
from click.testing import CliRunner

from forked import wait_until
from segrepro.cli.resources import runs_jobs
from segrepro.execution.backends import slurm
from segrepro.execution.resources import Resources, SlurmOptions
from segrepro.execution.schedule import Schedule
from segrepro.store.store import Store

pytest.importorskip("submitit")
import local_slurm


@pytest.fixture
def submit(project):
    def start(*arguments, **options):
        arguments = ["--executor", "slurm", "--slurm-cpus", "1", *arguments]
        return project.reproduce(*arguments, target="toy:table2", before=local_slurm.install, **options)

    yield start
    cancel_all(project)


def cancel_all(project):
    for submission in filter(local_slurm.is_queued, reversed(local_slurm.submissions(project.folder))):
        with suppress(psutil.NoSuchProcess):
            job = psutil.Process(int(submission["id"]))
            for process in [job, *job.children(recursive=True)]:
                process.kill()


def parsed(*arguments):
    found = []
    command = click.command()(runs_jobs(lambda **given: found.append(Resources.parse(given)[0])))
    result = CliRunner().invoke(command, arguments)
    return found[0].slurm if found else f"{result.output} {result.exception}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in queue reads /proc")
def test_detaching_attaching_and_a_requeue_change_nothing(project, undisturbed, submit):
    ids = json.loads(submit("--detach", "--json", mishap="apart step 4 SIGUSR2").ends().out)["submitted"]
    training, evaluation = local_slurm.submissions(project.folder)
    assert list(ids.values()) == [training["id"], evaluation["id"]]
    assert evaluation["parameters"]["dependency"] == f"afterok:{training['id']}"

    watching = submit()
    wait_until(lambda: "Submitted 0 jobs to Slurm; 2 were there already." in watching.err)
    os.kill(watching.process.pid, signal.SIGINT)
    assert f"scancel {training['id']} {evaluation['id']}" in watching.ends(130).err

    assert "Apart" in submit().ends().out
    assert len(local_slurm.submissions(project.folder)) == 2
    assert re.search(r"(?s)interrupted.*Resuming from step 4\..*finished", project.log("train", "apart"))
    project.reproduce(target="toy:table1").ends()
    assert project.differences(undisturbed) == []


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in queue reads /proc")
def test_a_cancelled_job_fails_its_cells_and_is_submitted_again(project, submit):
    options = ["--slurm-partition", "long", "--slurm-gpus", "a100:1", "--slurm-memory", "32G"]
    watching = submit(*options, "--slurm-time", "1-12", "--slurm-option", "account=vision")
    wait_until(lambda: "Submitted 2 jobs" in watching.err)
    cancel_all(project)
    assert "Slurm ended it without a result" in watching.ends(1).err
    assert project.statuses()["Apart"] == "failed"
    assert "Submitted 2 jobs" in submit("--detach").ends().err

    from submitit.slurm.slurm import _make_sbatch_string

    first, _, again, _ = (each["parameters"] for each in local_slurm.submissions(project.folder))
    script = _make_sbatch_string("true", "folder", **first).splitlines()
    flags = ["partition=long", "gres=gpu:a100:1", "mem=32G", "time=2160", "account=vision", "requeue"]
    assert {f"#SBATCH --{flag}" for flag in flags} <= set(script)
    assert "gres" not in again["additional_parameters"]


@pytest.mark.parametrize(("gpus", "device"), [(None, "cuda"), ("a100:1", "cuda"), ("0", "auto")])
def test_a_job_that_was_given_a_gpu_never_falls_back_to_the_cpu(tmp_path, monkeypatch, gpus, device):
    sent, options = [], SlurmOptions(gpus=gpus)
    monkeypatch.setattr(slurm, "_submit_missing", lambda _, resources, __: sent.append(resources.device))
    slurm.run_on_slurm(Schedule({}, Store(tmp_path)), Resources(slurm=options), options)
    assert sent == [device]


def test_a_submission_from_inside_an_allocation_inherits_only_the_clusters_settings(project, tmp_path):
    """sbatch and squeue are scripts that record their environment."""
    commands = tmp_path / "bin"
    commands.mkdir()
    replies = {"sbatch": 'cp "$1" "$0.script"; echo Submitted batch job $$', "squeue": "", "srun": ""}
    for name, reply in replies.items():
        (commands / name).write_text(f'#!/bin/sh\nenv > "$0.env"\n{reply}\n')
        (commands / name).chmod(0o755)
    kept = ["SLURM_CONF", "SBATCH_ACCOUNT", "SBATCH_QOS"]
    dropped = ["SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_JOB_ID", "SRUN_CPUS_PER_TASK", "SLURMD_NODENAME"]
    dropped += ["SBATCH_JOB_NAME", "SBATCH_PARTITION"]
    environment = dict.fromkeys([*kept, *dropped, "SQUEUE_PARTITION"], "7")
    environment["PATH"] = f"{commands}{os.pathsep}{os.environ['PATH']}"
    options = ["--detach", "--slurm-partition", "long", "--slurm-option", "cpus-per-task=16"]
    project.reproduce("--executor", "slurm", *options, target="toy:table2", environment=environment).ends()

    submitted, asked = (
        set(re.findall(r"(?m)^(\w+)=", (commands / f"{name}.env").read_text()))
        for name in ("sbatch", "squeue")
    )
    assert submitted & {*kept, *dropped} == set(kept)
    assert "SLURM_CONF" in asked and "SQUEUE_PARTITION" not in asked
    assert re.findall(r"--cpus-per-task=(\d+)", (commands / "sbatch.script").read_text()) == ["16", "16"]


def test_without_slurm_nothing_is_recorded(project):
    refused = project.reproduce("--executor", "slurm", environment={"PATH": ""}).ends(2)
    assert "Run it on a login node" in refused.err and project.store.bindings() == []


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("5:30", 6), ("2:00:00", 120), ("2-0", 2880), ("1-2:03", 1563), ("1-0:00:01", 1441)],
)
def test_time_limits_mean_what_they_mean_to_sbatch(text, minutes):
    assert parsed("--executor", "slurm", "--slurm-time", text).minutes == minutes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--detach"], "need --executor slurm"),
        (["--executor", "slurm", "--slurm-time", "4h"], "not a time limit"),
        (["--executor", "slurm", "--slurm-time", "0"], "not a time limit"),
        (["--executor", "slurm", "--slurm-gpus", "4"], "A job uses one GPU"),
        (["--executor", "slurm", "--slurm-option", "qos=a\n#SBATCH --exclusive"], "not NAME or NAME=VALUE"),
    ],
)
def test_bad_options_are_explained(arguments, message):
    assert message in parsed(*arguments)
