"""`profile --against` on real timings. Run it with the other cores busy: that is what it must survive."""

import os
from collections import Counter
from statistics import median

import pytest

import segrepro

NETWORK = """
from torch import nn

def make(classes, depth):
    layers = [each for _ in range(depth) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(nn.Conv2d(3, 16, 1), *layers, nn.Conv2d(16, classes, 1))
"""
DEFINITION = """
adapter = "segrepro.adapters.module:Module"
parameters = {{ code_path = "net.py", factory = "net:make", arguments = {{ depth = {} }} }}
"""
TRIALS = 20


@pytest.mark.long
@pytest.mark.parametrize(("depth", "code"), [(40, 0), (46, 1)], ids=["equal", "15-percent-deeper"])
def test_twenty_pairs(benchmark, record, tmp_path, depth, code):
    (tmp_path / "net.py").write_text(NETWORK)
    new, old = tmp_path / "new.toml", tmp_path / "old.toml"
    new.write_text(DEFINITION.format(depth))
    old.write_text(DEFINITION.format(40))

    def trials():
        return [segrepro.profile(new, against=old, size=32, measure="forward") for _ in range(TRIALS)]

    found = benchmark.pedantic(trials, rounds=1)
    codes, slower = Counter(each.exit_code for each in found), [each.timings[0].slower_by for each in found]
    record(
        f"profile --against, {depth} layers against 40",
        f"forward pass; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores",
        measured=f"{codes[0]} passed, {codes[1]} failed, {codes[3]} could not tell; "
        f"slower by {median(slower):+.1f}% ({min(slower):+.1f} to {max(slower):+.1f})",
        limit=f"all {TRIALS} {'fail' if code else 'pass'}",
    )
    assert codes == {code: TRIALS}
