"""The speed gate on real timings, as docs/ci.md sets it up."""

import time

import pytest

from segrepro.adapters.holistic import Plus
from segrepro.gate.check import check
from tiny_store import segrepro


def profiled(path, *waiting):
    options = "--profile", "demo", "--size", 64, *waiting, "--json"
    path.write_text(segrepro("profile", "fcn-plus", *options).stdout)
    return path


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return profiled(tmp_path_factory.mktemp("gate") / "baseline.json", "--patience", 30)


@pytest.mark.long
@pytest.mark.parametrize("patient", [False, True], ids=["one-attempt", "with-baseline"])
def test_twenty_unchanged_runs_pass(benchmark, baseline, tmp_path, patient):
    waiting = ("--baseline", baseline) if patient else ()
    results = [profiled(tmp_path / f"{number}.json", *waiting) for number in range(20)]
    assert benchmark(lambda: [check(path, baseline).failures for path in results]) == [[]] * 20


@pytest.mark.long
def test_a_30_percent_slowdown_fails(benchmark, baseline, tmp_path, monkeypatch):
    predict = Plus.predict

    def slowed(model, images):
        started = time.perf_counter()
        prediction = predict(model, images)
        until = started + 1.3 * (time.perf_counter() - started)
        while time.perf_counter() < until:
            pass
        return prediction

    monkeypatch.setattr(Plus, "predict", slowed)
    found = benchmark(check, profiled(tmp_path / "slow.json", "--baseline", baseline), baseline)
    assert any(finding.name.endswith("latency_ms") for finding in found.having("regression"))
