import numpy as np
import pytest
from PIL import Image

import segrepro
from segrepro.readers.io.palette import VOID_COLOUR
from segrepro.reporting.render import sheet
from user_folders import make_folder, save, save_photo, write

TRUTH = np.array([[0, 0, 1, 1], [0, 0, 1, 255]], np.uint8)
SKY, SEA, VOID = [0, 90, 200], [10, 200, 90], list(VOID_COLOUR)


@pytest.fixture
def drawn(monkeypatch):
    """The headings, rows and legend of each sheet, which is still drawn."""
    sheets, draw = [], sheet.draw_sheet
    monkeypatch.setattr(sheet, "draw_sheet", lambda *parts: sheets.append(parts[1:]) or draw(*parts))
    return sheets


@pytest.fixture
def scored(tmp_path):
    write(tmp_path / "classes.txt", "sky:0,90,200\nsea:10,200,90\nsand:200,200,0\n")
    wrong = {"a": {"bad": [0, 1, 2], "fair": [0]}, "b": {"bad": [2, 3], "fair": [0]}}

    def score(side, **options):
        for name in ("bad", "fair", "perfect"):
            prediction = np.minimum(TRUTH, 1)
            prediction[0, wrong[side].get(name, [])] ^= 1
            colours = [SKY, SEA]
            save(tmp_path / side / f"{name}.png", np.array(colours, np.uint8)[prediction])
            save(tmp_path / "truth" / f"{name}.png", TRUTH)
            save_photo(tmp_path / "photos" / f"{name}.jpg", TRUTH.shape)
        folders = tmp_path / side, tmp_path / "truth", tmp_path / "classes.txt"
        return segrepro.score(*folders, out=tmp_path / f"{side}-out", **options)

    return score


def test_the_worst_images_come_first_in_the_class_lists_colours(tmp_path, scored, drawn):
    scored("a", images=tmp_path / "photos")
    [(headings, rows, key)] = drawn
    assert headings == ["Photo", "Truth", "Prediction", "Errors"]
    assert [caption.split()[0] for caption, _ in rows] == ["bad", "fair"]
    _, truth, prediction, errors = (picture.tolist() for picture in rows[0][1])
    legend = {name: list(colour) for name, colour in key}
    right, wrong = legend.pop("Errors: right"), legend.pop("Errors: wrong")
    assert legend == {"sky": SKY, "sea": SEA, "void": VOID}
    assert (truth[1], prediction[0]) == ([SKY, SKY, SEA, VOID], [SEA, SEA, SKY, SEA])
    assert errors == [[wrong, wrong, wrong, right], [right, right, right, VOID]]
    assert "(worst.png)" in (tmp_path / "a-out/details.md").read_text()
    assert Image.open(tmp_path / "a-out/worst.png").width > 700


def test_compare_shows_which_side_is_right_where(tmp_path, scored, drawn):
    scored("a"), scored("b")
    segrepro.compare(tmp_path / "a-out", tmp_path / "b-out", out=tmp_path / "both")
    headings, [(caption, pictures)], key = drawn[-1]
    assert headings == ["Truth", "A", "B", "Errors"] and caption.startswith("bad")
    names = {tuple(colour): name.removeprefix("Errors: ") for name, colour in key}
    assert [names[tuple(pixel)] for pixel in pictures[-1][0]] == [
        *("only B right", "only B right", "both wrong", "only A right")
    ]
    assert (tmp_path / "both/changed.png").exists()


def test_a_stored_evaluation_keeps_its_sheet_when_it_is_reused(tmp_path, drawn):
    pets = make_folder(tmp_path / "pets")
    save(tmp_path / "theirs/c.png", np.zeros((3, 4), np.uint8))
    toml = write(
        tmp_path / "m.toml", 'adapter = "segrepro.adapters.masks:Masks"\n[parameters]\npath = "theirs"\n'
    )
    for out in ("first", "second"):
        scores = segrepro.evaluate(
            toml, pets, store=tmp_path / "runs", keep=True, out=tmp_path / out, hd95=True
        )
        assert drawn.pop()[0][0] == "Photo" and (tmp_path / out / "thumbnails.npz").exists()
    assert scores.reused and scores.per_class[1].hd95 == 5


def test_predict_paints_in_the_colours_that_a_run_was_trained_with(tmp_path):
    pets = make_folder(tmp_path / "pets", classes="sky:0,90,200\nsea:10,200,90\nsand:200,200,0\n")
    run = segrepro.train("fcn-plus", pets, profile="demo", steps=1, store=tmp_path / "runs")
    [(mask, _)] = segrepro.predict(run, pets / "images/val", out=tmp_path / "out")
    assert Image.open(mask).getpalette()[:6] == SKY + SEA
    assert tuple(SEA) in {
        colour for _, colour in Image.open(tmp_path / "out/legend.png").convert("RGB").getcolors(9999)
    }
