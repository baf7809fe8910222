import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from segrepro.errors import InputError
from segrepro.readers.io.decode import is_rotated, read_image, read_mask
from segrepro.readers.io.palette import palette, write_mask
from user_folders import IDS, save, save_photo

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=20)
COLOURS = {(0, 128, 0): 0, (0, 0, 0): 1, (200, 10, 10): 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("masks")


def png(width, height, bits, kind, rows, extra=()):
    """A PNG put together by hand, for headers that Pillow would not write."""
    header = struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0)
    chunks = [(b"IHDR", header), *extra, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )


@given(arrays(np.uint8, SHAPES))
def test_every_way_to_store_ids_reads_the_same(folder, ids):
    rgb, opaque = np.dstack([ids] * 3), np.full_like(ids, 255)
    np.save(folder / "wide.npy", ids.astype(">i8"))
    np.save(folder / "float.npy", np.asfortranarray(ids, np.float32)[..., None])
    paths = [
        *(save(folder / f"grey.{kind}", ids) for kind in ("png", "tif", "bmp")),
        *(save(folder / f"palette.{kind}", ids, palette(256)) for kind in ("png", "tif", "bmp")),
        *(save(folder / f"rgb.{kind}", rgb) for kind in ("png", "tif", "bmp")),
        *(save(folder / f"16.{kind}", ids.astype(np.uint16)) for kind in ("png", "tif")),
        save(folder / "32.tif", ids.astype(np.int32), compression="tiff_lzw"),
        save(folder / "rgba.png", np.dstack([rgb, opaque])),
        save(folder / "la.png", np.dstack([ids, opaque])),
        folder / "wide.npy",
        folder / "float.npy",
    ]
    for path in paths:
        found = read_mask(path)
        assert found.dtype.kind in "iu" and found.dtype.isnative, path
        assert found.tolist() == ids.tolist(), path


@given(arrays(np.uint16, SHAPES), st.sampled_from(["png", "tif"]))
def test_sixteen_bit_ids_keep_their_value(folder, ids, kind):
    assert read_mask(save(folder / f"wide.{kind}", ids)).tolist() == ids.tolist()


@given(arrays(bool, SHAPES), st.sampled_from(["png", "tif", "bmp"]))
def test_one_bit_masks_hold_0_and_1(folder, bits, kind):
    assert read_mask(save(folder / f"bits.{kind}", bits)).tolist() == bits.astype(int).tolist()


@given(arrays(np.uint8, SHAPES), st.sampled_from([1, 2, 4]))
def test_packed_palettes_hold_their_indices(folder, values, bits):
    ids = values % 2**bits
    assert read_mask(save(folder / "packed.png", ids, palette(2**bits), bits=bits)).tolist() == ids.tolist()


@given(st.data())
def test_any_row_filters_decode_as_pillow_does(folder, data):
    rows = data.draw(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=12)))
    rows[:, 0] %= 5
    contents = png(rows.shape[1] - 1, len(rows), 8, 0, rows.tobytes())
    (folder / "filtered.png").write_bytes(contents)
    assert read_mask(folder / "filtered.png").tolist() == np.array(Image.open(io.BytesIO(contents))).tolist()


def test_a_mask_in_many_chunks(tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, (400, 500), np.uint8)
    path = save(tmp_path / "noise.png", ids)
    assert path.read_bytes().count(b"IDAT") > 1
    assert np.array_equal(read_mask(path), ids)


@given(st.data())
def test_colours_map_exactly(folder, data):
    listed = data.draw(st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=6, unique=True))
    ids = data.draw(arrays(np.uint8, SHAPES, elements=st.integers(0, len(listed) - 1)))
    colours = {colour: index for index, colour in enumerate(listed)}
    painted = save(folder / "painted.png", np.array(listed, np.uint8)[ids])
    reversed_palette = save(folder / "reversed.png", len(listed) - 1 - ids, listed[::-1])
    assert read_mask(painted, colours).tolist() == ids.tolist()
    assert read_mask(reversed_palette, colours).tolist() == ids.tolist()


def test_an_unlisted_colour_is_named_with_its_file(tmp_path):
    listed = [(0, 128, 0), (201, 10, 10)]
    for path in (
        save(tmp_path / "rgb.png", np.array([listed], np.uint8)),
        save(tmp_path / "palette.png", np.array([[0, 1]], np.uint8), listed),
    ):
        with pytest.raises(InputError, match=rf"{path.name} holds the colour 201,10,10"):
            read_mask(path, COLOURS)


