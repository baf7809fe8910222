import multiprocessing
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from crf_reference import gaussian_matrix, lattice_matrix, scene, slow_crf
from segrepro import InputError, dense_crf
from segrepro.kernels._crf import cpu

IMAGE, PROBABILITIES, _ = scene(10, 12, classes=4)


@pytest.fixture
def many_bands(monkeypatch):
    """Cuts even a tiny image into bands, as a photo is."""
    monkeypatch.setattr(cpu, "BAND_PIXELS", 16)


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_exact_inference(seed):
    image, probabilities, labels = scene(28, 36, classes=5, seed=seed)
    exact, refined = slow_crf(gaussian_matrix, image, probabilities), dense_crf(image, probabilities)
    assert (exact.argmax(0) != probabilities.argmax(0)).mean() > 0.1
    assert (refined.argmax(0) == exact.argmax(0)).mean() >= 0.998
    assert np.abs(refined - exact).mean() < 1e-3
    assert (refined.argmax(0) == labels).mean() > (probabilities.argmax(0) == labels).mean() + 0.1


@pytest.mark.parametrize(
    ("name", "sigma", "others"),
    [
        ("spatial_sigma", 3, {"bilateral_weight": 0}),
        ("colour_sigma", 8, {"spatial_weight": 0}),
        ("bilateral_sigma", 6, {"spatial_weight": 0, "colour_sigma": 30}),
    ],
)
def test_a_sigma_is_the_standard_deviation_of_its_gaussian(name, sigma, others):
    image, probabilities, _ = scene(24, 30, classes=5)
    refined = dense_crf(image, probabilities, iterations=1, **others, **{name: sigma})
    narrower, same, wider = (
        np.abs(slow_crf(gaussian_matrix, image, probabilities, 1, **others, **{name: other}) - refined).mean()
        for other in (sigma / 1.4, sigma, sigma * 1.4)
    )
    assert same < 0.002
    assert 1.5 * same < min(narrower, wider)


@pytest.mark.parametrize("classes", [2, 16, 21, 33])
def test_differs_from_exact_inference_only_by_the_lattice(classes, many_bands):
    image, probabilities, _ = scene(9, 14, classes)
    expected = slow_crf(lattice_matrix, image, probabilities)
    np.testing.assert_allclose(dense_crf(image, probabilities), expected, atol=1e-5)


@settings(max_examples=20)
@given(
    height=st.integers(1, 7),
    width=st.integers(1, 7),
    classes=st.integers(1, 20),
    chosen=st.fixed_dictionaries(
        {
            "iterations": st.integers(0, 3),
            "spatial_weight": st.floats(0, 6),
            "bilateral_weight": st.floats(0, 6),
            "spatial_sigma": st.floats(0.3, 20),
            "bilateral_sigma": st.floats(1, 100),
            "colour_sigma": st.floats(0.5, 60),
        }
    ),
)
def test_any_size_and_settings_match_the_plain_lattice(height, width, classes, chosen):
    image, probabilities, _ = scene(height, width, classes)
    expected = slow_crf(lattice_matrix, image, probabilities, **chosen)
    np.testing.assert_allclose(dense_crf(image, probabilities, **chosen), expected, atol=1e-4)


def test_one_pixel_worked_by_hand():
    # Each normalised kernel is the number 1, so the pixel hears its own belief with weight 3 + 4.
    refined = dense_crf(np.zeros((1, 1, 3), np.uint8), [[[0.6]], [[0.4]]], iterations=1)
    odds = 1.5 * np.exp(7 * 0.2)
    np.testing.assert_allclose(refined.ravel(), [odds / (1 + odds), 1 / (1 + odds)], rtol=1e-5)


def test_one_class_is_certain():
    np.testing.assert_array_equal(dense_crf(IMAGE, np.ones((1, 10, 12))), np.ones((1, 10, 12)))


@pytest.mark.parametrize("weight", [4, 1e6])
def test_a_class_with_probability_zero_stays_impossible(weight):
    probabilities = np.zeros((3, 10, 12), np.float32)
    probabilities[0] = 1
    probabilities[:, 5, 5] = 0, 0.5, 0.5
    refined = dense_crf(IMAGE, probabilities, spatial_weight=weight)
    np.testing.assert_array_equal(refined > 0, probabilities > 0)
    np.testing.assert_allclose(refined, probabilities, atol=1e-6)


