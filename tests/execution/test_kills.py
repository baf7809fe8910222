"""SEGREPRO_KILL_POINTS=50 runs every point. By default the first few run."""

import json
import os
import random
import signal
from itertools import chain, zip_longest

import pytest

import faults
from forked import Project

POINTS = int(os.environ.get("SEGREPRO_KILL_POINTS", 6))
KINDS = {
    "checkpoint": "checkpoint",
    "weights": "weights",
    "counts": "evaluation.",
    "binding": "index/",
    "cache": "cache/decoded",
    "report": "out/",
    "record": "runs/",
    "computing": "",
}


def kind_of(path):
    return next(kind for kind, mark in KINDS.items() if mark in path)


@pytest.fixture(scope="module")
def points(tmp_path_factory, toy_catalog, undisturbed):
    """(event number, kind, share written). The kinds take turns, and each begins in the middle of a write."""
    project = Project(tmp_path_factory.mktemp("events"), toy_catalog)
    project.reproduce(before=faults.kill_at, values=[None]).ends()
    assert project.differences(undisturbed) == []
    events = list(map(json.loads, (project.folder / "events.txt").read_text().splitlines()))
    seeded, turns = random.Random(0), []
    for kind in KINDS:
        numbers = [number for number, (_, path) in enumerate(events) if kind_of(path) == kind]
        seeded.shuffle(numbers)
        writes = [number for number in numbers if events[number][0] == "writing"]
        assert writes or kind == "computing"
        turns.append([(number, kind, seeded.random()) for number in dict.fromkeys(writes[:2] + numbers)])
    return list(filter(None, chain.from_iterable(zip_longest(*turns))))


@pytest.mark.parametrize("point", range(POINTS))
def test_resuming_after_sigkill_changes_nothing(project, undisturbed, points, point):
    number, kind, share = points[point]
    project.reproduce(before=faults.kill_at, values=[number, share]).ends(-signal.SIGKILL)
    assert kind_of(json.loads((project.folder / "events.txt").read_text().splitlines()[-1])[1]) == kind
    finished = {path: path.read_bytes() for path in project.folder.glob("runs/jobs/*/done.json")}
    checkpointed = [path.parent for path in project.folder.glob("runs/jobs/*/checkpoint.safetensors")]

    resumed = project.reproduce().ends()

    assert project.differences(undisturbed) == []
    assert {path: path.read_bytes() for path in finished} == finished
    assert "damaged" not in resumed.err
    assert ("Resuming from step" in resumed.err) == any(
        job / "done.json" not in finished for job in checkpointed
    )
    for large_or_shared in ("runs/jobs", "runs/cache/decoded", "out"):
        assert not [*(project.folder / large_or_shared).rglob("*.partial")]


def test_the_comparison_sees_one_step_fewer(project, undisturbed):
    project.reproduce("--set", "max_steps=5").ends()
    different = " ".join(project.differences(undisturbed))
    assert all(what in different for what in ("weights", "counts/plain", "results.csv"))
