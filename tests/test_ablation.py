"""Follows docs/ablation.md, from a folder that holds nothing else, and then edits the user's code."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import segrepro
from handmade_store import read_csv
from segrepro.cli.main import main

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "ablation.md").read_text(encoding="utf-8")
REPORT = Path("reports/quick/ablation")


def run(command):
    result = CliRunner().invoke(main, shlex.split(command))
    assert result.exit_code == 0, result.output
    return result


def make_shapes():
    exec(re.search(r"```python\n(.*?)```", (DOCS / "add-a-dataset.md").read_text("utf-8"), re.DOTALL)[1], {})


@pytest.mark.slow
def test_the_walk(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    make_shapes()
    files = dict(re.findall(r"Save this as `(.+?)`.*\n\n```\w+\n((?s:.+?))```", PAGE))
    commands = re.search(r"```sh\n(.+?)```", PAGE, re.DOTALL)[1].splitlines()
    assert set(files) == {"mine.py", "ablation.toml"} and len(commands) <= 4
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    for command in commands:
        run(command.removeprefix("segrepro "))

    claims = read_csv(REPORT.parent / "claims.csv")
    assert [claim["seeds"] for claim in claims] == ["3"] * 3
    assert all(claim["verdict"] in ("supported", "contradicted", "inconclusive") for claim in claims)
    assert all(float(claim["low"]) < float(claim["effect"]) < float(claim["high"]) for claim in claims)
    assert len({claim["effect"] for claim in claims} - {"0.0"}) == 3, "each hook changes the result"

    images = torch.rand(2, 3, 30, 50)
    session = onnxruntime.InferenceSession("winner.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    np.testing.assert_allclose(logits, segrepro.load(commands[1].split()[2])(images).detach(), atol=1e-4)

    table = (REPORT / "table-parts.tex").read_text(encoding="utf-8")
    assert all(part in table for part in (r"\toprule", r"\label", r"\pm", "CE + edge / cutout"))
    if shutil.which("pdflatex"):
        body = rf"\begin{{document}}\input{{{REPORT}/table-parts}}\end{{document}}"
        Path("paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs,graphicx}" + body)
        compiled = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True)
        assert compiled.returncode == 0, compiled.stdout[-1000:]


def test_editing_a_hook_makes_its_runs_stale_and_trains_them_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_shapes()
    Path("study").mkdir()
    Path("study/net.py").write_text("import torch\ndef make(classes): return torch.nn.Conv2d(3, classes, 1)")
    Path("study/hooks.py").write_text(
        "from scale import SCALE\ndef own(x, y): return SCALE * x.square().mean()"
    )
    Path("study/scale.py").write_text("SCALE = 1")
    Path("study/s.toml").write_text(
        """
        recipes.r = { lr = 0.1, steps = 2, validations = 1 }
        models.small.parameters = { factory = "net:make", code_path = "net.py" }
        grids.g = { model = "small", dataset = "../shapes", recipe = "r", vary.loss = ["ce", "hooks:own"] }
        """
    )

    def statuses():
        rows = read_csv(Path("reports/quick/results.csv"))
        return [(row["status"], "stale" in str(row)) for row in rows if row["column"] == "mIU"]

    run("reproduce study/s.toml")
    assert statuses() == [("measured", False)] * 2
    assert any("hooks:own" in log.read_text() for log in Path("runs/jobs").glob("*/log.txt"))
    run("profile --curves g-hooks-own --out curves")
    assert float(read_csv(Path("curves/curves.csv"))[0]["loss:hooks:own"]) > 0

    Path("study/scale.py").write_text("SCALE = 2")
    CliRunner().invoke(main, ["report", "study/s.toml"])
    assert statuses() == [("measured", False), ("missing", True)]
    assert "Reused 2 of 4 jobs" in run("reproduce study/s.toml").output
    assert statuses() == [("measured", False)] * 2
