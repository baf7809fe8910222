"""Input that allows two readings stops the command, and each option that it names gives its reading."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import segrepro
from segrepro.cli.main import main
from segrepro.errors import InputError
from user_folders import IDS, define, make_folder, opened, save, save_photo, write

TRUTH = np.kron(np.uint8([[0, 0, 1, 1]]), np.ones((8, 8), np.uint8))
GUESS = np.kron(np.uint8([[0, 1, 1, 1]]), np.ones((8, 8), np.uint8))
BINARY_MIOU = pytest.approx(100 * (1 / 2 + 2 / 3) / 2)
BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(main, [*line.split(), "--json"])


def miou(line):
    result = run(f"score {line}")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["miou"]


def refusal(line):
    result = run(line)
    assert result.exit_code == 2, result.output
    return result.stderr


def test_rival_mask_folders():
    for split, number in [("training", 21), ("training", 22), ("test", 1), ("test", 2)]:
        save_photo(Path(f"d/{split}/images/{number:02}_{split}.tif"), TRUTH.shape)
        save(Path(f"d/{split}/1st_manual/{number:02}_manual1.gif"), TRUTH * 255, optimize=False)
        save(Path(f"d/{split}/mask/{number:02}_{split}_mask.png"), GUESS * 255)
        save(Path(f"d/{split}/predictions/{number:02}_pred.png"), GUESS * 255)
    write(Path("d/classes.txt"), "0,background\n255,vessel")
    line = "d/test/predictions --dataset d"
    said = refusal(f"score {line}")
    assert '`masks = "mask"` or `masks = "1st_manual"` under [options] in' in said and "dataset.toml" in said
    for folder, expected in [("1st_manual", BINARY_MIOU), ("mask", 100)]:
        write(Path("d/dataset.toml"), f'[options]\nmasks = "{folder}"')
        assert miou(line) == expected


def test_folders_of_other_things_are_no_rivals(tmp_path):
    make_folder(tmp_path, "ab", ids=np.zeros((20, 20), np.uint8))
    for name in "ab":
        write(tmp_path / f"Annotations/{name}.xml", "<annotation/>")
        save(tmp_path / f"infrared/{name}.png", np.arange(400).astype(np.uint8).reshape(20, 20))
        save_photo(tmp_path / f"thumbnails/{name}.jpg")
    assert run("data check .").exit_code == 0
    (tmp_path / "masks").rename(tmp_path / "drawn")
    (tmp_path / "Annotations").rename(tmp_path / "boxes")
    assert run("data check .").exit_code == 0


def test_palettes_that_disagree():
    """Each truth has only the colours that it uses, as an adaptive palette does."""
    for name, colour, index in [("a", RED, 1), ("b", GREEN, 2)]:
        save_photo(Path(f"d/images/{name}.jpg"), TRUTH.shape)
        save(Path(f"d/masks/{name}.png"), TRUTH, [BLACK, colour])
        save(Path(f"pred/{name}.png"), TRUTH * index)
    write(Path("d/classes.txt"), "ground\nred\ngreen")
    write(Path("d/dataset.toml"), "options.val_share = 1")
    assert "--palette indices" in refusal("score pred d/masks --classes 3")
    assert 'palette = "indices"' in refusal("data check d")
    assert miou("pred d/masks --classes 3 --palette indices") == 50
    write(Path("d/dataset.toml"), 'options = { val_share = 1, palette = "indices" }')
    assert miou("pred --dataset d") == 50
    write(Path("d/classes.txt"), "ground:0,0,0\nred:255,0,0\ngreen:0,255,0")
    assert miou("pred d/masks --classes d/classes.txt") == miou("pred --dataset d") == 100


def test_predictions_may_have_other_colours_but_not_the_truths_in_another_order():
    save(Path("truth/a.png"), TRUTH, [BLACK, RED])
    save(Path("pred/a.png"), GUESS, [BLACK, GREEN, RED])
    assert miou("pred truth --classes 2") == BINARY_MIOU
    save(Path("pred/a.png"), 1 - GUESS, [RED, BLACK])
    assert "palettes disagree" in refusal("score pred truth --classes 2")


def test_predictions_with_a_numbering_of_their_own():
    write(Path("classes.txt"), "-1,none\n1,car\n0,sky\n7,road\n")
    save(Path("truth/a.png"), np.uint8([[0, 1, 7, 7]]))
    save(Path("pred/a.png"), np.uint8([[0, 1, 2, 1]]))
    save(Path("mine/a.png"), np.uint8([[5, 4, 3, 4]]))
    write(Path("mine.txt"), "3,road\n4,car\n5,sky")
    expected = pytest.approx(100 * (1 + 1 / 2 + 1 / 2) / 3)
    assert miou("pred truth --classes classes.txt --prediction-ids indices") == expected
    assert miou("mine truth --classes classes.txt --prediction-ids mine.txt") == expected
    write(Path("mine.txt"), "3,street\n4,car")
    assert "lists street" in refusal("score mine truth --classes classes.txt --prediction-ids mine.txt")


def test_train_ids_against_cityscapes_label_ids():
    save(Path("d/gtFine/val/ulm/ulm_000001_000019_gtFine_labelIds.png"), np.uint8([[7, 7, 8, 26, 0]]))
    save(Path("pred/ulm_000001_000019_pred.png"), np.uint8([[0, 1, 1, 13, 5]]))
    said = refusal("score pred --dataset d")
    assert "--prediction-ids indices" in said and "--prediction-ids truth" in said
    assert miou("pred --dataset d --prediction-ids indices") == pytest.approx(100 * (1 / 2 + 1 / 2 + 1) / 3)
    assert miou("pred --dataset d --prediction-ids truth") == 0


@pytest.mark.parametrize("first", [0, 1])
def test_advice_on_trimaps_leads_to_the_right_score(first):
    save(Path("truth/a.png"), np.uint8([[1, 1, 2, 2, 3, 3]]))
    save(Path("pred/a.png"), np.uint8([[0, 0, 1, 1, 2, 1]]) + first)
    assert "--classes 1-3" in refusal("score pred truth --classes 3")
    assert first or "--shift 1" in refusal("score pred truth --classes 1-3")
    assert miou(f"pred truth --classes 1-3 --shift {1 - first}") == pytest.approx(
        100 * (1 + 2 / 3 + 1 / 2) / 3
    )
    assert "--shift" not in run("score pred truth --classes 3 --void 3").stderr


@pytest.mark.parametrize("truth", ["a.png", "a.jpg"])
@pytest.mark.parametrize("level", [1, 255])
def test_a_threshold_for_soft_masks(truth, level):
    noise = np.random.default_rng(0).integers(0, 8, TRUTH.shape, np.uint8)
    save(Path("d/masks") / truth, np.where(TRUTH, 255 - noise, noise))
    save(Path("pred/a.png"), GUESS * level)
    write(Path("d/classes.txt"), "0,background\n255,polyp")
    assert "--threshold 128" in refusal("score pred d/masks --classes 2")
    assert miou("pred d/masks --classes 2 --threshold 128") == BINARY_MIOU
    write(Path("d/dataset.toml"), "options = { threshold = 128, val_share = 1 }")
    assert miou("pred --dataset d") == BINARY_MIOU
    assert "two classes" in refusal("score pred d/masks --classes 3 --threshold 128")


def test_a_threshold_for_probabilities():
    assert segrepro.score([GUESS * 0.6 + 0.1], [TRUTH], classes=2, threshold=0.5).miou == BINARY_MIOU


@pytest.mark.parametrize(("orientation", "size"), [(3, (3, 4)), (2, (3, 4)), (6, (4, 4))])
def test_exif_turns_that_no_size_settles(tmp_path, orientation, size):
    save_photo(make_folder(tmp_path, ids=np.zeros(size, np.uint8)) / "images/val/c.jpg", size, orientation)
    with pytest.raises(InputError, match=r"c\.jpg.*`upright = true`.*`upright = false`.*dataset\.toml"):
        opened(tmp_path).split("val")
    assert "EXIF" in refusal("data check .") and opened(tmp_path).split("val", images=False).ids == ("c",)
    turned, stored = (
        opened(define(tmp_path, f"options.upright = {each}")).split("val").image(0)
        for each in ("true", "false")
    )
    assert np.array_equal(
        turned, {2: stored[:, ::-1], 3: stored[::-1, ::-1], 6: np.rot90(stored, -1)}[orientation]
    )


def test_two_kinds_of_truth_in_one_folder():
    for number in (1, 2):
        save(Path(f"truth/{number}_1stHO.png"), TRUTH), save(Path(f"truth/{number}_2ndHO.png"), GUESS)
        save(Path(f"pred/pred_{number}.png"), GUESS)
    said = refusal("score pred truth --classes 2")
    assert '--truth-names "{}_1stHO"' in said and '--truth-names "{}_2ndHO"' in said
    assert miou("pred truth --classes 2 --truth-names {}_1stHO") == BINARY_MIOU


@pytest.mark.parametrize("prediction", ["{}.png", "{}_mask.png"])
def test_a_resized_roboflow_export(prediction):
    for name, truth in [("a_jpg.rf.1f", TRUTH), ("b_jpg.rf.2e", np.zeros((50, 60), np.uint8))]:
        save_photo(Path(f"d/valid/{name}.jpg"), TRUTH.shape)
        save(Path(f"d/valid/{name}_mask.png"), truth)
        save(Path("pred", prediction.format(name)), TRUTH)
    write(Path("d/valid/_classes.csv"), "Pixel Value, Class\n0, background\n1, cat")
    assert run("data check d").exit_code == 0
    assert miou("pred --dataset d") == miou("pred d/valid --classes 2") == BINARY_MIOU


def test_a_frame_that_cvat_lists_without_a_mask_is_background(tmp_path):
    write(tmp_path / "labelmap.txt", "crack:250,50,83::\nbackground:0,0,0::")
    write(tmp_path / "ImageSets/Segmentation/Validation.txt", "a\nb")
    save(tmp_path / "SegmentationClass/a.png", np.full((*IDS.shape, 3), (250, 50, 83), np.uint8))
    save_photo(tmp_path / "JPEGImages/a.jpg"), save_photo(tmp_path / "JPEGImages/b.jpg")
    split = opened(tmp_path).split("val")
    assert [split.labels(n).tolist() for n in range(2)] == [np.full(IDS.shape, n).tolist() for n in range(2)]
    assert "1 frames have no annotations" in run("data check .").stdout


@pytest.mark.parametrize("share", [0, 1])
def test_a_whole_folder_as_one_split_passes_the_check(tmp_path, share):
    write(make_folder(tmp_path, "ab") / "dataset.toml", f"options.val_share = {share}")
    assert list(json.loads(run("data check .").stdout)["splits"]) == ["val" if share else "train"]
    assert run("data check .").exit_code == 0


def test_a_class_is_left_out_of_the_mean_without_being_void():
    save_photo(Path("d/images/val/a.jpg"), (1, 6))
    save(Path("d/masks/val/a.png"), np.uint8([[0, 0, 1, 1, 2, 2]]))
    save(Path("pred/a.png"), np.uint8([[0, 1, 1, 1, 2, 0]]))
    write(Path("d/classes.txt"), "background\ncat\ndog")
    expected = pytest.approx(100 * (2 / 3 + 1 / 2) / 2)
    found = json.loads(run("score pred d/masks/val --classes 3 --exclude 0 --out without").stdout)
    assert (found["miou"], found["macc"], found["pacc"]) == (expected, 75, pytest.approx(400 / 6))
    assert found["intervals"]["miou"] == [expected] * 2 and found["per_class"][0]["iou"] is None
    assert miou("pred d/masks/val --classes 3 --void 0") == 75
    assert miou("pred d/masks/val --classes 3 --void 0 --exclude 1") == 50
    assert miou("pred --dataset d --exclude background") == expected
    assert 'Did you mean "background"' in refusal("score pred --dataset d --exclude backgrund")
    run("score pred d/masks/val --classes 3 --out with")
    assert run("compare with without").exit_code == 3

    write(Path("m.toml"), 'adapter = "segrepro.adapters.masks:Masks"\nrecipe = ""\nparameters.path = "pred"')
    assert json.loads(run("evaluate m.toml --dataset d").stdout)["miou"] == pytest.approx(50)
    write(Path("d/dataset.toml"), 'exclude = ["background"]')
    assert (
        json.loads(run("evaluate m.toml --dataset d").stdout)["miou"] == miou("pred --dataset d") == expected
    )


@pytest.mark.parametrize("suffix", [".png", ".npy"])
def test_a_threshold_suits_any_depth_or_stops(suffix):
    """The second prediction is nearly black, and its levels of 1 are no object."""
    for name, truth, chances in [("a", TRUTH, GUESS * 0.6 + 0.2), ("b", 0 * TRUTH, TRUTH / 250)]:
        save(Path(f"truth/{name}.jpg"), truth * 255)
        save(Path(f"pred/{name}.png"), np.uint8(255 * chances))
        if suffix == ".npy":
            np.save(Path(f"pred/{name}.png").replace(f"pred/{name}.npy"), chances)
    line, expected = "pred truth --classes 2 --threshold", pytest.approx(100 * (5 / 6 + 2 / 3) / 2)
    assert miou(f"{line} 0.5") == expected
    if suffix == ".npy":
        assert "--threshold 0.5" in refusal(f"score {line} 128")
    else:
        assert miou(f"{line} 128") == expected


def test_a_threshold_beside_truths_that_have_void():
    save(Path("truth/a.png"), np.uint8([[0, 0, 1, 1, 255]]))
    save(Path("pred/a.png"), np.uint8([[9, 200, 201, 255, 9]]))
    line = "pred truth --classes 2 --threshold 128"
    said = refusal(f"score {line}")
    assert "--void 255" in said and "--map 255=1 --map 1=0" in said
    assert miou(f"{line} --void 255") == BINARY_MIOU
    assert miou(f"{line} --map 255=1 --map 1=0") == pytest.approx(100 * (1 / 5 + 0) / 2)


def test_a_copy_of_the_truth_among_the_predictions_is_never_scored():
    save(Path("truth/a.png"), TRUTH), save(Path("pred/a_gt.png"), TRUTH), save(Path("pred/a.png"), GUESS)
    assert "a_gt.png" in refusal("score pred truth --classes 2")
    Path("pred/a.png").rename("pred/a_pred.png"), save_photo(Path("pred/a.png"), TRUTH.shape)
    assert '--prediction-names "{}_pred"' in refusal("score pred truth --classes 2")
    Path("pred/a_pred.png").replace("pred/a_gt.png").rename("pred/a_mask.png")
    assert miou("pred truth --classes 2") == BINARY_MIOU


def test_indices_are_offered_where_the_background_hides_that_they_fit_better():
    write(Path("classes.txt"), "0,ground\n2,cat\n3,dog")
    save(Path("truth/a.png"), np.uint8([[0] * 9 + [2, 3]]))
    save(Path("pred/a.png"), np.uint8([[0] * 9 + [1, 2]]))
    assert "--prediction-ids indices" in refusal("score pred truth --classes classes.txt")


def test_augmented_copies_and_a_table_of_names_are_no_second_reading(tmp_path):
    names = ["1", "1_flip", "2", "2_flip"]
    for name in names:
        save_photo(Path(f"images/val/{name}.jpg")), save(Path(f"masks/val/{name}_mask.png"), IDS)
    write(Path("classes.txt"), "background\ncat\ndog")
    write(Path("metadata.csv"), "file_name,mask\n1.jpg,1_mask.png")
    split = opened(tmp_path).split("val")
    assert [mask.stem for _, mask in split.files] == [f"{name}_mask" for name in names]


@pytest.mark.parametrize("folder", ["val/{}", "val_{}"])
@pytest.mark.parametrize(("name", "paint"), [("a.png", [255] * 3), ("a.jpg", [255] * 3), ("a.png", RED)])
def test_rival_folders_of_any_kind_of_mask(folder, name, paint):
    save_photo(Path("d", folder.format("images"), "a.jpg"), TRUTH.shape)
    save(Path("d", folder.format("masks"), "a.png"), GUESS), save(Path("pred/a.png"), GUESS)
    save(Path("d", folder.format("manual"), name), TRUTH[..., None] * np.uint8(paint))
    write(Path("d/classes.txt"), "background\nvessel")
    assert '`masks = "masks"` or `masks = "manual"`' in refusal("score pred --dataset d")
    write(Path("d/dataset.toml"), 'options = { masks = "manual", threshold = 128 }')
    assert miou("pred --dataset d") == BINARY_MIOU


def test_a_palette_of_only_the_greys_that_are_used():
    save(Path("truth/a.gif"), TRUTH * 2), save(Path("pred/a.png"), GUESS * 2)
    assert "may itself be the id" in refusal("score pred truth --classes 3")
    write(Path("classes.txt"), "a:0,0,0\nb:1,1,1\nc:2,2,2")
    assert miou("pred truth --classes classes.txt") == BINARY_MIOU


def test_predictions_of_0_and_255_against_truths_of_0_and_1():
    save(Path("truth/a.png"), TRUTH), save(Path("pred/a.png"), GUESS * 255)
    assert "--threshold 128 --void 255" in run("score pred truth --classes 2").stdout
    assert miou("pred truth --classes 2 --threshold 128 --void 255") == BINARY_MIOU
