import re
import subprocess

import numpy as np
import pytest
import torch

import segrepro
from handmade_store import Study, counts, read_csv
from segrepro.formatting import abbreviated
from user_folders import make_folder, write

TABLE = """
[tables.loss]
title = "50% of the loss"
per_class = true
columns = ["mIU", "mDice", "parameters", "gflops", "latency_ms", "images_per_second"]
rows = [{ label = "Base & $x$", run = "a" }, { label = "Ours", latex = 'Ours ($\\lambda$)', run = "b" }]
"""


@pytest.fixture
def ablation(tmp_path):
    study = Study(tmp_path, TABLE, profile="quick")
    for run, seeds, size, ms in (("a", (50, 60, 70), 124, 20.0), ("b", (80, 80, 80), 2, 2.5)):
        speed = {
            "gflops": 3 * ms,
            "latency_ms": ms,
            "images_per_second": 1000 / ms,
            "size": "8x9",
            "batch_size": 1,
        }
        jobs = {"size": study.sized(size), "speed": study.job("speed", speed)}
        study.bind(run, *(counts(right, right) for right in seeds), **jobs)
    return study


def rows_of(text):
    return [
        [cell.strip() for cell in line[:-2].split(" & ")]
        for line in text.splitlines()
        if line.endswith(r"\\")
    ]


def test_a_studys_table_is_one_labelled_float_with_a_row_for_each_method(ablation):
    summary, text = ablation.report(), ablation.text("mine/table-loss.tex")
    assert text.count(r"\begin{table}") == text.count(r"\begin{tabular}") == 1
    assert r"\caption{50\% of the loss.}\label{tab:mine-loss}" in text
    header, base, ours = rows_of(text)
    assert header[1:] == [
        *(r"\rotatebox{90}{sky}", r"\rotatebox{90}{sea}", "mIU", "mDice"),
        *("Parameters", "GFLOPs", "Latency (ms)", "Images/s"),
    ]
    # The IoUs are 50/150, 60/140 and 70/130, and each Dice is the share that is right.
    assert base == [
        *(r"Base \& \$x\$", "43.3", "43.3", r"43.35 $\pm$ 10.27", r"60.00 $\pm$ 10.00"),
        *("32.5 M", "60.0", "20.0", "50.0"),
    ]
    assert [ours[0], *ours[-4:]] == [
        r"Ours ($\lambda$)",
        *(rf"\textbf{{{n}}}" for n in ("524.3 k", "7.50", "2.50", 400)),
    ]
    assert "over 3 seeds" in text and "batch 1 at 8x9 pixels in float32, on Test CPU" in text
    assert r"\lambda" not in ablation.text("mine/table-loss.md")
    assert summary.to_frame().query("row == 'Ours' and column == 'mDice'")["measured"].item() == 80


@pytest.mark.parametrize(("classes", "parts"), [(21, 1), (150, 5)])
def test_only_a_table_too_wide_to_read_is_cut_into_parts(tmp_path, classes, parts):
    study, names = Study(tmp_path, TABLE), [f"class {number}" for number in range(classes)]
    seeds = (np.full((2, 3, classes), 100) - [[wrong], [0], [0]] for wrong in (10, 20))
    study.bind("a", *(study.evaluation(seed, classes=names) for seed in seeds))
    study.report()
    text = study.text("mine/table-loss.tex")
    assert (text.count(r"\begin{table}"), text.count(r"\begin{tabular}")) == (1, parts)
    assert re.findall(r"class \d+", text) == names


