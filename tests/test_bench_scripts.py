"""The table of `make bench`, and the time limits of `make gpu-check`."""

import json
import os
import runpy
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return lambda name: runpy.run_path(str(SCRIPTS / name))


def race(work, ratio):
    def spread(value):
        return {"median": value, "low": 0.9 * value, "high": 1.2 * value}

    peer = {"name": "a loop", "target": 2, "seconds": spread(0.5 * ratio), "ratio": spread(ratio)}
    machine = {"device": "cpu", "hardware": "CPU", "precision": "bfloat16", "torch": "2"}
    arithmetic = {"flops": 4e10, "peak_flops_per_second": 1e11}
    return {
        "work": work,
        "seconds": spread(0.5),
        "peers": [peer | {"name": "slower", "ratio": spread(9)}, peer],
        **machine,
        **arithmetic,
    }


def test_a_second_run_replaces_its_own_rows_and_nothing_else(script, tmp_path):
    bench, page, results = script("bench.py"), tmp_path / "speed.md", tmp_path / "results.json"
    page.write_text(f"before\n{bench['START']}\n{bench['END']}\nafter\n")

    def run(outcomes, **measured):
        benchmarks = [
            {"fullname": f"test_training.py::test_{name}", "extra_info": row}
            for name, row in measured.items()
        ]
        outcomes = {f"test_training.py::test_{name}": outcome for name, outcome in outcomes.items()}
        results.write_text(json.dumps({"benchmarks": benchmarks, "outcomes": outcomes}))
        bench["publish"](bench["read_rows"](results), tmp_path)
        return page.read_text(encoding="utf-8").splitlines()

    run(dict.fromkeys("abc", "passed"), a=race("A|1", 3), b=race("B", 3), c=race("C", 3))
    lines = run({"a": "skipped", "b": "failed", "c": "failed"}, b=race("B", 1.5))
    assert lines[4:6] == [
        r"| A\|1 | 500 ms | a loop | 3.00× (2.70–3.60) | A |",
        "| B | 500 ms | a loop | 1.50× (1.35–1.80) | A |",
    ]
    assert lines[-4].endswith("80% of 100 GFLOP/s; 40 GFLOP at the peak take 0.4 s, or 1.88×")
    assert (lines[0], lines[-3], lines[-1]) == ("before", "- c: failed", "after")
    assert "Not measured on a GPU." in lines


def test_the_parts_fit_in_ten_minutes(script, tmp_path):
    assert sum(part.seconds for part in script("gpu-check.py")["parts"](tmp_path, True)) < 600


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [("", 60, "passed"), ("1 / 0", 60, "failed"), ("import time; time.sleep(600)", 0.2, "out of time")],
)
def test_a_part_is_held_to_its_time(script, tmp_path, code, seconds, outcome):
    check = script("gpu-check.py")
    part = check["Part"]("part", 0, ["-c", code])
    assert check["run"](part, check["GRACE_SECONDS"] + seconds, tmp_path, dict(os.environ)) == outcome
