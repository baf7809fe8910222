"""Follows docs/add-a-paper.md."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from handmade_store import read_csv
from segrepro.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs/add-a-paper.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.+?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    for command in re.findall(r"```sh\nsegrepro (.+)\n```", PAGE):
        result = CliRunner().invoke(main, [*shlex.split(command), "--set", "max_steps=2"])
        assert result.exit_code == 0, result.output

    cells = {(c["paper"], c["row"], c["column"]): c for c in read_csv(Path("reports/demo/results.csv"))}
    assert cells["mine", "FCN+ with a wider head", "mIU"]["status"] == "stand-in"
    assert cells["mine", "FCN+", "mIU"]["status"] == "quoted"
    assert cells["third", "Filtered", "pAcc"]["published"] == "85.0"
    assert cells["third", "Plain", "model_size_mib"]["status"] == "measured"
    told, plain = (cells["third", row, "pAcc"] for row in ("Plain, told each image's classes", "Plain"))
    assert float(told["measured"]) >= float(plain["measured"])
    assert {path.name for path in Path("reports/demo/third").glob("figure*.png")} == {
        "figure1.png",
        "figure2.png",
    }
