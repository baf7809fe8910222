"""The speed gate on real timings. A slowdown shows only on a quiet machine."""

import time

import pytest

from segrepro.adapters.holistic import Plus
from segrepro.reporting.gate.judge import check
from tiny_store import segrepro


def profiled(path):
    options = "--profile", "demo", "--size", 64, "--seconds", 0.25, "--json"
    path.write_text(segrepro("profile", "fcn-plus", *options).stdout)
    return path


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return profiled(tmp_path_factory.mktemp("gate") / "baseline.json")


@pytest.mark.long
def test_twenty_unchanged_runs_pass(benchmark, baseline, tmp_path):
    results = [profiled(tmp_path / f"{number}.json") for number in range(20)]
    assert benchmark(lambda: [check(path, baseline).failures for path in results]) == [[]] * 20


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
    found = benchmark(check, profiled(tmp_path / "slow.json"), baseline)
    assert any(finding.name.endswith("latency_ms") for finding in found.having("regression"))
