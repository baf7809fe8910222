"""Runs the benchmarks and rewrites the table in docs/speed.md. Arguments go to pytest.

Rows that were not measured again are kept. The table is written even if a target is missed, and the exit
code is pytest's. A rehearsal (SEGREPRO_BENCH_SMALL=1) only prints it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench_table import Row, read_rows, render, summary

from segrepro.files import read_text, write_text

ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- make bench: start -->", "<!-- make bench: end -->"


def publish(measured: dict[str, Row], docs: Path) -> None:
    """speed.json holds every row, and speed.md shows the main ones."""
    kept, page = docs / "speed.json", docs / "speed.md"
    rows = (json.loads(read_text(kept)) if kept.exists() else {}) | measured
    write_text(kept, json.dumps(rows, indent=1, ensure_ascii=False) + "\n")
    before, rest = read_text(page).split(START)
    write_text(page, f"{before}{START}\n{summary(rows)}\n{END}{rest.split(END)[1]}")


def main(arguments: list[str]) -> int:
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        options = [f"--benchmark-json={results}", "--benchmark-quiet", "--durations=8", "--tb=short"]
        command = [sys.executable, "-m", "pytest", "tests/benchmarks", "-m", "not long", *options, *arguments]
        code = subprocess.run(command, cwd=ROOT, check=False).returncode
        rows = read_rows(results)
    if rows:
        print(f"\n{render(rows)}\n")
        if os.environ.get("SEGREPRO_BENCH_SMALL") == "1":
            print("A rehearsal: these figures mean nothing, and docs/speed.md is unchanged.")
        else:
            publish(rows, ROOT / "docs")
            print("Wrote docs/speed.md and docs/speed.json.")
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
