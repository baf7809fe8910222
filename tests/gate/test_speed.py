import json

import numpy as np
import pytest

from gate_files import cell, failures, gate, timed
from segrepro.gate.accept import accept
from segrepro.gate.check import speed_limits

LATENCY = "net / batch 1 / 64x64 / float32 / eager / latency_ms"
RATE = LATENCY.replace("latency_ms", "forward_images_per_second")


def run(seed, seconds=0.02, rivals=0, **fields):
    """A simulated timing. With rivals, it waits for them after every 3 ms that it runs."""
    random = np.random.default_rng(seed)

    def times(each, count):
        work = each * random.lognormal(0, 0.015) * (1 + random.exponential(0.02, count))
        pauses = np.floor(work / 0.003 + random.random(count)).astype(int)
        return work + 0.003 * random.poisson(rivals * pauses)

    return [timed(times(seconds, 25), times(0.0008, 11), **fields)]


@pytest.mark.parametrize("seconds", [0.001, 0.02])
@pytest.mark.parametrize("rivals", [0, 1, 3])
def test_twenty_unchanged_runs_pass(tmp_path, seconds, rivals):
    codes = [gate(tmp_path, run(n, seconds, rivals), run(99, seconds)).exit_code for n in range(20)]
    assert codes == [0] * 20


@pytest.mark.parametrize("seconds", [0.001, 0.02])
def test_a_30_percent_slowdown_always_fails(tmp_path, seconds):
    for seed in range(20):
        found = gate(tmp_path, run(seed, 1.3 * seconds), run(99, seconds))
        assert (found.exit_code, failures(found)) == (1, [(LATENCY, "regression"), (RATE, "regression")])


def beside_a_neighbour(overhead, seconds, measure="forward", cache=1.0):
    """One round for each of `overhead`: by how much small operators are slowed, while arithmetic is not."""
    rounds = [seconds * factor for factor in overhead]
    references = {
        measure: [0.0004] * (len(rounds) + 1),
        f"{measure}/overhead": [0.0006 * factor for factor in (*overhead, overhead[-1])],
        f"{measure}/cache": [0.0001 * cache] * (len(rounds) + 1),
    }
    row = timed(rounds, [], rounds={measure: rounds}, samples={measure: rounds}, reference=references)
    if measure == "train":
        row["train_images_per_second"] = row["forward_images_per_second"]
        row |= {"latency_ms": None, "forward_images_per_second": None}
    return [row]


@pytest.mark.parametrize(
    ("overhead", "passed", "excused"), [([1.7] * 20, 0, 2), ([1.7] * 17 + [1] * 3, 2, 0), ([1] * 20, 2, 0)]
)
def test_a_neighbour_that_spares_arithmetic_neither_fails_the_gate_nor_hides_a_slowdown(
    tmp_path, overhead, passed, excused
):
    baseline = beside_a_neighbour([1] * 20, 0.001)
    same = gate(tmp_path, beside_a_neighbour(overhead, 0.001), baseline)
    verdicts = [finding.verdict for finding in same.findings if finding.kind == "speed"]
    assert verdicts == ["passed"] * passed + ["not compared"] * excused
    assert gate(tmp_path, beside_a_neighbour(overhead, 0.0013), baseline).exit_code == 1


@pytest.mark.parametrize(("seconds", "verdict"), [(0.001, "passed"), (0.0013, "not compared")])
def test_a_slowdown_that_a_busy_baseline_covers_is_named_and_not_counted_as_a_pass(
    tmp_path, seconds, verdict
):
    found = gate(tmp_path, beside_a_neighbour([1] * 20, seconds), beside_a_neighbour([1.5] * 20, 0.001))
    timings = [finding for finding in found.findings if finding.kind == "speed"]
    assert [finding.verdict for finding in timings] == [verdict] * 2
    assert ("50% slower for the baseline" in timings[0].reason) == (verdict != "passed")


