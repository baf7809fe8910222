"""`versus`: how many times faster than its peers a piece of work is, measured in one run."""

import gc
import statistics
import time

import pytest
import torch

from segrepro.hardware import Hardware

LEAST_SAMPLE_SECONDS = 0.02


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
def versus(benchmark, capsys):
    """Call once in a test, as `versus(work, ours, peers, target)`. Returns the ratio to the first peer.

    Each side runs `warmups` times unmeasured, then the sides alternate. A ratio is a peer's time over
    ours within one round, so a drift in the machine's speed cancels. Everything is kept in
    `benchmark.extra_info`, which `--benchmark-json` writes out, in seconds per call. pytest-benchmark's
    own table shows whole samples, and quick work is repeated to fill one.
    """

    def compare(work, ours, peers, target=None, rounds=7, note="", warmups=1, device="auto"):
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
                peer_seconds[name].append(_seconds(peer, calls[peer]))

        def time_ours():
            our_seconds.append(_seconds(ours, calls[ours]))

        benchmark.pedantic(time_ours, setup=time_peers, rounds=rounds)

        results = {
            name: {
                "seconds": _spread(seconds),
                "ratio": _spread([theirs / own for theirs, own in zip(seconds, our_seconds, strict=True)]),
            }
            for name, seconds in peer_seconds.items()
        }
        benchmark.extra_info.update(
            work=work,
            note=note,
            target=target,
            rounds=len(our_seconds),
            hardware=Hardware.choose(device).name,
            torch=str(torch.__version__),
            seconds=_spread(our_seconds),
            peers=[{"name": name, **result} for name, result in results.items()],
        )
        with capsys.disabled():
            print(f"\n{work}: {statistics.median(our_seconds) * 1e3:.2f} ms" + (f" ({note})" if note else ""))
            for name, result in results.items():
                print(
                    "  {median:.2f}× ({low:.2f} to {high:.2f})".format(**result["ratio"]),
                    f"against {name}, {result['seconds']['median'] * 1e3:.2f} ms",
                )
        name, first = next(iter(results.items()))
        ratio = first["ratio"]["median"]
        assert target is None or ratio >= target, f"{work}: {ratio:.2f}× {name}; the target is {target}×"
        return ratio

    return compare
