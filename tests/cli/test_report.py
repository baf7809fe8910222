import json

import pytest
from click.testing import CliRunner

from handmade_store import Study, counts
from segrepro.cli.main import main

SERVER_TABLE = """
[tables.4]
per_class = true
columns = "mIoU"

[[tables.4.rows]]
dataset = "test"
label = "A+CRF"
run = "a"
scorer = "crf"
stand_in = "b"
published = { cat = 70, mIoU = 74.1 }

[[tables.4.rows]]
dataset = "val"
label = "On val"
run = "b"
scorer = "crf"
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, ["report", *words])


def states(result):
    assert result.exit_code == 0, result.output
    return {(c["row"], c["column"]): (c["status"], c["measured"]) for c in json.loads(result.stdout)["cells"]}


def test_it_prints_the_tables_asked_for_and_writes_them_all(tmp_path, report):
    study = Study(tmp_path, "".join(f'[tables.{n}]\nrows = [{{label="Row {n}", run="a"}}]\n' for n in (1, 2)))
    study.bind("a", counts(50, 70))
    result = report("mine:table2", "--data", "nowhere")
    assert (result.exit_code, "Row 2" in result.stdout, "Row 1" in result.stdout) == (0, True, False)
    assert (tmp_path / "reports/paper/mine/table1.tex").exists()


def test_with_nothing_to_report_it_exits_3_and_says_where_to_look(tmp_path, report):
    study = Study(tmp_path, '[tables.1]\nrows = [{ label = "A", run = "a" }]', "quick")
    assert "Run `segrepro reproduce` first" in report("mine").stderr
    study.bind("a", counts(50, 70))
    result = report("mine")
    assert (result.exit_code, "add --profile quick" in result.stderr) == (3, True)
    assert "It has runs of mine" in report("--profile", "quick").stderr
    assert not (tmp_path / "reports").exists()


def test_a_servers_scores_fill_the_cells_that_await_them(tmp_path, report):
    study = Study(tmp_path, SERVER_TABLE)
    study.bind("a", key := study.evaluation(classes=("background", "cat")))
    (study.store.folder(key) / "submission-crf.tar.gz").write_bytes(b"masks")
    words = ("mine", "--profile", "paper", "--out", "out", "--json")
    assert states(report(*words))["A+CRF", "cat"] == ("awaiting-server", None)
    assert (study.out / "mine/table4-a-crf.tar.gz").read_bytes() == b"masks"
    assert "--server-result A+CRF=FILE" in study.text("mine/table4.md")

    (tmp_path / "scores.txt").write_text("background 90\ncat 60\n")
    mistyped = report(*words, "--server-result", "A-CRF=scores.txt")
    assert (mistyped.exit_code, 'Did you mean "A+CRF"' in mistyped.stderr) == (2, True)
    assert report(*words, "--server-result", "A+CRF=absent.txt").exit_code == 2
    report(*words, "--server-result", "A+CRF=scores.txt")
    found = states(report(*words))
    assert (found["A+CRF", "cat"], found["A+CRF", "mIoU"]) == (("measured", 60), ("measured", 75))


def test_val_stands_in_where_no_server_would_score_the_data(tmp_path, report):
    study = Study(tmp_path, SERVER_TABLE, "demo")
    study.bind("b", study.evaluation(counts(0, 0), {"crf": counts(75, 75)}), stand_in="generated data")
    assert states(report("mine", "--json")) == {
        ("A+CRF", "cat"): ("quoted", None),
        ("A+CRF", "mIoU"): ("stand-in", 60),
        ("On val", "sky"): ("stand-in", 60),
        ("On val", "sea"): ("stand-in", 60),
        ("On val", "mIoU"): ("stand-in", 60),
    }
