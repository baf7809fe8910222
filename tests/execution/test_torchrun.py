"""Two gloo ranks on loopback, started with the environment that torchrun gives them."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forked import PATIENCE, Project
from segrepro.store.store import WEIGHTS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
# Dropout masks and batch statistics belong to a rank. Adam would blow rounding up where a gradient is tiny.
COMPARABLE = ["--set", "dropout=0.0", "--set", "freeze_norm=true", "--set", "optimizer=sgd"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def two_ranks(start, *arguments, mishaps=("", ""), **options):
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return [
        start(*arguments, environment=place, mishap=mishap, **options)
        for place, mishap in zip(places, mishaps, strict=True)
    ]


def weights_of(project, run):
    return load_file(project.job("train", run) / WEIGHTS)


@pytest.mark.parametrize("batch", [3, 4])
def test_training_matches_one_process_at_the_same_global_batch(project, tmp_path, batch):
    settings = [*COMPARABLE, "--set", f"batch_size={batch}", "--set", "select=last"]
    alone = Project(tmp_path / "alone", project.catalog)
    alone.reproduce(*settings, target="toy:table1").ends()
    leader, follower = (rank.ends() for rank in two_ranks(project.reproduce, *settings, target="toy:table1"))

    assert "Second" in leader.out and follower.out == follower.err == "" and "Warning" not in leader.err
    for run in ("first", "second"):
        torch.testing.assert_close(weights_of(project, run), weights_of(alone, run), rtol=0, atol=1e-6)
        key = project.job("train", run).name
        losses = [[point.loss for point in each.store.training(key).curve] for each in (project, alone)]
        np.testing.assert_allclose(*losses, rtol=1e-5)
        assert project.store.record(key).device.startswith("2 × ")
        assert project.log("train", run).count(": started") == 1
    moved = weights_of(alone, "second")["head.1.weight"] - weights_of(alone, "first")["head.1.weight"]
    assert moved.abs().max() > 1e-3


def test_an_odd_number_of_images_is_scored_once_each(project, undisturbed):
    weights = undisturbed.job("train", "first") / WEIGHTS
    arguments = ["evaluate", weights, "--dataset", "few", "--device", "cpu", "--scorer", "gallery", "--json"]
    alone = Project(project.folder.with_name("alone"), project.catalog)
    key = json.loads(alone.start(*arguments).ends().out)["key"]
    leader, _ = (rank.ends() for rank in two_ranks(project.start, *arguments))

    assert json.loads(leader.out)["miou"] == json.loads(alone.commands[0].out)["miou"]
    shared, whole = (each.store.evaluation(key) for each in (project, alone))
    assert shared.ids == whole.ids and len(whole.ids) == 3
    np.testing.assert_array_equal(shared.counts["plain"], whole.counts["plain"])
    galleries = [
        {p.name: p.read_bytes() for p in each.store.folder(key).glob("gallery/*")}
        for each in (project, alone)
    ]
    assert galleries[0] == galleries[1] != {}


def test_a_signal_to_either_rank_stops_both_and_changes_nothing(project, tmp_path):
    straight = Project(tmp_path / "straight", project.catalog)
    for rank in two_ranks(straight.reproduce, target="toy:table2"):
        rank.ends()
    for mishaps in (("", "apart step 2 SIGTERM"), ("apart prediction 1 SIGINT", "")):
        leader, follower = two_ranks(project.reproduce, target="toy:table2", mishaps=mishaps)
        leader.ends(130), follower.ends()
    for rank in two_ranks(project.reproduce, target="toy:table2"):
        rank.ends()
    assert all(f"Resuming from step {step}." in project.log("train", "apart") for step in (2, 3))
    assert project.differences(straight) == []


@pytest.mark.parametrize("mishaps", [("", "first step 2 raise"), ("first prediction 1 raise", "")])
def test_a_failure_on_one_rank_fails_the_job_and_the_plan_goes_on(project, mishaps):
    leader, follower = two_ranks(project.reproduce, mishaps=mishaps)
    assert "RuntimeError: the toy broke" in leader.ends(1).err and follower.ends().err == ""
    assert project.statuses() == {"First": "failed", "Second": "failed", "Apart": "stand-in"}


def test_a_rank_that_is_killed_ends_the_command(project):
    leader, _ = two_ranks(project.reproduce, mishaps=("", "first step 2 SIGKILL"))
    assert "Rank 0 lost touch with the others" in leader.ends(1).err


def test_a_batch_too_small_to_share_is_refused_before_any_job(project):
    leader, follower = two_ranks(project.reproduce, "--set", "batch_size=1")
    assert "batch_size = 1, which 2 ranks cannot share" in leader.ends(2).err and follower.ends().err == ""
    assert project.store.keys() == []


@pytest.mark.slow
def test_torchrun_itself_trains(project):
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    train = ["train", "toy", "--dataset", "few", "--device", "cpu", "--catalog", project.catalog, "--json"]
    project.folder.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "segrepro", *train],
        cwd=project.folder,
        env=os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["device"].startswith("2 × ")
