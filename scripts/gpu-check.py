"""Tests and times this machine's GPU, and writes a folder that can be committed under reports/.

Usage: gpu-check.py [OUT] [--data FOLDER] [--only PART...]. Without --data it needs no network, and no
peer but those of the `test` extra. On a CPU or the simulated GPU it rehearses in small, and keeps no
figure. Exits 1 if a part fails, misses a target or hangs.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT / "bench"))  # The project itself need not be installed.

from bench_table import NO_GPU, read_rows, render  # noqa: E402

from segrepro.table import Table  # noqa: E402

GRACE_SECONDS = 10
"""For an interrupted part to write what it has."""
TITLE = "# GPU check"
PAGES = {
    "recipes": ("recipes.md", "The memory of each `fast` and `paper` recipe"),
    "throughput": ("throughput/profile.md", "Latency, throughput and memory"),
    "demo": ("demo/README.md", "The demo's tables, from generated data"),
    "convergence": ("convergence/curves.md", "How fast the demo's runs converged"),
    "modern": ("modern/README.md", "The `modern` study"),
    "modern-times": ("modern-times/curves.md", "Its times"),
}


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]
    seconds: float | None = 3600
    """Only a hang should reach it: compiling alone can take many minutes on two cores."""


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    torch: str

    @property
    def rehearses(self) -> bool:
        return self.device == "cpu" or "SIMULATED_NAME" in os.environ


def parts(machine: Machine, out: Path, store: Path, data: Path | None = None) -> list[Part]:
    pytest = ["-m", "pytest", "--tb=short", "--show-capture=stderr", "-ra", "-p", "no:cacheprovider"]
    device, small = f"--device={machine.device}", machine.rehearses

    def segrepro(name: str, *words: str, seconds: float | None = Part.seconds) -> Part:
        return Part(name, ["-m", "segrepro", *words, f"--store={store}", f"--out={out / name}"], seconds)

    def peers(name: str, *selection: str) -> Part:
        marker = "cuda and not long" if machine.device == "cuda" else "not cuda and not long"
        results = f"--benchmark-json={store.parent / name}.json"
        return Part(name, [*pytest, "-m", marker, results, "--benchmark-quiet", *selection])

    networks = ["holistic-fcn-plus", "fcn-8s", "light-dcnn", "probe", "--batch-size=1"]
    sizes = ["--size=384", "--batch-size=16", "--precision=float32", "--precision=auto"]
    if small:
        sizes = ["--size=64", "--profile=demo", "--seconds=0.01"]
    short = ["holistic:table6", "--set=steps=4", "--set=max_images=2"] if small else []
    inference = [f"tests/benchmarks/test_{name}.py" for name in ("upsampling", "crf", "oa_seg", "evaluation")]
    on_cuda = [
        Part("tests", [*pytest, "-m", "cuda and not detectron2", "tests"]),
        Part("recipes", ["tests/support/full_size.py", str(out / "recipes.md")]),
    ]
    anywhere = [
        segrepro("throughput", "profile", *networks, *sizes, device),
        segrepro("demo", "reproduce", *short, "--profile=demo", device),
        segrepro("convergence", "profile", "--curves", "--profile=demo"),
    ]
    against_peers = [
        peers("peers-inference", *inference),
        peers("peers-training", "tests/benchmarks/test_training.py", *(["-k", "not mmseg"] if small else [])),
    ]
    study = [
        segrepro("modern", "reproduce", "modern", f"--data={data}", "--profile=quick", device, seconds=None),
        segrepro("modern-times", "profile", "--curves", "--profile=quick"),
    ]
    return [
        *(on_cuda if machine.device == "cuda" else []),
        *anywhere,
        *(against_peers if machine.device != "mps" else []),
        *(study if data else []),
    ]


def run(part: Part, log: Path, environment: dict[str, str]) -> str:
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(part.seconds) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def report(machine: Machine, outcomes: dict[str, tuple[str, int]], out: Path, scratch: Path) -> str:
    if machine.rehearses:
        about = f"**{NO_GPU}** This was a rehearsal in small, on: {machine.name}. It keeps no figure."
        table = Table(("Part", "Outcome"), [(name, outcome) for name, (outcome, _) in outcomes.items()])
        return f"{TITLE}\n\n{about}\n\n{table.markdown()}\n"
    rows = {
        test: row for path in sorted(scratch.glob("peers-*.json")) for test, row in read_rows(path).items()
    }
    logged = [(name, outcome, seconds, f"{name}.log") for name, (outcome, seconds) in outcomes.items()]
    links = [f"- [{title}]({page})" for page, title in PAGES.values() if (out / page).exists()]
    sections = [
        TITLE,
        f"Measured on {machine.name}, with torch {machine.torch}.",
        Table(("Part", "Outcome", "Seconds", "Log"), logged).markdown(),
        "\n".join(links),
        "## Against peers",
        render(rows) if rows else "Nothing was measured.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def without_local_paths(text: str, scratch: Path) -> str:
    for path, name in ((scratch, "TEMP"), (sys.prefix, "ENV"), (ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{path}/", f"{name}/")
    return text


def environment_for(machine: Machine, scratch: Path) -> dict[str, str]:
    # Each job records the project's version, which Python reads from an installed package's metadata.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    metadata = scratch / "site" / "segrepro.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: {name}\nVersion: {version}\n".format(**project), encoding="utf-8")
    folders = [ROOT / "bench", scratch / "site", os.environ.get("PYTHONPATH"), ROOT / ".peers"]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "SEGREPRO_REQUIRE": "cuda" if machine.device == "cuda" else "",
        "SEGREPRO_BENCH_SMALL": str(int(machine.rehearses)),
    }


def this_machine() -> Machine:
    """Asked in another process, so that this one holds no memory on the GPU."""
    question = """