def test_one_channel_beside_a_label_map(tmp_path):
    greys = {(0, 0, 0): 0, (255, 255, 255): 1, (9, 0, 0): 2}
    assert read_mask(save(tmp_path / "a.png", np.uint8([[0, 255]])), greys).tolist() == [[0, 1]]
    assert read_mask(save(tmp_path / "b.png", np.uint8([[0, 2]])), greys).tolist() == [[0, 2]]
    bits = save(tmp_path / "c.png", [[False, True]])
    assert read_mask(bits, {(255, 255, 255): 0, (0, 0, 0): 1}).tolist() == [[1, 0]]
    assert read_mask(bits, {(0, 0, 0): 0, (9, 0, 0): 1}).tolist() == [[0, 1]]
    with pytest.raises(InputError, match="2,2,2"):
        read_mask(save(tmp_path / "d.png", np.uint8([[0, 2]])), COLOURS)


@pytest.mark.parametrize(
    ("name", "pixels", "options", "message"),
    [
        ("a.jpg", IDS, {}, "JPEG.*Export masks as PNG"),
        ("renamed.png", IDS, {"format": "JPEG"}, "JPEG"),
        ("a.tif", IDS, {"compression": "jpeg"}, "JPEG"),
        ("a.webp", IDS, {}, "WEBP"),
        ("a.png", np.uint8([[[1, 1, 1], [128, 0, 3]]]), {}, "colour mask: it holds 128,0,3.*label map"),
        ("a.png", np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]]), {}, "transparency"),
        ("a.tif", np.float32([[0, 0.5]]), {}, "0.5.*nearest"),
        ("a.tif", np.float32([[0, np.nan]]), {}, "nan"),
        ("a.tif", IDS, {"save_all": True, "append_images": [Image.new("L", (4, 3))]}, "several frames"),
        ("a.png", IDS, {"save_all": True, "append_images": [Image.new("L", (4, 3))]}, "several frames"),
    ],
)
def test_masks_that_would_be_misread_are_refused(tmp_path, name, pixels, options, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_mask(save(tmp_path / name, pixels, **options))


def test_sixteen_bit_colour_is_not_read_as_zeros(tmp_path):
    (tmp_path / "a.png").write_bytes(png(1, 1, 16, 2, b"\0" + b"\0\7" * 3))
    with pytest.raises(InputError, match="16-bit channels"):
        read_mask(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[{}]]), "damaged"),
        (np.zeros((21, 8, 8), np.float32), "argmax"),
        (np.zeros(5), "shape"),
        (np.array([["cat"]]), "integers"),
    ],
)
def test_arrays_that_are_no_mask_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=f"a.npy.*{message}"):
        read_mask(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(["png", "tif", "bmp", "npy"]), st.floats(0, 0.999))
def test_a_truncated_mask_is_refused_unless_every_pixel_is_there(folder, kind, kept):
    ids = np.random.default_rng(0).integers(0, 256, (20, 20), np.uint8)
    path = folder / f"cut.{kind}"
    np.save(path, ids) if kind == "npy" else save(path, ids)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    try:
        assert read_mask(path).tolist() == ids.tolist()
    except InputError as error:
        assert path.name in str(error)


def test_no_changed_byte_of_a_png_changes_its_ids(tmp_path):
    path = save(tmp_path / "a.png", IDS)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            assert read_mask(path).tolist() == IDS.tolist()
        except InputError:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize("read", [read_mask, read_image])
def test_absent_and_false_files(tmp_path, read):
    with pytest.raises(InputError, match=r"Cannot read .*a\.png: No such file"):
        read(tmp_path / "a.png")
    (tmp_path / "a.png").write_text("<html>")
    with pytest.raises(InputError, match="not an image"):
        read(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("read", [read_mask, read_image])
@pytest.mark.parametrize("side", [16_385, 1_000_000])
@pytest.mark.parametrize("kind", [0, 2])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, read, side, kind):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, kind, b""))
    with pytest.raises(InputError, match=r"huge\.png has more pixels than the limit of 268,435,456"):
        read(tmp_path / "huge.png")


