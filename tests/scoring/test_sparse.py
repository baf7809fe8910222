import re
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import segrepro
from segrepro.metrics import counts
from segrepro.store.results import Evaluation

pytestmark = pytest.mark.filterwarnings("ignore::segrepro.workflows.score.ScoreHint")


def rounded(path):
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.8f}", path.read_text())


@pytest.mark.parametrize(("void", "average"), [(255, "union"), (2, "all"), (0, "truth")])
def test_sparse_counts_give_what_dense_ones_give(tmp_path, monkeypatch, void, average):
    truths, first, second = np.random.default_rng(0).integers(7, size=(3, 9, 2, 3))

    def outcome(name):
        for side, masks in (("a", first), ("b", second)):
            scores = segrepro.score(masks, truths, 9, void, average=average, out=tmp_path / name / side)
        segrepro.compare(tmp_path / name / "a", scores, out=tmp_path / name)
        files = ("a/summary.json", "a/images.csv", "comparison.csv")
        return scores.evaluation.counts["plain"], [rounded(tmp_path / name / file) for file in files]

    dense, expected = outcome("dense")
    monkeypatch.setattr(counts, "_MOST_DENSE_COUNTS", 0)
    sparse, found = outcome("sparse")
    assert isinstance(dense, np.ndarray) and isinstance(sparse, counts.SparseCounts)
    assert found == expected
    assert np.array_equal(Evaluation.load(tmp_path / "sparse/b").counts["plain"], dense)
    assert segrepro.compare(tmp_path / "sparse/a", tmp_path / "dense/a")["changed_images"] == []


def test_memory_follows_the_masks_and_not_the_classes():
    masks = np.arange(1000).repeat(4).reshape(-1, 2, 2)
    tracemalloc.start()
    scores = segrepro.score(masks, masks, 16_384, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (scores.miou, scores.classes_averaged) == (100, 1000)
    assert peak < 1000 * 3 * 16_384  # An eighth of the dense counts.


def test_folders_and_arrays_give_the_same_scores(tmp_path):
    sides = np.random.default_rng(0).integers(4, size=(2, 5, 6, 7), dtype=np.uint8)
    for name, masks in zip("pt", sides, strict=True):
        (tmp_path / name).mkdir()
        for number, mask in enumerate(masks):
            Image.fromarray(mask).save(tmp_path / name / f"{number}.png")
    options = {"classes": 3, "void": 3, "mapping": {0: 1, 1: 0}, "average": "truth"}
    from_files = segrepro.score(tmp_path / "p", tmp_path / "t", **options)
    assert from_files.as_json() == segrepro.score(*sides, **options).as_json()
