"""Runs the CUDA tests, the throughput table and the comparisons with peers, in ten minutes at most.

Usage: gpu-check.py OUT. It needs no network, and no peer but those of the `test` extra. Without a GPU it
rehearses every part in small. Exits 1 if a part fails, misses a target or runs out of time.
"""

import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT / "bench"))  # The project itself need not be installed.

from bench_table import NO_GPU, read_rows, render  # noqa: E402

from segrepro.table import Table  # noqa: E402

GRACE_SECONDS = 10
"""For an interrupted part to write what it has. It counts towards the part's time."""


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    """Time that earlier parts left unused is added."""
    arguments: list[str]


def parts(out: Path, gpu: bool) -> list[Part]:
    pytest = ["-m", "pytest", "--tb=short", "--show-capture=stderr", "-ra", "--continue-on-collection-errors"]
    marker = "cuda" if gpu else "not cuda"
    tests = ["tests"] if gpu else ["tests/adapters/test_gpu_parity.py", "tests/training/test_loop.py"]
    networks = ["holistic-fcn-plus", "fcn-8s", "light-dcnn"]
    conditions = ["--device=cuda", "--size=384", "--batch-size=16", "--precision=float32", "--precision=auto"]
    if not gpu:
        conditions = ["--device=cpu", "--size=64", "--profile=demo", "--seconds=0.05"]
    places = [f"--store={out / 'runs'}", f"--out={out / 'profile'}"]

    def peers(name: str, seconds: float, *selection: str) -> Part:
        results = f"--benchmark-json={out / name}.json"
        return Part(
            name, seconds, [*pytest, "-m", f"{marker} and not long", results, "--benchmark-quiet", *selection]
        )

    inference = [f"tests/benchmarks/test_{name}.py" for name in ("upsampling", "crf", "oa_seg", "evaluation")]
    return [
        Part("tests", 150, [*pytest, "-m", marker, f"--junitxml={out / 'tests.xml'}", *tests]),
        Part(
            "throughput", 70, ["-m", "segrepro", "profile", *networks, "--batch-size=1", *conditions, *places]
        ),
        peers("peers-inference", 90, *inference),
        peers("peers-batched", 120, "tests/benchmarks/test_training.py", "-k", "test_batches"),
        peers("peers-batch-1", 155, "tests/benchmarks/test_training.py", "-k", "test_one_image"),
    ]


def run(part: Part, seconds: float, out: Path, environment: dict[str, str]) -> str:
    with (out / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds - GRACE_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report(out: Path, gpu: str, outcomes: list[tuple[str, str, int, str]]) -> str:
    rows = {test: row for path in sorted(out.glob("peers-*.json")) for test, row in read_rows(path).items()}
    profile = out / "profile" / "profile.md"
    rehearsal = f"**{NO_GPU}** This is a rehearsal in small on a CPU: its figures mean nothing."
    sections = [
        "# GPU check",
        f"Measured on {gpu}." if gpu else rehearsal,
        Table(("Part", "Outcome", "Seconds", "Log"), outcomes).markdown(),
        "## Against peers",
        render(rows) if rows else "Nothing was measured.",
        "## Throughput",
        "See [the table and plot](profile/profile.md)." if profile.exists() else "Nothing was measured.",
    ]
    return "\n\n".join(sections) + "\n"


def describe_checkout(folder: Path) -> Path:
    """Each job records the project's version, which Python reads from an installed package's metadata."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    metadata = folder / "segrepro.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text("Name: {name}\nVersion: {version}\n".format(**project), encoding="utf-8")
    return folder


def main(out: Path) -> int:
    deadline = time.monotonic()
    probe = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    gpu = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    folders = [
        ROOT / "bench",
        describe_checkout(out / ".site"),
        os.environ.get("PYTHONPATH"),
        ROOT / ".peers",
    ]
    paths = map(str, filter(None, folders))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    environment |= {"SEGREPRO_REQUIRE": "cuda" if gpu else "", "SEGREPRO_BENCH_SMALL": "0" if gpu else "1"}
    for earlier in [*out.glob("peers-*.json"), out / "profile" / "profile.md"]:
        earlier.unlink(missing_ok=True)

    outcomes = []
    for part in parts(out, bool(gpu)):
        deadline, started = deadline + part.seconds, time.monotonic()
        outcome = run(part, deadline - started, out, environment)
        outcomes.append((part.name, outcome, round(time.monotonic() - started), f"{part.name}.log"))
        print(f"{part.name}: {outcome}", file=sys.stderr, flush=True)
        (out / "README.md").write_text(report(out, gpu, outcomes), encoding="utf-8")
    print(report(out, gpu, outcomes))
    print(f"Wrote {out / 'README.md'}.", file=sys.stderr)
    return int(any(outcome != "passed" for _, outcome, _, _ in outcomes))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(Path(sys.argv[1]).resolve()))
