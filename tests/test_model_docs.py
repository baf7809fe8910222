"""Runs the examples of the pages on adding a model and on Python."""

import re
import shlex
from pathlib import Path

import pytest

from outside_models import run, run_json, spec_of
from user_folders import write


def examples(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```(python|toml|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_adding_a_model(tmp_path, monkeypatch):
    pytest.importorskip("segmentation_models_pytorch")
    monkeypatch.chdir(tmp_path)
    exec(examples("add-a-dataset.md")[0][1], {})
    for language, code in examples("add-a-model.md"):
        if language != "sh":
            write(tmp_path / re.match(r"# (\S+)\n", code)[1], code)
            continue
        for line in code.splitlines():
            finished = run(*shlex.split(line)[1:])
            assert finished.exit_code == 0, f"{line}\n{finished.output}"

    table = Path("reports/demo/mine/table1.md").read_text(encoding="utf-8")
    assert "U-Net" in table and "Holistic FCN+" in table
    trained, tabled = (
        run_json("evaluate", name, "--dataset", "shapes") for name in ("smp-unet", "mine:unet")
    )
    assert trained["key"] == tabled["key"] and trained["miou"] > 70
    assert run_json("evaluate", "brightest", "--dataset", "shapes", "--catalog", "shelf")["miou"] > 80
    assert Path("labelled/overlays/1.png").exists() and spec_of("ade.toml").parameters["hub"]


def test_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for _, code in examples("python.md"):
        exec(code, names)
        assert "plain" in names or not list(tmp_path.iterdir()), "only training writes to the store"
    assert names["result"].images == 8