def test_threads_change_nothing(many_bands):
    image, probabilities, _ = scene(40, 50, classes=21)
    expected = dense_crf(image, probabilities, threads=1)
    with ThreadPoolExecutor(4) as pool:
        for refined in pool.map(lambda count: dense_crf(image, probabilities, threads=count), [1, 2, 3, 8]):
            np.testing.assert_array_equal(refined, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_works_in_a_forked_worker(many_bands):
    expected = dense_crf(IMAGE, PROBABILITIES, threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        refined = pool.apply_async(dense_crf, (IMAGE, PROBABILITIES), {"threads": 2}).get(timeout=60)
    np.testing.assert_array_equal(refined, expected)


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "store",
    [
        np.copy,
        np.asfortranarray,
        _read_only,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.repeat(2, 1)[:, ::2],
    ],
)
def test_layout_changes_nothing_and_the_input_is_left_alone(store):
    image, probabilities = store(IMAGE), store(PROBABILITIES)
    refined = dense_crf(image, probabilities)
    np.testing.assert_array_equal(refined, dense_crf(IMAGE.copy(), PROBABILITIES.copy()))
    np.testing.assert_array_equal(image, IMAGE)
    np.testing.assert_array_equal(probabilities, PROBABILITIES)
    assert not np.shares_memory(refined, probabilities)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ">f4"])
def test_any_float_type_and_a_pillow_image_give_float32(dtype):
    refined = dense_crf(Image.fromarray(IMAGE), PROBABILITIES.astype(dtype))
    assert refined.dtype == np.float32
    np.testing.assert_allclose(refined, dense_crf(IMAGE, PROBABILITIES), atol=2e-3)


def _with(value):
    probabilities = PROBABILITIES.astype(np.float64)
    probabilities[:, 2, 7] = value
    return probabilities


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "probabilities", "message"),
    [
        (IMAGE[..., 0], PROBABILITIES, r"\(height, width, 3\)"),
        (IMAGE.transpose(2, 0, 1), PROBABILITIES, r"\(height, width, 3\)"),
        (np.dstack([IMAGE, IMAGE[..., 0]]), PROBABILITIES, r"\(height, width, 3\)"),
        ("photo.jpg", PROBABILITIES, r"\(height, width, 3\)"),
        (IMAGE / 255, PROBABILITIES, "float64. Give uint8"),
        (IMAGE, PROBABILITIES[None], "one image at a time"),
        (IMAGE, PROBABILITIES[0], "one plane for each class"),
        (IMAGE, PROBABILITIES.transpose(1, 2, 0), "class axis first"),
        (IMAGE, PROBABILITIES[:, ::2, ::2], "Resize"),
        (IMAGE, PROBABILITIES[:0], "a class and a pixel"),
        (IMAGE[:0], PROBABILITIES[:, :0], "a class and a pixel"),
        (IMAGE, PROBABILITIES.astype(complex), "real numbers"),
        (IMAGE, np.log(PROBABILITIES), "apply softmax"),
        (IMAGE, np.log(PROBABILITIES) + 50, "softmax to logits"),
        (IMAGE, (PROBABILITIES * 255).astype(np.uint8), "divide scores"),
        (IMAGE, _with(np.nan), "NaN"),
        (IMAGE, _with(0), "row 2, column 7 sum to 0,"),
        (IMAGE, _with(np.inf), "row 2, column 7 sum to inf"),
        (IMAGE, _with(1e300), "row 2, column 7 sum to inf"),
        (IMAGE, _with([np.inf, -np.inf, 0, 0]), "down to -inf"),
    ],
)
def test_bad_input_names_its_fix(image, probabilities, message):
    with pytest.raises(InputError, match=message):
        dense_crf(image, probabilities)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("iterations", -1),
        ("iterations", 2.5),
        ("threads", 0),
        ("spatial_weight", -1),
        ("bilateral_weight", np.nan),
        ("bilateral_weight", 1e30),
        ("spatial_sigma", 0),
        ("bilateral_sigma", np.inf),
        ("colour_sigma", "5"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=name):
        dense_crf(IMAGE, PROBABILITIES, **{name: value})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("narrow", [{"colour_sigma": 1e-3}, {"spatial_sigma": 5e-324}])
def test_a_kernel_whose_codes_would_overflow_is_refused(narrow):
    with pytest.raises(InputError, match="too narrow"):
        dense_crf(IMAGE, PROBABILITIES, **narrow)


@pytest.mark.parametrize(("classes", "side"), [(1, 12_000), (5_000, 1_000)])
def test_input_past_the_limit_is_refused_before_it_is_read(classes, side):
    image = np.broadcast_to(np.uint8(0), (side, side, 3))
    with pytest.raises(InputError, match="past the limit"):
        dense_crf(image, np.broadcast_to(np.nan, (classes, side, side)))


def test_memory_is_bounded_by_pixels_times_classes_even_on_noise():
    dense_crf(IMAGE, PROBABILITIES)
    for side, classes in [(48, 32), (144, 32), (48, 320)]:
        image = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
        probabilities = np.full((classes, side, side), 1 / classes, np.float32)
        tracemalloc.start()
        dense_crf(image, probabilities, iterations=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20 * probabilities.nbytes


def test_arrays_need_no_torch():
    script = (
        "import sys, numpy, segrepro\n"
        "segrepro.dense_crf(numpy.zeros((2, 2, 3), 'uint8'), numpy.ones((1, 2, 2)))\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