import sys, torch
from segrepro.hardware import Hardware, gpu_fault
if fault := gpu_fault():
    sys.exit(f"The GPU cannot be checked, because {fault}.")
hardware = Hardware.choose()
print(hardware.device.type, hardware.name, torch.__version__, sep="\\n")
"""
    answer = subprocess.run(
        [sys.executable, "-c", question], cwd=ROOT / "bench", stdout=subprocess.PIPE, text=True
    )
    if answer.returncode:
        sys.exit(2)
    return Machine(*answer.stdout.splitlines()[-3:])


def emptied(out: Path) -> Path:
    """Only an earlier check's folder is replaced."""
    readme = out / "README.md"
    if readme.exists() and readme.read_text(encoding="utf-8").startswith(f"{TITLE}\n"):
        for name in (*PAGES, "tests", "peers-inference", "peers-training"):
            shutil.rmtree(out / name, ignore_errors=True)
            for suffix in (".log", ".md"):
                (out / f"{name}{suffix}").unlink(missing_ok=True)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        print(f"{out} holds other files. Name an empty folder, or an earlier check's.", file=sys.stderr)
        sys.exit(2)
    out.mkdir(parents=True, exist_ok=True)
    readme.write_text(f"{TITLE}\n\nNo part has finished.\n", encoding="utf-8")
    return out


def main(out: Path | None, data: Path | None, only: list[str] | None) -> int:
    machine = this_machine()
    card = re.sub(r"[^a-z0-9]+", "-", machine.name.lower()).strip("-")
    usual = ROOT / "runs" / "gpu-check" if machine.rehearses else ROOT / "reports" / "gpu" / card
    out, outcomes = emptied((out or usual).resolve()), {}
    with TemporaryDirectory(prefix="gpu-check-") as folder:
        scratch = Path(folder)
        environment, pages = environment_for(machine, scratch), scratch if machine.rehearses else out
        for part in parts(machine, pages, scratch / "runs", data and data.resolve()):
            if only and part.name not in only:
                continue
            print(f"{part.name}: ", end="", file=sys.stderr, flush=True)
            log, started = scratch / f"{part.name}.log", time.monotonic()
            outcome = run(part, log, environment)
            if outcome == "passed" and part.name in PAGES and not (pages / PAGES[part.name][0]).exists():
                outcome = "wrote no page"
            outcomes[part.name] = outcome, round(time.monotonic() - started)
            print(outcome, file=sys.stderr, flush=True)
            if outcome != "passed" or not machine.rehearses:
                text = without_local_paths(log.read_text(encoding="utf-8", errors="replace"), scratch)
                (out / log.name).write_text(text, encoding="utf-8")
            (out / "README.md").write_text(report(machine, outcomes, out, scratch), encoding="utf-8")
    print((out / "README.md").read_text(encoding="utf-8"))
    print(f"Wrote {out / 'README.md'}.", file=sys.stderr)
    return int(not outcomes or any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, help="by default reports/gpu/CARD")
    parser.add_argument("--data", type=Path, help="the datasets' folder, to run the `modern` study as well")
    parser.add_argument("--only", nargs="+", metavar="PART")
    sys.exit(main(**vars(parser.parse_args())))
