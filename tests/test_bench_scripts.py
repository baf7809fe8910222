"""The table of `make bench`, and the folder of `make gpu-check`."""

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
        "headline": work != "Minor",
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

    run(dict.fromkeys("abcd", "passed"), a=race("A|1", 3), b=race("B", 3), c=race("C", 3), d=race("Minor", 3))
    lines = run({"a": "skipped", "b": "failed", "c": "failed"}, b=race("B", 1.5))
    assert lines[4:7] == [
        r"| A\|1 | 500 ms | a loop | 3.00× (2.70–3.60) | 2× | A |",
        "| B | 500 ms | a loop | 1.50× (1.35–1.80) | 2× | A |",
        "",
    ]
    assert lines[-4].endswith("80% of 100 GFLOP/s; 40 GFLOP at the peak take 0.4 s, or 1.88×")
    assert (lines[0], lines[-3], lines[-1]) == ("before", "- c: failed", "after")
    assert "Not measured on a GPU." in lines


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [("", None, "passed"), ("1 / 0", None, "failed"), ("import time; time.sleep(600)", 0.2, "out of time")],
)
def test_a_part_that_hangs_is_ended(script, tmp_path, code, seconds, outcome):
    check = script("gpu-check.py")
    assert (
        check["run"](check["Part"]("part", ["-c", code], seconds), tmp_path / "log", dict(os.environ))
        == outcome
    )


@pytest.mark.parametrize("simulated", [False, True])
def test_only_a_real_gpus_check_keeps_figures(script, tmp_path, monkeypatch, simulated):
    check, out = script("gpu-check.py"), tmp_path / "report"
    if simulated:
        monkeypatch.setenv("SIMULATED_NAME", "Card")
    measure = "import sys; open(sys.argv[1], 'w').write('5 GiB'); print('5 ms in', sys.prefix + '/lib')"
    check["main"].__globals__.update(
        this_machine=lambda: check["Machine"]("cuda", "Card", "2.14"),
        parts=lambda _, folder, *rest: [
            check["Part"]("recipes", ["-c", measure, str(folder / "recipes.md")])
        ],
    )
    for _ in range(2):
        assert check["main"](out, None, None) == 0
    files = {path.name: path.read_text() for path in out.iterdir()}
    if simulated:
        assert files.keys() == {"README.md"} and "Not measured on a GPU" in files["README.md"]
    else:
        assert "Measured on Card" in files["README.md"] and "(recipes.md)" in files["README.md"]
        assert files["recipes.log"] == "5 ms in ENV/lib\n"


def test_a_check_replaces_no_other_folder(script, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(SystemExit):
        script("gpu-check.py")["emptied"](tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine"
