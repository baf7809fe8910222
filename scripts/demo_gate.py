"""The project's own gate: four checks of the demo, which docs/ci.md explains. `--accept` renews two.

Usage: demo_gate.py REPORT_FOLDER, after `segrepro reproduce --profile demo`; or demo_gate.py --accept
"""

import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pinned_demo

from segrepro.files import read_text, write_text
from segrepro.gate import render
from segrepro.gate.accept import accept
from segrepro.gate.check import Gate, check
from segrepro.gate.entries import EXIT_CODES, Check, Grade
from segrepro.gate.inputs import read_results

CI = Path(__file__).parents[1] / ".ci"
RETRAINED, RESCORED, LOSSES = (
    CI / "demo-baseline.csv",
    CI / "rescored-baseline.csv",
    CI / "loss-baseline.json",
)

LOSS_SHARE, LOSS_FLOOR = 0.01, 0.02
"""Other instruction sets moved a loss by up to 0.2%, and the proposal network's small one by 0.004."""

LEAST_LEAD = 1.0
"""In points of mIU."""
TOLD = " told the true classes"

Losses = dict[str, list[float]]


def check_losses(losses: Losses, baseline: Losses) -> Gate:
    """A loss that falls fails too: either way, training is no longer what was accepted."""
    checks = [Check(name, "score", "new", "not in the baseline") for name in losses.keys() - baseline.keys()]
    for name, expected in baseline.items():
        if len(losses.get(name, ())) != len(expected):
            checks.append(Check(name, "score", "missing", "it was not trained, or not for as long"))
            continue
        for point, (old, new) in enumerate(zip(expected, losses[name], strict=True), 1):
            allowed = LOSS_FLOOR + LOSS_SHARE * old
            same = abs(new - old) <= allowed
            grade: Grade = "passed" if same else "regression"
            reason = "the same loss" if same else "another loss"
            checks.append(Check(f"{name} / loss {point}", "score", grade, reason, old, new, allowed))
    return Gate(f"The first steps of training against {LOSSES.name}", checks)


def check_collapse(results: Path) -> Gate:
    """Only what the seeds' spread can decide. The other two checks hold the cells that it cannot."""
    gate = check(results, RETRAINED)
    decided = [each for each in gate.checks if each.grade != "inconclusive"]
    return Gate(f"{gate.title}, less {len(gate.checks) - len(decided)} inconclusive cells", decided)


def expected_order() -> Iterator[tuple[str, str]]:
    """Pairs of the holistic paper's runs, the one that should score higher first."""
    both = product(("context", "context-vgg", "sift", "nyu", "ade"), ("fcn-plus", "dilatednet-plus"))
    for prefix, network in [*both, ("ade-full", "fcn-plus")]:
        holistic = f"{prefix}-holistic-{network}"
        yield holistic, f"{prefix}-{network}"
        # One dataset stands in for all, and only the `ade` runs warp it.
        yield "ade-oracle" if prefix == "ade" else "context-oracle", holistic
    yield f"sift-fcn-plus{TOLD}", "sift-holistic-fcn-plus"
    for run in ("context-fcn-8s", "ade-dilatednet"):
        yield f"{run}{TOLD}", run


def check_order(results: Path) -> Gate:
    """Each holistic model beats its baseline, and the true classes beat both."""
    scores = {
        entry.run + (TOLD if "scorer=truth-filter" in entry.protocol else ""): entry.value
        for entry in read_results(results).entries.values()
        if entry.column == "mIU"
    }
    checks = []
    for better, worse in expected_order():
        name, high, low = f"{better} over {worse}", scores.get(better), scores.get(worse)
        if high is None or low is None:
            checks.append(Check(name, "score", "missing", "one of them has no mIU"))
        elif high >= low + LEAST_LEAD:
            checks.append(Check(name, "score", "passed", f"leads by {LEAST_LEAD:g} or more", low, high))
        else:
            checks.append(Check(name, "score", "regression", f"does not lead by {LEAST_LEAD:g}", low, high))
    return Gate("The order of baselines, holistic models and the true classes", checks)


def main(argument: str) -> int:
    accepting = argument == "--accept"
    scores, losses = pinned_demo.run(may_train=accepting)
    out = Path("reports/demo" if accepting else argument)
    write_text(out / "rescored.csv", scores)
    if accepting:
        print(*accept(out / "rescored.csv", RESCORED), sep="\n")
        lines = (f" {json.dumps(name)}: {values}" for name, values in losses.items())
        write_text(LOSSES, "{\n" + ",\n".join(lines) + "\n}\n")
        return 0
    gates = {
        "gate": check(out / "rescored.csv", RESCORED),
        "gate-losses": check_losses(losses, json.loads(read_text(LOSSES))),
        "gate-retrained": check_collapse(out / "results.csv"),
        "gate-order": check_order(out / "results.csv"),
    }
    for name, gate in gates.items():
        render.write_files(gate, out / f"{name}.md", out / f"{name}.xml")
        print(render.markdown(gate))
    codes = [gate.exit_code for gate in gates.values()]
    return next((code for code in EXIT_CODES.values() if code in codes), 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
