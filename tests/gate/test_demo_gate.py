"""The project's own gate: its committed baselines, and faults planted in its models."""

import csv
import json
from pathlib import Path

import pytest

from gate_files import as_csv, gate

ROOT = Path(__file__).parents[2]


def cells(name):
    with (ROOT / ".ci" / name).open(encoding="utf-8", newline="") as file:
        return [cell for cell in csv.DictReader(file) if cell["status"] == "stand-in"]


RESCORED = cells("rescored-baseline.csv")
RUNS = sorted({(cell["paper"], cell["run"]) for cell in RESCORED})


@pytest.fixture
def demo_gate(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return __import__("demo_gate")


def test_every_run_of_the_demo_is_rescored():
    assert {(cell["paper"], cell["run"]) for cell in cells("demo-baseline.csv")} <= set(RUNS)


def test_another_processor_passes_and_a_five_point_fall_in_any_one_run_fails(tmp_path):
    elsewhere = [cell | {"device": "another CPU"} for cell in RESCORED]
    assert gate(tmp_path, elsewhere, RESCORED).exit_code == 0
    for run in RUNS:
        own = [cell for cell in RESCORED if (cell["paper"], cell["run"]) == run]
        point = {"break_even_recall": -0.01}
        lowered = [
            cell
            | {
                "device": "another CPU",
                "measured": float(cell["measured"]) - 5 * point.get(cell["column"], 1),
            }
            for cell in own
        ]
        assert [each.grade for each in gate(tmp_path, lowered, own).checks] == ["regression"] * len(own)


def test_retraining_fails_on_a_collapse_and_not_on_a_wide_spread(tmp_path, demo_gate):
    with demo_gate.RETRAINED.open(encoding="utf-8", newline="") as file:
        retrained = [cell | {"weights": "w-new", "device": "another CPU"} for cell in csv.DictReader(file)]
    for fall, code in ((0, 0), (45, 1)):
        for cell in retrained:
            if (cell["run"], cell["column"]) == ("deeplab", "mIoU"):
                cell["measured"] = float(cell["measured"]) - fall
        (tmp_path / "results.csv").write_text(as_csv(retrained), encoding="utf-8")
        assert demo_gate.check_collapse(tmp_path / "results.csv").exit_code == code


def order(tmp_path, demo_gate, results):
    (tmp_path / "results.csv").write_text(as_csv(results), encoding="utf-8")
    return demo_gate.check_order(tmp_path / "results.csv")


HOLISTIC = [
    cell for cell in cells("demo-baseline.csv") if (cell["paper"], cell["column"]) == ("holistic", "mIU")
]


@pytest.mark.parametrize("seed", range(5))
def test_each_seed_of_the_baseline_puts_the_methods_in_order(tmp_path, demo_gate, seed):
    alone = [cell | {"measured": cell["seed_values"].split("|")[seed].strip()} for cell in HOLISTIC]
    assert not order(tmp_path, demo_gate, alone).failures


def test_any_holistic_model_that_is_out_of_order_or_absent_fails(tmp_path, demo_gate):
    runs = {cell["run"] for cell in HOLISTIC if "holistic" in cell["run"] or "oracle" in cell["run"]}
    assert len(runs) == 13
    for run in runs:
        for wrong in (50,) if "oracle" in run else (50, 99):
            results = [cell | {"measured": wrong} if cell["run"] == run else cell for cell in HOLISTIC]
            assert order(tmp_path, demo_gate, results).exit_code == 1
        assert order(tmp_path, demo_gate, [cell for cell in HOLISTIC if cell["run"] != run]).exit_code == 3


@pytest.mark.parametrize(
    ("losses", "code"), [([2.03, 0.49], 0), ([2.0, 0.45], 1), ([2.0, float("nan")], 1), ([2.0], 3)]
)
def test_losses_must_be_the_same(demo_gate, losses, code):
    assert demo_gate.check_losses({"run": losses}, {"run": [2.0, 0.5]}).exit_code == code


def unfiltered(monkeypatch):
    monkeypatch.setattr("segrepro.adapters.holistic.holistic_filter", lambda pixels, labels: pixels.float())


def untrained(monkeypatch):
    monkeypatch.setattr("torch.optim.AdamW.step", lambda *_: None)


@pytest.mark.parametrize(("fault", "codes"), [(None, (0, 0)), (unfiltered, (1, 1)), (untrained, (0, 1))])
def test_a_model_that_is_really_broken_fails(tmp_path, monkeypatch, demo_gate, fault, codes):
    if fault:
        fault(monkeypatch)
    scores, losses = demo_gate.pinned_demo.run(["holistic:table6", "--rows", "Holistic FCN+"])
    own = [
        cell | {"device": "another CPU"}
        for cell in RESCORED
        if (cell["table"], cell["run"]) == ("T6", "sift-holistic-fcn-plus")
    ]
    (found,) = losses.values()
    expected = json.loads(demo_gate.LOSSES.read_text())["context-holistic-fcn-plus on demo/train"]
    trained = demo_gate.check_losses({"run": found}, {"run": expected})
    assert (gate(tmp_path, scores, own).exit_code, trained.exit_code) == codes