def test_100_megapixels_read_without_a_warning(tmp_path):
    (tmp_path / "large.png").write_bytes(png(10_000, 10_000, 1, 0, bytes(10_000 * 1251)))
    with warnings.catch_warnings(action="error"):
        assert read_mask(tmp_path / "large.png").shape == (10_000, 10_000)


@pytest.mark.parametrize(
    ("name", "mode", "stored", "expected"),
    [
        ("a.png", "L", 90, [90, 90, 90]),
        ("a.png", "1", 1, [255, 255, 255]),
        ("a.png", "RGBA", (10, 20, 30, 40), [10, 20, 30]),
        ("a.png", "P", (10, 20, 30), [10, 20, 30]),
        ("a.jpg", "CMYK", (0, 255, 255, 0), [255, 0, 0]),
    ],
)
def test_photos_become_rgb(tmp_path, name, mode, stored, expected):
    Image.new(mode, (3, 2), stored).save(tmp_path / name)
    image = read_image(tmp_path / name)
    assert image.dtype == np.uint8 and image.tolist() == [[expected] * 3] * 2


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
def test_a_tiff_mask_of_an_unusual_type_is_opened_once(tmp_path, monkeypatch, dtype):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, 1], [2, -1]], dtype))
    monkeypatch.setattr(tifffile, "TiffFile", opener := Mock(wraps=tifffile.TiffFile))
    assert read_mask(tmp_path / "a.tif").tolist() == [[0, 1], [2, -1]]
    assert opener.call_count == 1


@pytest.mark.parametrize(("saved", "named"), [("a.jpg", "a.jpg"), ("a.jpg", "a.tif"), ("a.png", "a.TIFF")])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_photos_are_turned_upright(tmp_path, orientation, quarter_turns, saved, named):
    path = save_photo(tmp_path / saved, orientation=orientation).rename(tmp_path / named)
    stored = np.array(Image.open(path))
    assert np.array_equal(read_image(path), np.rot90(stored, quarter_turns))
    assert np.array_equal(read_image(path, upright=False), stored)
    assert is_rotated(path) == (orientation != 1)


def test_a_truncated_photo_is_refused(tmp_path):
    path = save_photo(tmp_path / "a.jpg", (64, 64))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.jpg is damaged or truncated"):
        read_image(path)


def test_the_palette_is_pascal_vocs_and_never_repeats():
    colours = palette(16_384)
    assert colours[[0, 1, 15, 20, 255]].tolist() == [
        [0, 0, 0],
        [128, 0, 0],
        [192, 128, 128],
        [0, 64, 128],
        [224, 224, 192],
    ]
    assert len(np.unique(colours, axis=0)) == 16_384


@pytest.mark.parametrize(("classes", "void", "mode"), [(2, 255, "P"), (255, 255, "P"), (256, 65535, "I;16")])
def test_written_masks_keep_the_last_class_apart_from_void(tmp_path, classes, void, mode):
    write_mask(tmp_path / "a.png", np.int16([[0, classes - 1, -1]]), palette(classes))
    with Image.open(tmp_path / "a.png") as image:
        assert (image.mode, np.array(image).tolist()) == (mode, [[0, classes - 1, void]])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_the_callers_own_pillow_limit_neither_stops_a_read_nor_changes(tmp_path, monkeypatch, name):
    path = save(tmp_path / name, IDS)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
    with ThreadPoolExecutor(4) as pool:
        assert {image.shape for image in pool.map(read_image, [path] * 40)} == {(3, 4, 3)}
    with pytest.raises(InputError):
        read_image(tmp_path / "absent.png")
    assert Image.MAX_IMAGE_PIXELS == 2


@pytest.mark.parametrize("filtered", [False, True])
def test_a_palette_mask_may_have_filtered_rows(tmp_path, filtered):
    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    second = b"\2\3\3\3" if filtered else b"\0\4\5\6"  # filter 2 adds the row above
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 3, 2, 8, 3, 0, 0, 0)) + chunk(b"PLTE", bytes(range(21)))
    pixels = chunk(b"IDAT", zlib.compress(b"\0\1\2\3" + second)) + chunk(b"IEND", b"")
    (tmp_path / "mask.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels)
    assert read_mask(tmp_path / "mask.png").tolist() == [[1, 2, 3], [4, 5, 6]]
