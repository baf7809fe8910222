"""Runs the demo through a real Slurm, disturbs it, and compares every number with a local run's.

    python scripts/slurm_demo.py [TARGET]... [--set KEY=VALUE]...

One training gets the warning that comes before a time limit, and another is pre-empted by an urgent job.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from one_node_slurm import one_node_slurm, slurm
from same_results import differences, results

from segrepro.execution.logs import LOG
from segrepro.store.store import Store

_DISTURBANCES = {
    "a time limit's warning": lambda job: slurm("scancel", "--signal=USR2", job),
    "pre-emption": lambda _: slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true"),
}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["OMP_NUM_THREADS"] = "1"
    root = Path(tempfile.mkdtemp(prefix="segrepro-slurm-"))
    print(f"Working in {root}, which is kept if a check fails.", flush=True)
    submit = [*_reproduce(root / "slurm"), "--executor", "slurm", "--slurm-cpus", "1"]
    store = Store(root / "slurm" / "runs")
    with one_node_slurm(root / "cluster", cpus=1):
        ids = json.loads(subprocess.check_output([*submit, "--detach", "--json"]))["submitted"]
        with subprocess.Popen(submit, stdout=subprocess.DEVNULL) as attached:
            try:
                untouched = dict(ids)
                caught = {
                    name: _interrupt_a_training(store, untouched, disturb, attached)
                    for name, disturb in _DISTURBANCES.items()
                }
                if attached.wait():
                    raise SystemExit("The run through Slurm failed.")
            finally:
                attached.terminate()
    for name, key in caught.items():
        if not (resumed := re.search(r"Resuming from step [1-9]\d*", _log(store, key))):
            raise SystemExit(f"After {name}, job {ids[key]} did not resume from a checkpoint.")
        print(f"After {name}, Slurm job {ids[key]} was requeued: {resumed[0]}.", flush=True)
    submissions = list(root.glob("slurm/runs/jobs/*/slurm/*_submission.sh"))
    if len(submissions) != len(ids):
        raise SystemExit(f"{len(ids)} jobs were submitted {len(submissions)} times.")

    subprocess.run(_reproduce(root / "local"), stdout=subprocess.DEVNULL, check=True)
    clustered, local = (results(root / name / "runs", root / name / "reports") for name in ("slurm", "local"))
    if different := differences(clustered, local):
        raise SystemExit("\n  ".join(["These differ from the local run's:", *different]))
    print(f"{len(ids)} jobs, each submitted once. All {len(local)} results equal the local run's.")
    shutil.rmtree(root)


def _reproduce(folder: Path) -> list[str]:
    places = ["--store", str(folder / "runs"), "--out", str(folder / "reports")]
    return [sys.executable, "-m", "segrepro", "reproduce", *sys.argv[1:], "--device", "cpu", *places]


def _interrupt_a_training(
    store: Store, untouched: dict[str, str], disturb: Callable[[str], str], attached: subprocess.Popen[bytes]
) -> str:
    """Returns its key. A short training may end before the signal arrives, and the next is then tried."""
    tried = []
    while attached.poll() is None:
        for key in list(untouched):
            if store.state(key) == "pending" and "step " in _log(store, key):
                disturb(untouched.pop(key))
                tried.append(key)
        if caught := next((key for key in tried if "interrupted" in _log(store, key)), None):
            return caught
        time.sleep(0.02)
    raise SystemExit("The run ended before a training could be interrupted. Ask for more or longer ones.")


def _log(store: Store, key: str) -> str:
    path = store.folder(key) / LOG
    return path.read_text() if path.exists() else ""


if __name__ == "__main__":
    main()
