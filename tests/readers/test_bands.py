import imagecodecs
import numpy as np
import pytest
import tifffile

from segrepro.errors import InputError
from segrepro.readers.io.bands import measure_range, to_bytes
from segrepro.readers.io.decode import read_image, read_mask
from user_folders import save

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "f4", "f8"])
@pytest.mark.parametrize("bands", [2, 4, 6])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_a_tiff_is_read_whole(tmp_path, dtype, bands, layout):
    image = RANDOM.integers(0, 100, (9, 7, bands)).astype(dtype) - (np.dtype(dtype).kind != "u") * 50
    stored = image if layout == "contig" else np.moveaxis(image, 2, 0)
    planes = {} if layout == "pages" else {"planarconfig": layout}
    tifffile.imwrite(
        tmp_path / "a.tif", stored.astype(dtype), photometric="minisblack", compression="lzw", **planes
    )
    found = read_image(tmp_path / "a.tif")
    assert found.dtype == np.dtype(dtype).newbyteorder("=") and np.array_equal(found, image)


def test_overviews_are_no_bands(tmp_path):
    image = RANDOM.integers(0, 4000, (8, 8, 3), np.uint16)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(image, photometric="rgb")
        tiff.write(image[::2, ::2], photometric="rgb", subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "a.tif"), image)


@pytest.mark.parametrize("bands", [1, 3])
def test_a_png_keeps_16_bits_and_an_ordinary_tiff_is_rgb(tmp_path, bands):
    image = RANDOM.integers(0, 1000, (5, 6, bands), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(image))
    assert np.array_equal(read_image(tmp_path / "a.png"), image)
    eight = image.astype(np.uint8)
    assert np.array_equal(
        read_image(save(tmp_path / "a.tif", eight.squeeze())), np.broadcast_to(eight, (5, 6, 3))
    )


def test_a_damaged_tiff_is_named(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", RANDOM.integers(0, 4000, (64, 64, 4), np.uint16), compression="zlib"
    )
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"a\.tif is damaged"):
        read_image(path)


def test_hot_pixels_and_no_data_do_not_stretch_the_range():
    image = RANDOM.uniform(400, 600, (80, 80, 2)).astype(np.float32)
    image[:20, :, 0], image[40, 40:42, 0], image[50, 50, 0], image[..., 1] = -9999, (6e4, 7e4), np.nan, 5
    (low, high), constant = measure_range([image], "")
    assert (low, high) == pytest.approx((200, 800), abs=3) and constant[0] == 5 < constant[1]


def test_the_range_is_spread_over_a_byte():
    image = np.float32([[[-9999], [-100], [0], [155], [900], [np.nan]]])
    assert to_bytes(image, ((-100, 155),), "")[0].tolist() == [[v] * 3 for v in (0, 0, 100, 255, 255, 0)]
    with pytest.raises(InputError, match="a has 1 bands of float32, and the model takes 2"):
        to_bytes(image, ((0, 1), (0, 1)), "a")


def test_a_model_without_a_range_takes_only_what_has_one_reading():
    assert to_bytes(np.uint16([[[90 * 257]]]), None, "").tolist() == [[[90] * 3]]
    opaque = np.uint8([[[1, 2, 3, 255]]])
    assert to_bytes(opaque, None, "").tolist() == [[[1, 2, 3]]] and measure_range([opaque], "") is None
    with pytest.raises(InputError, match=r"pixel_range = \[\[0, 65535\]\].*pixel_range = \[\[400, 1000\]\]"):
        to_bytes(np.uint16([[[400], [1000]]]), None, "")
    with pytest.raises(InputError, match="4 bands"):
        to_bytes(np.uint8([[[1, 2, 3, 4]]]), None, "")


@pytest.mark.parametrize("shape", [(9, 8, 2), (600, 8, 6)])
def test_bands_last_as_tifffile_saves_them_by_default(tmp_path, shape):
    tifffile.imwrite(tmp_path / "a.tif", image := RANDOM.integers(0, 4000, shape, np.uint16))
    assert np.array_equal(read_image(tmp_path / "a.tif"), image)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i8", "f8"])
def test_a_tiff_mask_of_any_type(tmp_path, dtype):
    ids = np.array([[0, 1, 2 if dtype == "u4" else -1]], dtype)
    tifffile.imwrite(tmp_path / "a.tif", ids)
    assert np.array_equal(read_mask(tmp_path / "a.tif"), ids)
    assert read_mask(tmp_path / "a.tif", threshold=1)[0, :2].tolist() == [0, 1]


def test_photos_with_and_without_an_opaque_alpha_band_need_no_range():
    assert measure_range([np.full((2, 2, bands), 255, np.uint8) for bands in (4, 3)], "d") is None


def test_a_png_under_a_tiffs_name(tmp_path):
    path = save(tmp_path / "a.tif", np.uint8([[0, 1]]), format="PNG")
    assert read_mask(path).tolist() == read_image(path)[..., 0].tolist() == [[0, 1]]