@pytest.mark.latex
@pytest.mark.parametrize("packages", ["", r"\usepackage{booktabs,graphicx}"])
def test_a_paper_can_input_it_and_refer_to_it(ablation, packages):
    ablation.report()
    body = r"\input{table-loss}\ref{tab:mine-loss}\input{table-loss}"
    write(
        ablation.out / "mine/paper.tex",
        rf"\documentclass{{article}}{packages}\begin{{document}}{body}\end{{document}}",
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=ablation.out / "mine", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert r"\newlabel{tab:mine-loss}{{1}" in (ablation.out / "mine/paper.aux").read_text()


@pytest.mark.parametrize(
    ("score", "sky", "sea"),
    [("dice", 200 * 30 / 70, 200 * 50 / 110), ("Precision", 100, 50 / 0.6), ("accuracy", 75, 100)],
)
def test_classes_can_show_other_scores(tmp_path, score, sky, sea):
    study = Study(tmp_path, f'[tables.1]\nper_class = "{score}"\nrows = [{{ label = "A", run = "a" }}]')
    study.bind("a", np.array([[[30, 50, 0], [30, 60, 0], [40, 50, 0]]] * 2))
    cells = study.cells()
    assert [
        float(cells["A", name][field]) for name in ("sky", "sea") for field in ("measured", "low")
    ] == pytest.approx([sky, sky, sea, sea])
    assert f"{score} by class".casefold() in cells["A", "sky"]["protocol"].casefold()


def test_a_claim_may_rest_on_dice_but_not_on_one_timing(tmp_path):
    claim = '[[claims]]\ntext = "A wins"\nhigher = "a"\nlower = "b"\nmetric = "{}"\nfixed_weights = true'
    study = Study(tmp_path / "dice", claim.format("mDice"))
    study.bind("a", counts(*[80] * 30))
    study.bind("b", counts(*[50] * 30))
    assert study.report().to_frame("claims")["effect"].tolist() == pytest.approx([30])
    with pytest.raises(segrepro.InputError, match="no interval"):
        Study(tmp_path / "speed", claim.format("latency_ms")).report()


def test_counts_are_abbreviated_without_a_thousand_of_the_unit():
    assert [*map(abbreviated, (56, 1234, 999_960, 32_520_000, 1.2e9))] == [
        "56",
        "1.2 k",
        "1.0 M",
        "32.5 M",
        "1.2 B",
    ]


def test_reproduce_times_its_runs_and_measures_hd95_for_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_folder(tmp_path / "pets")
    model = 'adapter = "segrepro.adapters.module:Module"\nrecipe = ""\n'
    model += '[parameters]\nfactory = "torch.nn:Conv2d"\n'
    write(tmp_path / "net.toml", model + "arguments = { in_channels = 3, out_channels = 3, kernel_size = 1 }")
    write(
        tmp_path / "study.toml",
        '[runs.a]\nmodel = "net.toml"\ndataset = "./pets"\n[timing]\nsize = [20, 50]\nbatch_size = 2\n'
        '[tables.1]\nper_class = "HD95"\ncolumns = ["HD95", "gflops", "latency_ms", "images_per_second"]\n'
        'rows = [{ label = "A", run = "a" }]',
    )
    first = segrepro.reproduce("study.toml", device="cpu", out="out")
    values = {cell["column"]: float(cell["measured"]) for cell in read_csv(tmp_path / "out/results.csv")}
    assert first.to_frame().shape[0] == 7
    assert values["gflops"] == pytest.approx(2 * 3 * 3 * 20 * 50 / 1e9, abs=1e-6)
    assert values["images_per_second"] == pytest.approx(2000 / values["latency_ms"], rel=1e-3)
    assert values["HD95"] == pytest.approx(np.mean([values[name] for name in ("background", "cat", "dog")]))
    assert re.search("<th[^>]*>gflops</th>", first._repr_html_())
    assert segrepro.reproduce("study.toml", device="cpu", out="out").reused
    assert segrepro.report("study.toml", out="out").as_json()["cells"] == first.as_json()["cells"]


def test_profiles_and_comparisons_show_as_frames_and_in_a_notebook():
    rows = segrepro.profile(torch.nn.Conv2d(3, 2, 1), classes=2, size_only=True)
    assert rows.to_frame()["parameters"].tolist() == [8] and ">8</td>" in rows._repr_html_()
    a, b = (segrepro.score([[[0, 0, 1, last]]], [[[0, 0, 1, 1]]], ["<b>", "cat"]) for last in (1, 0))
    compared = segrepro.compare(a, b)
    assert compared.to_frame().set_index("class")["difference"]["cat"] == 50
    assert "<td>&lt;b&gt;</td>" in compared._repr_html_()
