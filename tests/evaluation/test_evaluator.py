import io
import pickle
import tarfile
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from PIL import Image
from torch.nn import functional as F

import segrepro
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError, SegreproError
from segrepro.evaluation import predictor
from segrepro.evaluation.evaluator import evaluate_shard, evaluate_split
from segrepro.evaluation.exhibits import submission_file
from segrepro.evaluation.label_sweep import REMOVED, label_orders, removals
from segrepro.evaluation.pairs import pairs_on_device
from segrepro.evaluation.shards import merge
from segrepro.hardware import Hardware
from segrepro.metrics.boundary import boundary_counts
from segrepro.protocols import Prediction
from segrepro.scoring.result import result
from slow_scores import mask_pairs, slow_counts
from toy_segmenters import CLASSES, CPU, NearestColour, evaluated, resized, stock_counts
from user_folders import make_folder, opened

EVERY_SCORER = ("plain", "head:coarse", "truth-filter", "sweep", "gallery")


def full_scores(image, size=None):
    return resized(NearestColour().logits(image), size or image.shape[2:])[0]


def present(split, index):
    return np.isin(np.arange(CLASSES), split.labels(index))


def among(scores, allowed):
    return np.where(
        allowed.any(), scores.masked_fill(~torch.tensor(allowed)[:, None, None], -torch.inf).argmax(0), -1
    )


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_one_batched_pass_serves_every_scorer(painted, tmp_path):
    model = NearestColour()
    evaluation = evaluated(model, painted, EVERY_SCORER, tmp_path)
    assert sum(shape[0] for shape in model.batches) == 17 > len(model.batches)

    def coarse(image, _):
        return resized(F.avg_pool2d(model.logits(image), 2), image.shape[2:])[0].argmax(0)

    counts = evaluation.counts
    assert np.array_equal(
        counts["plain"], stock_counts(painted, lambda image, _: full_scores(image).argmax(0))
    )
    assert np.array_equal(counts["head:coarse"], stock_counts(painted, coarse))
    filtered = stock_counts(painted, lambda image, i: among(full_scores(image), present(painted, i)))
    assert np.array_equal(counts["truth-filter"], filtered)
    assert counts["plain"][:, 0].sum() < filtered[:, 0].sum()
    confusion = evaluation.arrays["confusion"]
    assert np.array_equal([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], counts["plain"].sum(0))
    last = torch.tensor(painted.image(16)).permute(2, 0, 1)[None]
    assert evaluation.arrays["label_logits"][16] == pytest.approx(
        model.logits(last).amax((0, 2, 3)).numpy() + 0.1, abs=1e-5
    )
    assert (evaluation.ids, evaluation.protocol.options, evaluation.protocol.partial) == (
        painted.ids,
        {},
        False,
    )


def test_warp_labels_at_one_size_and_resizes_the_labels_back(painted):
    def label(image, _):
        small = F.interpolate(image, (12, 14), mode="bilinear", antialias=True)
        labels = full_scores(small).argmax(0).float()
        return F.interpolate(labels[None, None], image.shape[2:], mode="nearest-exact")[0, 0]

    evaluation = evaluated(NearestColour(), painted, warp=(12, 14))
    assert np.array_equal(evaluation.counts["plain"], stock_counts(painted, label))
    assert evaluation.protocol.options == {"warp": [12, 14]}


def test_the_sweep_equals_masking_and_scoring_each_setting(painted):
    split = painted.take(range(5))
    arrays = evaluated(NearestColour(), split, ["sweep"]).arrays
    removed = removals(split.ids)
    assert removed.mean(axis=0).tolist() == pytest.approx(arrays["sweep/removed"].tolist())
    for r, a in [(0, 0), (2, 0), (3, 1), (5, 0), (6, 2), (14, 0), (0, 10), (14, 10)]:
        sets = []
        for i, image_id in enumerate(split.ids):
            removal, addition = label_orders(image_id, present(split, i))
            sets.append(np.isin(np.arange(CLASSES), [*removal[removed[i, r] :], *addition[:a]]))
        expected = stock_counts(split, lambda image, i, sets=sets: among(full_scores(image), sets[i]))
        assert np.array_equal(arrays["sweep/counts"][r, a], expected.sum(0)), (REMOVED[r], a)
        precisions = [100 * present(split, i)[chosen].mean() for i, chosen in enumerate(sets) if chosen.any()]
        recalls = [100 * chosen[present(split, i)].mean() for i, chosen in enumerate(sets)]
        assert arrays["sweep/precision"][r, a] == pytest.approx(np.mean(precisions or np.nan), nan_ok=True)
        assert arrays["sweep/recall"][r, a] == pytest.approx(np.mean(recalls))


