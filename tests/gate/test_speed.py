import pytest

from gate_files import cell, failures, gate, timed

LATENCY = "net / batch 1 / 64x64 / float32 / eager / latency_ms"
RATE = LATENCY.replace("latency_ms", "forward_images_per_second")


def run(slowdown=1, machine=1, **fields):
    """`machine` slows the reference workload as well as the model."""
    return [timed([0.02 * slowdown * machine] * 9, [0.001 * machine] * 10, **fields)]


@pytest.mark.parametrize(
    ("slowdown", "machine", "code"),
    [(1.14, 1, 0), (1.16, 1, 1), (0.5, 1.5, 0), (1, 1.5, 3), (1.3, 1.5, 1), (1.3, 0.7, 3), (100, 0.7, 1)],
)
def test_a_ratio_decides_unless_the_machines_own_speed_could_explain_it(tmp_path, slowdown, machine, code):
    found = gate(tmp_path, run(slowdown, machine), run())
    assert (found.exit_code, [name for name, _ in failures(found)]) == (code, [LATENCY, RATE] * bool(code))


@pytest.mark.parametrize(("quickest", "code"), [(0.02, 3), (0.04, 1)])
def test_a_slowdown_that_the_quick_rounds_do_not_show_is_inconclusive(tmp_path, quickest, code):
    assert gate(tmp_path, [timed([quickest] * 2 + [0.06] * 7, [0.001])], run()).exit_code == code


def test_a_stated_rate_is_gated_with_or_without_its_samples(tmp_path):
    for samples in ({}, {"samples": {}, "reference": {}}):
        results = run(**samples)
        results[0]["forward_images_per_second"] *= 0.7
        assert failures(gate(tmp_path, results, run(**samples))) == [(RATE, "regression")]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_timings_from_other_hardware_never_pass_and_size_is_still_gated(tmp_path, precision):
    other = {"device": "CPU B", "precision": precision}
    found = gate(tmp_path, run(**other), run())
    assert (found.exit_code, [each.name for each in found.failures]) == (3, [LATENCY, RATE])
    wider = gate(tmp_path, run(parameters=1001, **other), run())
    assert (wider.exit_code, wider.failures[0].name) == (1, "net / parameters")


@pytest.mark.parametrize(
    ("old", "new", "precision", "code"),
    [
        (None, "fast", "float32", 3),
        ("fast", "stock", "float32", 3),
        ("fast", "fast", "float32", 0),
        (None, "stock", "float32", 0),
        (None, "fast", "bfloat16", 0),
    ],
)
def test_float32_timings_are_compared_only_on_one_path(tmp_path, old, new, precision, code):
    results, baseline = (run(path=path, precision=precision) for path in (new, old))
    assert gate(tmp_path, results, baseline).exit_code == code


def test_one_timing_that_was_not_compared_is_enough_to_withhold_a_pass(tmp_path):
    assert gate(tmp_path, run() + run(model="b", device="CPU B"), run() + run(model="b")).exit_code == 3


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
    assert gate(tmp_path, run(**change), run()).exit_code == code


@pytest.mark.parametrize(
    ("before", "now", "device", "grade"),
    [
        (10.25, 12, "CPU A", "passed"),
        (10.25, 13.4, "CPU A", "regression"),
        (10.25, "not reached", "CPU A", "regression"),
        (10.25, 50, "CPU B", "inconclusive"),
        (0.001, 0.004, "CPU A", "passed"),
        (0.001, "not reached", "CPU A", "inconclusive"),
        ("not reached", 3, "CPU A", "new"),
    ],
)
def test_convergence(tmp_path, before, now, device, grade):
    results = [cell(column="convergence_hours", measured=now, device=device), cell(50)]
    found = gate(tmp_path, results, [cell(column="convergence_hours", measured=before), cell(50)])
    assert [each.grade for each in found.checks if each.kind == "convergence"] == [grade]


def test_seeds_that_would_let_twice_the_time_pass_are_inconclusive(tmp_path):
    baseline = [cell(5.0, 15.0, column="convergence_hours")]
    assert gate(tmp_path, [cell(25, column="convergence_hours")], baseline).exit_code == 3
