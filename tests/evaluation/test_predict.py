import numpy as np
import pytest
from PIL import Image

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.predict import predict_images
from segrepro.readers.io.palette import palette
from toy_segmenters import CLASSES, COLOURS, CPU, NearestColour
from user_folders import save


def photo(path, label):
    return save(path, np.full((8, 12, 3), COLOURS[label] * 0.7 + 70, np.uint8))


def predict(paths, out):
    return predict_images(NearestColour(), paths, palette(CLASSES), EvaluationOptions(), CPU, out)


def test_each_image_gets_its_own_palette_mask_and_overlay(tmp_path):
    names = ["a/x.png", "b/x.png", "b/x.bmp", "b/X.png", "b/x.png.png", "b/é y.v2.tif"]
    photos = [photo(tmp_path / name, label) for label, name in enumerate(names)]
    written = predict([*photos, photos[0]], tmp_path / "out")
    assert len({str(path).lower() for both in written for path in both}) == 12
    assert written[0] == (tmp_path / "out/predictions/a/x.png", tmp_path / "out/overlays/a/x.png")
    assert written[5][0].name == "é y.v2.png"
    for label, (mask, overlay) in enumerate(written):
        assert np.array_equal(Image.open(mask), np.full((8, 12), label))
        blend = Image.blend(Image.open(photos[label]), Image.open(mask).convert("RGB"), 0.5)
        np.testing.assert_allclose(np.array(Image.open(overlay), int), np.array(blend, int), atol=1)


def test_a_folder_can_be_predicted_again_into_itself(tmp_path):
    photo(tmp_path / "x.png", 1)
    assert predict([tmp_path], tmp_path) == predict([tmp_path], tmp_path)


def test_an_input_is_never_overwritten(tmp_path):
    original = photo(tmp_path / "overlays/x.png", 1)
    before = original.read_bytes()
    with pytest.raises(InputError, match="would overwrite"):
        predict([original], tmp_path)
    assert original.read_bytes() == before


def test_a_missing_image_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match=r"no image at .*gone\.png"):
        predict([photo(tmp_path / "x.png", 1), tmp_path / "gone.png"], tmp_path / "out")
    assert not (tmp_path / "out").exists()