@pytest.mark.parametrize("options", [{}, {"warp": (12, 14)}, {"test_flip": True, "window": 12}])
def test_the_sweep_runs_from_the_truth_filter_to_no_filter(painted, options):
    evaluation = evaluated(NearestColour(), painted.take(range(4)), ["truth-filter", "sweep"], **options)
    assert np.array_equal(evaluation.arrays["sweep/counts"][0, 0], evaluation.counts["truth-filter"].sum(0))
    assert np.array_equal(evaluation.arrays["sweep/counts"][0, -1], evaluation.counts["plain"].sum(0))


def test_the_crf_is_a_scorer_and_an_option(painted):
    def label(image, _):
        return segrepro.dense_crf(image[0].permute(1, 2, 0), full_scores(image).softmax(0)).argmax(0)

    split = painted.take(range(1, 4))
    counts = evaluated(NearestColour(), split, ["crf"]).counts
    assert np.array_equal(counts["crf"], stock_counts(split, label))
    assert not np.array_equal(counts["crf"], counts["plain"])
    assert np.array_equal(evaluated(NearestColour(), split, crf=True).counts["plain"], counts["crf"])


def test_a_crf_past_its_limit_is_refused_before_the_model_runs(painted, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_CRF_SCORES", 1000)
    model = NearestColour()
    with pytest.raises(InputError, match="limit of 1,000 pixels × classes"):
        evaluated(model, painted, crf=True)
    assert not model.batches


def test_the_gallery_holds_what_was_counted(painted, tmp_path):
    evaluation = evaluated(NearestColour(), painted, ["gallery"], tmp_path, boundary=True)
    shown = sorted(int(path.name.split("-")[0]) for path in tmp_path.glob("gallery/*-image.png"))
    assert shown == [1, 4, 7, 9, 12, 15]
    image, truth, labels = (
        np.array(Image.open(tmp_path / f"gallery/7-{kind}.png")) for kind in ("image", "truth", "prediction")
    )
    assert np.array_equal(image, painted.image(7))
    assert np.array_equal(truth, painted.labels(7) % 256)
    assert np.array_equal(slow_counts(painted.labels(7), labels, CLASSES), evaluation.counts["plain"][7])
    assert np.array_equal(
        boundary_counts(painted.labels(7), labels, CLASSES), evaluation.counts["boundary"][7]
    )
    facts = result(evaluation).as_json()
    assert facts["intervals"]["boundary_iou"][0] < facts["boundary_iou"] < facts["miou"]


def shards_of(model, split, world, scorers=("plain",), **options):
    """Pickled, as they are between processes."""
    options = EvaluationOptions(**options)
    shards = [
        evaluate_shard(model, split, options, CPU, scorers=scorers, shard=(n, world)) for n in range(world)
    ]
    return pickle.loads(pickle.dumps(shards))


@pytest.mark.parametrize("world", [2, 3, 20])
def test_merged_shards_are_exactly_one_process(painted, tmp_path, world):
    whole = evaluated(NearestColour(), painted, EVERY_SCORER, tmp_path, boundary=True)
    shards = shards_of(NearestColour(), painted, world, EVERY_SCORER, boundary=True)
    merged = merge(shards[::-1])
    assert (merged.ids, merged.protocol) == (whole.ids, whole.protocol)
    np.testing.assert_equal((merged.counts, merged.arrays), (whole.counts, whole.arrays))
    assert merged.attachments == whole.attachments != {}
    for faulty in (shards[1:], [*shards, shards[0]]):
        with pytest.raises(SegreproError, match="exactly once"):
            merge(faulty)


def test_an_image_meets_the_same_batch_in_any_shard(painted):
    whole, sharded = NearestColour(), NearestColour()
    evaluated(whole, painted)
    shards_of(sharded, painted, 3)
    assert sorted(sharded.batches) == sorted(whole.batches)


def test_an_unlabelled_split_leaves_the_servers_archives(painted, tmp_path):
    split = replace(painted.take(range(3)), labelled=False)
    evaluation = evaluated(NearestColour(), split, ["crf", "truth-filter"], tmp_path / "whole")
    archives = evaluation.attachments
    assert sorted(archives) == ["submission-crf.tar.gz", "submission-plain.tar.gz"]
    assert archives == merge(shards_of(NearestColour(), split, 2, ["crf"])).attachments
    with tarfile.open(fileobj=io.BytesIO(archives["submission-plain.tar.gz"]), mode="r:gz") as archive:
        assert archive.getnames() == [
            f"results/VOC2012/Segmentation/comp6_val_cls/0{i}.png" for i in range(3)
        ]
        mask = Image.open(io.BytesIO(archive.extractfile(archive.getnames()[2]).read()))
        assert (mask.mode, mask.getpalette()[3:9]) == ("P", [128, 0, 0, 0, 128, 0])
        assert np.array_equal(
            mask, full_scores(torch.tensor(split.image(2)).permute(2, 0, 1)[None]).argmax(0)
        )
    assert (evaluation.counts, result(evaluation).as_json()["miou"]) == ({}, None)
    assert "no labels" in result(evaluation).describe()
    with pytest.raises(InputError, match="no labels"):
        evaluated(NearestColour(), split)
    stored = SimpleNamespace(mask=lambda image_id: painted.dataset.reader.mask("val", image_id))
    with tarfile.open(
        fileobj=io.BytesIO(evaluated(stored, split, folder=tmp_path).attachments["submission-plain.tar.gz"])
    ) as archive:
        mask = Image.open(io.BytesIO(archive.extractfile(archive.getnames()[2]).read()))
    assert np.array_equal(mask, painted.labels(2).astype(np.uint8))


def test_max_images_scores_a_marked_sample(painted):
    whole, sample = evaluated(NearestColour(), painted), evaluated(NearestColour(), painted, max_images=3)
    assert (sample.ids, sample.protocol.partial) == (("02", "08", "14"), True)
    assert np.array_equal(sample.counts["plain"], whole.counts["plain"][[2, 8, 14]])
    assert evaluated(NearestColour(), painted, max_images=17).protocol.comparable(whole.protocol)


def test_only_an_oracle_run_shows_the_model_the_truth(painted):
    class Knowing(NearestColour):
        def predict_knowing(self, images, present):
            return Prediction(
                {"main": self.logits(images).masked_fill(~present[:, :, None, None], -torch.inf)}
            )

    honest = evaluated(Knowing(), painted, ["truth-filter"])
    told = evaluated(Knowing(), painted, oracle=True)
    assert np.array_equal(told.counts["plain"], honest.counts["truth-filter"])
    assert not np.array_equal(told.counts["plain"], honest.counts["plain"])
    assert told.protocol.options == {"oracle": True}


def test_each_image_gets_its_own_proposals_in_its_own_pixels(painted):
    seen = []

    def predict_regions(images, boxes):
        seen.extend(own.tolist() for own in boxes)
        return Prediction({"main": NearestColour().logits(images)})

    model = SimpleNamespace(predict_regions=predict_regions)
    proposals = [np.array([[0, 0, 4, index]], np.float32) for index in range(17)]
    evaluated(model, painted, proposals=proposals, max_images=1, warp=(32, 12), test_flip=True)
    assert seen == [[[0, 0, 2, 16]], [[10, 0, 12, 16]]]
    with pytest.raises(InputError, match="without stored proposals"):
        evaluated(model, painted)
    with pytest.raises(InputError, match="proposals for 3 images"):
        evaluated(model, painted, proposals=proposals[:3])


def test_stored_masks_are_scored_in_the_datasets_own_ids(painted, tmp_path):
    def source(change):
        return SimpleNamespace(mask=lambda image_id: change(painted.dataset.reader.mask("val", image_id)))

    evaluation = evaluated(source(np.copy), painted, ["gallery"], tmp_path, boundary=True)
    assert (result(evaluation).miou, result(evaluation).boundary_iou) == (100, 100)
    assert np.array_equal(Image.open(tmp_path / "gallery/1-image.png"), painted.image(1))
    assert evaluation.protocol.comparable(evaluated(NearestColour(), painted).protocol)
    with pytest.raises(InputError, match=r"prediction for 00 is 24×20, but .* is 20×24"):
        evaluated(source(np.transpose), painted)
    with pytest.raises(InputError, match="which crf, truth-filter would need"):
        evaluated(source(np.copy), painted, ["truth-filter"], crf=True)


def test_modes_are_restored_and_threads_end_even_after_a_failure(painted):
    model = NearestColour()
    model.frozen = torch.nn.BatchNorm2d(1).eval()
    model.colours[0, 3] = torch.nan
    before = threading.active_count()
    with pytest.raises(SegreproError, match="scores for 00 are NaN") as failure:
        evaluated(model, painted)
    assert failure.value.exit_code == 1
    assert model.training and not model.frozen.training
    assert threading.active_count() == before


def test_other_classes_are_caught_at_the_first_difference(painted):
    model, names = NearestColour(), list(painted.dataset.classes)
    model.class_names = [name.upper().replace(" ", "_") for name in names]
    evaluated(model, painted, max_images=1)
    for wrong, message in [
        (
            [*names[:2], "cat", "dog", *names[4:]],
            'class 2 is "cat" in the model and "class 2" in the dataset',
        ),
        (names[:5], "class 5 is missing in the model"),
    ]:
        model.class_names = wrong
        with pytest.raises(InputError, match=message):
            evaluated(model, painted)


@pytest.mark.parametrize(
    ("output", "arguments", "message"),
    [
        (Prediction({"main": torch.zeros(1, 7, 2, 2)}), {}, "scores 7 classes, but the dataset has 6"),
        (Prediction({"main": torch.zeros(1, 2, 2)}), {}, r"shape \(1, 2, 2\)"),
        (torch.zeros(1, 6, 2, 2), {}, "returned Tensor"),
        (Prediction({"main": torch.zeros(1, 6, 2, 2)}), {"scorers": ["head:man"]}, 'Did you mean "main"'),
        (None, {"scorers": ["sweeps"]}, 'Did you mean "sweep"'),
        (None, {"oracle": True}, "predict_knowing"),
        (None, {"window": 8, "window_stride": 9}, "in no window"),
        (None, {"test_scales": [5000]}, "limit"),
    ],
)
def test_a_broken_contract_or_request_is_explained(painted, output, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluated(SimpleNamespace(predict=lambda images: output), painted, max_images=1, **arguments)


@given(mask_pairs(), mask_pairs())
def test_the_gpus_way_of_counting_is_exact(first, second):
    truths, predictions = ([torch.tensor(mask) for mask in side] for side in zip(first, second, strict=True))
    for pairs, masks in zip(pairs_on_device(truths, predictions, 5), (first, second), strict=True):
        assert np.array_equal(pairs.counts(5), slow_counts(*masks, 5))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"warp": (12, 14)}, {"test_scales": (1, 1.5), "window": 12}, {"crf": True}]
)
def test_a_gpu_gives_the_cpus_scores(painted, tmp_path, options):
    gpu = Hardware.choose("cuda", "float32")
    on_gpu = evaluate_split(
        NearestColour(), painted, EvaluationOptions(**options), gpu, scorers=EVERY_SCORER, folder=tmp_path
    )
    assert result(on_gpu).miou == pytest.approx(
        result(evaluated(NearestColour(), painted, **options)).miou, abs=0.5
    )


def test_the_servers_archive_holds_class_indices_whatever_the_files_hold(tmp_path):
    split = opened(make_folder(tmp_path, classes="1,background\n2,cat\n3,dog")).split("val")
    [png] = submission_file("plain", split, 0, np.int16([[0, 1, 2]])).values()
    assert np.array(Image.open(io.BytesIO(png))).tolist() == [[0, 1, 2]]
