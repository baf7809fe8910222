import base64
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from handmade_store import Study, counts, read_csv, training
from segrepro.errors import InputError

TABLE = """
[tables.1]
title = "Beaches"
columns = ["pAcc", "mIU", "mIU_all_classes"]
errata = "The text rounds 61.5 up."
rows = [
    { label = "Old", published = { pAcc = 50.5 } },
    { label = "A", run = "a", published = { pAcc = 61.5 } },
    { label = "B", run = "b", published = { pAcc = 90 } },
    { label = "C", run = "c" },
]
"""


def printed(study, label, name="mine/table1.md"):
    """The lines of one row of a Markdown table, by source."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in study.text(name).splitlines()]
    found, current = {}, None
    for row in filter(None, rows):
        current = row[0] or current
        if current == label:
            found[row[1]] = row[2:]
    return found


def test_a_cell_holds_the_score_its_interval_and_its_difference(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", counts(50, 70), deviations=["a smaller trunk"], command="segrepro reproduce mine")
    cells = study.cells()
    assert study.text("results.csv").startswith(
        "paper,table,dataset,row,column,published,measured,low,high,status,profile,protocol,deviations,"
        "device,run,"
    )
    assert list(cells["A", "pAcc"].values())[:16] == [
        *("mine", "T1", "sift-flow", "A", "pAcc", "61.5", "60.0", "50.0", "70.0", "measured", "paper"),
        *("beach/test; 2 images; 3 classes; average=union", "a smaller trunk", "Test CPU", "a", "-1.5"),
    ]
    # Two classes have an IoU of 120 / 280, and the third is absent.
    assert float(cells["A", "mIU"]["measured"]) == pytest.approx(300 / 7)
    assert float(cells["A", "mIU_all_classes"]["measured"]) == pytest.approx(200 / 7)
    assert (cells["Old", "pAcc"]["status"], cells["Old", "pAcc"]["measured"]) == ("quoted", "")
    assert {source: row[0] for source, row in printed(study, "A").items()} == {
        "measured": "60.00",
        "95% interval": "50.0–70.0",
        "published": "<ins>61.5</ins>",
        "difference": "-1.50",
    }
    for expected in ["a smaller trunk", "rounds 61.5", "`segrepro reproduce mine`", "Liu, Yuen", "own copy"]:
        assert expected in study.text("mine/table1.md")
        assert expected in study.text("README.md")
    assert study.text("mine/table1.tex").count("rounds 61.5") == 1
    assert read_csv(study.out / "mine/table1.csv") == read_csv(study.out / "results.csv")


def test_seeds_are_averaged_and_their_spread_kept_apart(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", counts(50, 50), counts(60, 60), counts(70, 70))
    cell = study.cells()["A", "pAcc"]
    assert [cell[name] for name in ("measured", "low", "high", "seeds", "seed_sd")] == [
        *("60.0", "60.0", "60.0", "3", "10.0")
    ]


@pytest.mark.parametrize(
    ("fields", "status", "note"),
    [
        (None, "missing", "not run yet"),
        ({"missing": "no /home/me/data/Images folder"}, "missing", "lacks data: no …/Images folder"),
        (
            {"missing": "no /a/sets/VOC/x", "command": "x --data sets"},
            "missing",
            "lacks data: no …/sets/VOC/x",
        ),
        ({"trainings": [["ab12"]]}, "missing", "its jobs are pending"),
        ({"trainings": [["dead"]]}, "failed", "job dead failed: the loss is NaN at step 7"),
        (
            {"digest": "older", "own_definitions": "older"},
            "missing",
            "stale: its definition or code has changed since it ran",
        ),
    ],
)
def test_a_gap_says_why(tmp_path, fields, status, note):
    study = Study(tmp_path, TABLE)
    study.store.fail("dead", "Traceback\nthe loss is NaN at step 7\n")
    if fields:
        study.bind("a", counts(50, 70), **fields)
    cell = study.cells()["A", "pAcc"]
    assert (cell["status"], cell["measured"], cell["note"]) == (status, "", note)
    assert note in study.text("mine/table1.md")


def test_a_split_with_no_labelled_pixel_gives_no_score(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", 0 * counts(1, 1))
    assert study.cells()["A", "mIU"]["status"] == "missing"


def test_best_and_second_are_marked_within_one_protocol(tmp_path):
    study = Study(tmp_path, TABLE)
    for run, correct in {"a": 60, "b": 80, "c": 40}.items():
        study.bind(run, counts(correct, correct))
    study.report()
    assert [printed(study, row)["measured"][0] for row in "ABC"] == ["<ins>60.00</ins>", "**80.00**", "40.00"]
    study.bind("b", study.evaluation(counts(80, 80), fingerprint="other images"))
    study.report()
    assert [printed(study, row)["measured"][0] for row in "ABC"] == ["**60.00**", "80.00", "40.00"]


def test_a_stand_in_is_neither_compared_nor_ranked_with_real_results(tmp_path):
    study = Study(tmp_path, TABLE, "quick")
    study.bind("a", counts(60, 60))
    study.bind("b", counts(99, 99), stand_in="training shortened to 5 steps")
    study.bind("c", counts(40, 40))
    cell = study.cells()["B", "pAcc"]
    assert (cell["status"], cell["measured"], cell["difference"]) == ("stand-in", "99.0", "")
    assert printed(study, "B")["stand-in"][0] == "99.00"
    assert printed(study, "A")["measured"][0] == "**60.00**"
    assert "training shortened to 5 steps" in study.text("README.md")
    assert "faithful" not in study.text("README.md")


def test_a_demo_says_so_first_and_gives_no_difference(tmp_path):
    study = Study(tmp_path, TABLE, "demo")
    study.bind("a", counts(60, 60), stand_in="generated data", generated=True)
    summary = study.report()
    for name in ["README.md", "mine/table1.md", "mine/table1.tex", "index.html"]:
        assert "Stand-in" in study.text(name).splitlines()[0]
        assert "difference" not in study.text(name)
    assert "stand-in" in summary.markdown("mine", "table1").splitlines()[0]
    assert "Liu, Yuen" not in study.text("README.md")


def test_label_precision_and_recall(tmp_path):
    study = Study(
        tmp_path, '[sections."5.5"]\ncolumns = ["precision", "recall"]\nrows = [{label="A", run="a"}]'
    )
    # Both images hold classes 0 and 1. One names all three classes, and the other only class 0.
    logits = np.array([[1.0, 1, 1], [1, -1, -1]])
    study.bind("a", study.evaluation(counts(1, 1), arrays={"label_logits": logits}))
    cells = study.cells()
    assert float(cells["A", "precision"]["measured"]) == pytest.approx(100 * (2 / 3 + 1) / 2)
    assert (cells["A", "recall"]["measured"], cells["A", "recall"]["table"]) == ("75.0", "S5.5")


def test_proposal_recall(tmp_path):
    study = Study(
        tmp_path, '[tables.opn]\ncolumns = ["recall@1", "recall@20"]\nrows = [{label="A", run="a"}]'
    )
    arrays = {"proposals/found": np.array([[1, 2], [0, 1]]), "proposals/objects": np.array([2, 2])}
    study.bind("a", study.evaluation(arrays=arrays))
    assert [cell["measured"] for cell in study.cells().values()] == ["25.0", "75.0"]


@pytest.mark.parametrize("profile", ["demo", "paper"])
def test_sizes_are_measured_with_no_data(tmp_path, profile):
    study = Study(
        tmp_path, '[tables.5]\ncolumns = ["model_size_mib", "mIU"]\nrows = [{label="A", run="a"}]', profile
    )
    study.bind("a", size=study.sized(111.4), missing="no images")
    assert [(cell["status"], cell["measured"]) for cell in study.cells().values()] == [
        ("measured", "111.4"),
        ("missing", ""),
    ]


def test_a_row_can_count_the_size_of_one_part(tmp_path):
    study = Study(
        tmp_path, '[tables.5]\ncolumns = "model_size_mib"\nrows = [{label="A", run="a", size_of="b"}]'
    )
    assert [(need.run, need.scorer) for need in study.paper.exhibits()["table5"]] == [("b", "size")]
    study.bind("a", size=study.sized(1025))
    study.bind("b", size=study.sized(960))
    assert study.cells()["A", "model_size_mib"]["measured"] == "960.0"


def test_convergence_sums_stages_and_names_the_training_device(tmp_path):
    rows = '[{label="A", run="a", published={convergence_hours=77}}, {label="B", run="b"}]'
    study = Study(tmp_path, f'[tables.5]\ncolumns = "convergence_hours"\nrows = {rows}')
    stages = [study.trained(10, 50, 50, device="A GPU"), study.trained(10, 20, 60, 60, device="A GPU")]
    study.bind("a", counts(1, 1), trainings=[stages])
    study.bind("b", counts(1, 1), trainings=[[study.trained(10, 20, 30)]])
    done, improving = study.cells().values()
    assert (done["measured"], done["device"], done["difference"]) == ("5.0", "A GPU", "")
    assert improving["measured"] == "not reached"
    assert "still improving" in improving["note"]
    (picture,) = study.out.glob("*/curves.png")
    assert base64.b64encode(picture.read_bytes()).decode() in study.text("index.html")


def test_a_narrowed_report_keeps_the_other_papers(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", counts(60, 60))
    study.report()
    other = tmp_path / "other.toml"
    other.write_text('[tables.1]\nrows = [{ label = "Q", published = { mIU = 1 } }]')
    study.report(study.catalog.paper(str(other)))
    found = {(cell["paper"], cell["status"]) for cell in read_csv(study.out / "results.csv")}
    assert {("mine", "measured"), ("other", "quoted")} <= found
    shutil.rmtree(study.source)
    assert {cell.paper for cell in study.report(study.catalog.paper(str(other))).cells} == {"other"}


def test_reports_are_portable_repeatable_and_left_alone_when_unchanged(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind(
        "a", counts(50, 70), command=f"segrepro reproduce --data '{tmp_path}/my data' --out={tmp_path}/x"
    )

    def files():
        return {path.name: path.read_bytes() for path in study.out.rglob("*") if path.is_file()}

    study.report()
    first = files()
    assert not any(tmp_path.parent.name.encode() in content for content in first.values())
    for path in study.out.rglob("*"):
        os.utime(path, (0, 0))
    study.report()
    assert {path.stat().st_mtime for path in study.out.rglob("*")} == {0}
    shutil.rmtree(study.out)
    study.report()
    assert files() == first


def test_remembered_intervals_follow_the_counts(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", key := study.evaluation(counts(50, 70)))
    study.report()
    shutil.copy(
        study.store.folder(study.evaluation(counts(10, 30))) / "evaluation.npz", study.store.folder(key)
    )
    assert study.cells()["A", "pAcc"]["high"] == "30.0"
    (study.out / ".cache.json").write_text("{cut short")
    assert study.cells()["A", "pAcc"]["high"] == "30.0"


@pytest.fixture
def awkward(tmp_path):
    names = ["<b>", "a|b", "50%", "=1+1", "[x]_{y}\\", "#$&~^"]
    rows = '[{ label = "<script>", run = "a" }, { label = "[b", run = "a" }]'
    study = Study(
        tmp_path, f'[tables.1]\ntitle = "<i>&50%"\nnotes = ["}}50%", "#"]\nper_class = true\nrows = {rows}'
    )
    study.bind("a", study.evaluation(np.ones((2, 3, len(names)), np.int64), classes=names))
    study.report()
    return study


def test_awkward_names_stay_text(awkward):
    assert not re.search("<script>|<i>|<b>", awkward.text("index.html"))
    assert "&lt;script&gt;" in awkward.text("index.html")
    assert re.search(r"\\<b\\> \| +a\\\|b \|", awkward.text("mine/table1.md"))
    assert "'=1+1" in [cell["column"] for cell in read_csv(awkward.out / "results.csv")]


@pytest.mark.latex
def test_latex_compiles_alone_and_as_input(awkward):
    folder = awkward.out / "mine"
    (folder / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table1}\typeout{WENT ON}\end{document}"
    )
    for name in ("table1", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout
    assert "WENT ON" in done.stdout


def test_an_unchanged_report_imports_nothing_heavy(tmp_path):
    study = Study(tmp_path, '[figures.1]\nkind = "bars"\nrows = [{label="A", run="a"}]')
    study.bind("a", counts(50, 70))
    study.report()
    script = (
        "import sys; from segrepro.cli.main import main;"
        "main(['report', 'mine', '--profile', 'paper', '--out', 'out'], standalone_mode=False);"
        "print({'torch', 'matplotlib', 'pandas', 'numba', 'scipy'} & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "set()"


BESIDE = '[tables.6]\nbeside = "holistic:table6"\nrows = [{ label = "Mine", run = "a" }]'


def test_a_row_beside_a_paper_quotes_what_has_not_run(tmp_path):
    study = Study(tmp_path, BESIDE)
    study.bind("a", counts(50, 70))
    cells = study.cells()
    assert (cells["Mine", "pAcc"]["dataset"], cells["Mine", "pAcc"]["status"]) == ("sift_flow", "measured")
    assert (cells["FCN+", "mIU"]["status"], cells["FCN+", "mIU"]["published"]) == ("quoted", "42.19")
    study.bind("sift-fcn-plus", counts(20, 20), paper=study.catalog.paper("holistic"))
    assert study.cells()["FCN+", "pAcc"]["measured"] == "20.0"
    assert printed(study, "Mine", "mine/table6.md")["measured"][0] == "**60.00**"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("table6", "tabel6", 'Did you mean "table6"'),
        ("holistic", "holistik", 'Did you mean "holistic"'),
        ("Mine", "FCN+", "already has a row"),
        (', run = "a"', "", "no run and no published value"),
        ('run = "a"', 'run = "a", scorer = "truth_filter"', 'Did you mean "truth-filter"'),
        ("rows", 'columns = ["mIUo"]\nrows', 'Did you mean "mIU"'),
        ("[tables.6]", '[tables."../6"]', "should match"),
    ],
)
def test_a_faulty_table_is_refused_before_anything_is_written(tmp_path, old, new, message):
    study = Study(tmp_path, BESIDE.replace(old, new))
    with pytest.raises(InputError, match=message):
        study.report()
    assert not study.out.exists()


def test_reduced_precision_in_any_stage_is_a_departure(tmp_path):
    study = Study(tmp_path, TABLE)
    trained = study.job("train", training(1, 2).model_dump(), precision="bfloat16")
    study.bind("a", counts(50, 70), trainings=[[trained]])
    study.bind("b", counts(50, 70), trainings=[[study.trained(1, 2)]])
    cells = study.cells()
    assert [cells[row, "pAcc"]["deviations"] for row in "AB"] == [
        "bfloat16 arithmetic, on float32 weights",
        "",
    ]
    assert "- A: bfloat16" in study.text("mine/table1.md")


@pytest.mark.parametrize("profile", ["demo", "quick", "fast"])
def test_a_users_own_study_speaks_of_no_paper_and_no_release(tmp_path, profile):
    study = Study(tmp_path, '[tables.1]\nrows = [{ label = "A", run = "a" }]', profile)
    (study.source / "pets").mkdir()
    (study.source / "runs.toml").write_text('[runs.a]\nmodel = "../ready.toml"\ndataset = "pets"')
    study.bind("a", counts(50, 70), deviations=["a smaller trunk"], stand_in="cut short")
    study.report()
    for name in ["README.md", "mine/table1.md", "mine/table1.tex"]:
        assert not re.search("paper|published|official|generated", study.text(name), re.IGNORECASE)
    assert "a smaller trunk" in study.text("mine/table1.md")
    # Its model is the same in every profile.
    assert not re.search("smaller networks|full-size|schedules", study.text("mine/table1.md"))


def test_the_users_notes_stand_beside_every_result_as_plain_text(tmp_path):
    study = Study(tmp_path, TABLE, "demo")
    study.bind("a", counts(50, 70))
    study.out.mkdir()
    written = "\ufeffAn unofficial\r\ncopy.\r\n \r\n\r\n<b>Shared</b> cores.\r\n"
    (study.out / "NOTES.txt").write_bytes(written.encode())
    study.report()
    for name in ["README.md", "mine/table1.md", "mine/table1.tex", "index.html"]:
        assert "Stand-in" in study.text(name).splitlines()[0]
        assert "An unofficial copy." in study.text(name)
        assert "Shared" in study.text(name) and "<b>Shared<" not in study.text(name).replace("\\<", "")
    assert "\n\nAn unofficial copy.\n\n" in study.text("README.md")
    assert re.findall(".*unofficial.*", study.text("mine/table1.tex")) == ["% An unofficial copy."]


def test_an_overridden_averaging_rule_is_named_once(tmp_path):
    study = Study(tmp_path, TABLE)
    study.bind("a", study.evaluation(counts(50, 70), average="all", options={"average": "all"}))
    assert (
        study.cells()["A", "mIU"]["protocol"] == "beach/test; 2 images; 3 classes; average=all (overridden)"
    )
