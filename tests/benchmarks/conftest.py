"""Fixtures that measure one row of docs/speed.md each, and keep it in `benchmark.extra_info`."""

import gc
import statistics
import time
from itertools import zip_longest

import pytest
import torch

from benchmarking import SMALL, peak_mib, sized
from segrepro.execution import provenance
from segrepro.hardware import Hardware
from segrepro.profiling.peak import matmul_peak

LEAST_SAMPLE_SECONDS = 0.02

collect_ignore = sized([], ["test_gate.py", "test_profile.py"])  # They assert on nothing but timings.
_outcomes = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes minutes, so `make bench` leaves it out unless asked")
    config.addinivalue_line("markers", "headline: a row of the table in docs/speed.md")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.nodeid] = report.outcome


def pytest_benchmark_update_json(output_json):
    """pytest-benchmark does not say which tests failed, and leaves out those that measured nothing."""
    output_json["outcomes"] = _outcomes


def _seconds(work, calls=1):
    gc.collect(0)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _spread(values):
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


@pytest.fixture
def record(benchmark, request):
    """`seconds` are the samples of one call, and `flops` that call's arithmetic."""

    def keep(work, note="", device="cpu", seconds=(), flops=None, precision="auto", **facts):
        hardware = Hardware.choose(device, precision)
        facts |= {
            "work": work,
            "note": note,
            "device": device,
            "hardware": hardware.name,
            "precision": hardware.precision,
            "headline": bool(request.node.get_closest_marker("headline")),
            "version": provenance.commit(),
        }
        if seconds:
            facts |= {"rounds": len(seconds), "seconds": _spread(seconds)}
        if flops:
            facts |= {"flops": flops, "peak_flops_per_second": matmul_peak(hardware)}
        benchmark.extra_info.update(facts, torch=str(torch.__version__), rehearsal=SMALL)

    return keep


@pytest.fixture
def versus(benchmark, record):
    """Call once in a test, as `versus(work, ours, peers, target)`: how many times faster ours is.

    Each side runs `warmups` times unmeasured, then the sides alternate. A ratio is a peer's time over
    ours within one round, so a drift in the machine's speed cancels. `target` is the least ratio to the
    first peer, or a tuple of those to each. Slow peers named in `once` run in the first round alone.
    pytest-benchmark's own table shows whole samples, and quick work is repeated to fill one.
    """

    def compare(work, ours, peers, target=None, rounds=5, note="", warmups=1, device="cpu", once=(), **facts):
        calls = {}
        for side in (ours, *peers.values()):
            fastest = min((_seconds(side) for _ in range(warmups)), default=LEAST_SAMPLE_SECONDS)
            if warmups and fastest < 1:
                # The first call may have compiled something, which says nothing of the next.
                fastest = _seconds(side)
            calls[side] = max(1, int(LEAST_SAMPLE_SECONDS / fastest))

        our_seconds, peer_seconds = [], {name: [] for name in peers}

        def time_peers():
            for name, peer in peers.items():
                if not (our_seconds and name in once):
                    peer_seconds[name].append(_seconds(peer, calls[peer]))

        def time_ours():
            our_seconds.append(_seconds(ours, calls[ours]))

        benchmark.pedantic(time_ours, setup=time_peers, rounds=sized(rounds, 1))

        targets = target if isinstance(target, tuple) else (target,)
        results = [
            {
                "name": name,
                "target": least,
                "seconds": _spread(seconds),
                "ratio": _spread([theirs / own for theirs, own in zip(seconds, our_seconds, strict=False)]),
            }
            for (name, seconds), least in zip_longest(peer_seconds.items(), targets)
        ]
        record(work, note, device, our_seconds, peers=results, **facts)
        for peer in results:
            ratio, least = peer["ratio"]["median"], peer["target"] or 0
            assert SMALL or ratio >= least, f"{work}: {ratio:.2f}× {peer['name']}; the target is {least}×"

    return compare


@pytest.fixture
def timed(benchmark, record):
    """`timed(work, call, limit)`: the median time of a call, which must be under `limit` seconds."""

    def measure(work, call, limit=None, rounds=3, **facts):
        seconds = []
        benchmark.pedantic(lambda: seconds.append(_seconds(call)), rounds=sized(rounds, 1))
        record(work, seconds=seconds, limit=limit and f"under {limit} s", **facts)
        assert SMALL or limit is None or statistics.median(seconds) < limit

    return measure


@pytest.fixture
def lean(benchmark, record):
    """`lean(work, call, limit_mib)`: the memory that a call adds, beyond `allowed_mib`."""

    def measure(work, call, limit_mib, allowed_mib=0, **facts):
        added = max(0, benchmark.pedantic(peak_mib, (call,), rounds=1) - allowed_mib)
        record(work, measured=f"{added:,.0f} MiB", limit=f"under {limit_mib:,} MiB", **facts)
        assert SMALL or added < limit_mib

    return measure
