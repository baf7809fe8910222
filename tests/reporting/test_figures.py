import shutil

import pytest
from PIL import Image

from handmade_store import Study, counts, draw_gallery, read_csv, sweep_arrays


def test_the_sweep_plots_its_grid_and_finds_the_break_even_recall(tmp_path):
    study = Study(tmp_path, '[figures.2]\nkind = "sweep"\nrows = [{ label = "$\\\\oops$", run = "a" }]')
    study.bind("a", study.evaluation(counts(75, 75), arrays=sweep_arrays()))
    baseline, break_even = study.cells().values()
    # mIU falls from 90 / 110 at a recall of 1 to 60 / 140 at 0.5, and the baseline is 75 / 125.
    assert float(baseline["measured"]) == 60
    assert float(break_even["measured"]) == pytest.approx(0.5 + 0.5 * (0.6 - 3 / 7) / (9 / 11 - 3 / 7))
    points = read_csv(study.out / "mine/figure2.csv")
    assert [point["precision"] for point in points] == ["1", "0.5", "1", "0.4", "", "0"]
    assert points[1]["mIU"] == "66.6667"
    assert Image.open(study.out / "mine/figure2.png").format == "PNG"

    drawn = (study.out / "mine/figure2.png").read_bytes()
    study.bind("a", study.evaluation(counts(95, 95), arrays=sweep_arrays()))
    assert list(study.cells().values())[1]["measured"] == "not reached"
    assert (study.out / "mine/figure2.png").read_bytes() != drawn


def test_a_gallery_is_kept_from_git_and_an_export_without_images_still_reports(tmp_path):
    study = Study(
        tmp_path, '[figures.7]\nkind = "gallery"\nrows = [{label="A", run="a"}, {label="B", run="b"}]'
    )
    for run, correct in {"a": 40, "b": 80}.items():
        study.bind(run, key := study.evaluation(counts(1, correct)))
        draw_gallery(study.store.folder(key), number=1)
    study.report()
    shown = read_csv(study.out / "mine/figure7.csv")
    assert [(row["image"], row["pAcc"]) for row in shown] == [("image1", "40"), ("image1", "80")]
    assert {"/mine/figure7.png", "/index.html"} <= set(study.text(".gitignore").splitlines())
    assert "data:image/png;base64," in study.text("index.html")

    for folder in list(study.store.root.glob("jobs/*/gallery")):
        shutil.rmtree(folder)
    study.report()
    assert not (study.out / "mine/figure7.png").exists()
    assert "keep no images" in study.text("mine/figure7.md")
    assert "no pictures in this store" in study.text("README.md")