@pytest.mark.parametrize(("measure", "cache", "code"), [("train", 1, 1), ("train", 5, 0), ("forward", 5, 1)])
def test_a_crowded_cache_excuses_only_work_that_brings_in_new_data(tmp_path, measure, cache, code):
    results = beside_a_neighbour([1] * 20, 0.0065, measure, cache)
    assert gate(tmp_path, results, beside_a_neighbour([1] * 20, 0.005, measure)).exit_code == code


@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_limit_that_ends_the_profilers_patience_is_the_gates_own(tmp_path, batch_size):
    def steady(seconds):
        return [
            timed([seconds] * 9, [], batch_size=batch_size, forward_images_per_second=batch_size / seconds)
        ]

    assert [gate(tmp_path, steady(seconds), steady(0.02)).exit_code for seconds in (0.0229, 0.0231)] == [0, 1]
    key = "net", f"batch {batch_size}", "64x64", "float32", "eager", "forward", "CPU A"
    assert speed_limits(tmp_path / "baseline") == {key: pytest.approx(0.023)}


def test_one_lucky_round_does_not_excuse_a_large_slowdown(tmp_path):
    before, now = ([timed(seconds, [0.0004] * 11)] for seconds in ([0.01] * 10, [0.024] + [0.03] * 9))
    assert gate(tmp_path, now, before).exit_code == 1


def test_a_busy_machine_is_named_and_not_counted_as_a_pass(tmp_path):
    unsure = gate(tmp_path, run(0, rivals=3), run(1)).having("not compared")
    assert [finding.name for finding in unsure] == [LATENCY, RATE]
    assert "busy" in unsure[0].reason


@pytest.mark.parametrize("rivals", [0, 3])
def test_accepting_a_busy_machines_timings_warns(tmp_path, rivals):
    (tmp_path / "new").write_text(json.dumps(run(0, rivals=rivals)))
    assert ("was busy" in accept(tmp_path / "new", tmp_path / "old")[-1]) == bool(rivals)


def test_a_stated_rate_is_gated_with_or_without_its_samples(tmp_path):
    for samples in ({}, {"samples": {}, "reference": {}}):
        results = run(0, **samples)
        results[0]["forward_images_per_second"] *= 0.7
        assert failures(gate(tmp_path, results, run(0, **samples))) == [(RATE, "regression")]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_other_hardware_gates_size_alone(tmp_path, precision):
    other = {"device": "CPU B", "precision": precision}
    found = gate(tmp_path, run(0, 1.0, **other), run(1))
    assert (found.exit_code, [each.name for each in found.having("not compared")]) == (0, [LATENCY, RATE])
    wider = gate(tmp_path, run(0, parameters=1001, **other), run(1))
    assert failures(wider) == [("net / parameters", "regression")]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"status": "out of memory at batch 1", "latency_ms": None}, 1),
        ({"status": "failed: KeyError", "latency_ms": None}, 1),
        ({"latency_ms": float("nan")}, 1),
        ({"latency_ms": 0}, 1),
        ({"latency_ms": None}, 3),
        ({"batch_size": 2}, 3),
        ({"classes": 150}, 3),
    ],
)
def test_a_row_that_was_not_measured_alike_never_passes(tmp_path, change, code):
    assert gate(tmp_path, run(0, **change), run(0)).exit_code == code


@pytest.mark.parametrize(
    ("before", "now", "device", "verdict"),
    [
        (10.25, 12, "CPU A", "passed"),
        (10.25, 13.4, "CPU A", "regression"),
        (10.25, "not reached", "CPU A", "regression"),
        (10.25, 50, "CPU B", "not compared"),
        (0.001, 0.004, "CPU A", "passed"),
        (0.001, "not reached", "CPU A", "not compared"),
        ("not reached", 3, "CPU A", "not compared"),
    ],
)
def test_convergence(tmp_path, before, now, device, verdict):
    results = [cell(column="convergence_hours", measured=now, device=device)]
    found = gate(tmp_path, results, [cell(column="convergence_hours", measured=before), cell(50)])
    assert found.findings[0].verdict == verdict
