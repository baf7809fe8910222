import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchmetrics.functional import classification

import segrepro
from segrepro import InputError, Metric

pytestmark = pytest.mark.filterwarnings("ignore::segrepro.workflows.score.ScoreHint")


@pytest.fixture
def masks():
    """Class 3 is only predicted, 4 is only true, and 5 is neither."""
    generator = np.random.default_rng(0)
    return generator.choice([0, 1, 2, 3], (6, 9, 8)), generator.choice([0, 1, 2, 4, 255], (6, 9, 8))


def test_dice_and_precision_equal_torchmetrics(masks):
    scores, arguments = segrepro.score(*masks, 6), (*map(torch.tensor, masks), 6)
    dice, precision = (
        (100 * peer(*arguments, average=None, ignore_index=255)).tolist()
        for peer in (classification.multiclass_f1_score, classification.multiclass_precision)
    )
    assert [row.dice for row in scores.per_class] == pytest.approx([*dice[:5], None])
    assert [row.precision for row in scores.per_class] == pytest.approx([*precision[:4], None, None])
    assert scores.mdice == pytest.approx(
        100 * classification.multiclass_f1_score(*arguments, ignore_index=255)
    )
    assert scores.intervals["mdice"][0] < scores.mdice < scores.intervals["mdice"][1]


@pytest.mark.parametrize(
    ("average", "dice", "precision", "hd95"),
    [
        ("union", [100, 200 / 3, 0, None], [100, 100, 0, None], [0, 0.95, 17**0.5, None]),
        ("truth", [100, 200 / 3, None, None], [100, 100, None, None], [0, 0.95, None, None]),
        ("all", [100, 200 / 3, 0, 0], [100, 100, 0, 0], [0, 0.95, 17**0.5, None]),
    ],
)
def test_empty_classes_follow_the_averaging_rule(average, dice, precision, hd95):
    scores = segrepro.score([[[0, 0, 1, 2]]], [[[0, 0, 1, 1]]], 4, average=average, hd95=True).as_json()
    for name, expected in {"dice": dice, "precision": precision, "hd95": hd95}.items():
        assert [row[name] for row in scores["per_class"]] == pytest.approx(expected)
    for name, values in {"mdice": dice, "hd95": hd95}.items():
        assert scores[name] == pytest.approx(np.mean([value for value in values if value is not None]))


def test_each_image_scores_as_it_does_alone(masks):
    frame = segrepro.score(*masks, 6, hd95=True).to_frame("image")
    for row, pair in zip(frame.itertuples(), zip(*masks, strict=True), strict=True):
        alone = segrepro.score(*pair, 6, hd95=True)
        assert (row.miou, row.mdice, row.pacc, row.hd95) == pytest.approx(
            (alone.miou, alone.mdice, alone.pacc, alone.hd95)
        )


def test_batches_and_merged_metrics_give_the_scores_of_the_whole(masks):
    options = {"classes": 6, "boundary": True, "hd95": True, "mapping": {1: 2, 2: 1}}
    (predictions, truths), first, second = map(torch.tensor, masks), Metric(**options), Metric(**options)
    first.update(predictions[0], truths[0])
    first.update(predictions[1:4], truths[1:4, None])
    classes = torch.tensor([0, 2, 1, 3])[predictions[4:]]
    second.update(torch.nn.functional.one_hot(classes, 6).movedim(3, 1).float(), truths[4:])
    expected = segrepro.score(*masks, **options).as_json()
    assert (first + pickle.loads(pickle.dumps(second))).compute().as_json() == expected
    assert sum([first, second]).compute().as_json() == expected
    assert first.compute().images == 4
    first.reset()
    with pytest.raises(InputError, match="nothing to score"):
        first.compute()
    with pytest.raises(InputError, match="different arguments"):
        second + Metric(6)


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("options", "truth"),
    [
        ({"classes": 3, "mapping": {1: 0, 2: 1, 3: 2}}, [1, 2, 3]),
        ({"classes": 3, "mapping": {0: 255, 1: 255, 2: 255, 7: 0, 8: 1, 11: 2}}, [7, 8, 11]),
        ({"classes": "1-3"}, [1, 2, 3]),
        ({"classes": "1-3", "shift": 1}, [1, 2, 3]),
        ({"classes": 3, "mapping": {2: 1}}, [0, 1, 2]),
    ],
)
def test_the_channels_of_logits_are_the_classes_however_truths_are_numbered(options, truth, kind):
    metric = Metric(**options)
    metric.update(kind(np.eye(3).reshape(1, 3, 1, 3)), kind([[truth]]))
    assert metric.compute().pacc == 100


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (torch.tensor([0, torch.nan, 1]).view(1, 3, 1, 1).expand(1, 3, 2, 2).bfloat16(), "NaN"),
        (np.full((1, 3, 2, 2), np.nan), "NaN"),
        (torch.zeros(1, 4, 2, 2), r"\(N, 3, H, W\) logits"),
        (torch.zeros(1, 2, 2, 3), r"\(N, 3, H, W\) logits"),
    ],
)
def test_faulty_logits_are_refused(logits, message):
    with pytest.raises(InputError, match=message):
        Metric(3).update(logits, np.zeros((1, 2, 2), int))


def test_a_refused_batch_is_not_counted(masks):
    metric, (predictions, truths) = Metric(6), masks
    metric.update(predictions, truths)
    truths[-1, 0, 0] = 7
    with pytest.raises(InputError, match="truth 5 holds the id 7"):
        metric.update(predictions, truths)
    assert metric.compute().images == 6


def test_scores_show_as_a_frame_and_in_a_notebook():
    scores = segrepro.score([[[0, 0, 1, 2]]], [[[0, 0, 1, 1]]], ["<b>", "cat", "dog", "eel"])
    assert scores.to_frame().set_index("name")["iou"].fillna(-1).tolist() == [100, 50, 0, -1]
    assert "hd95" not in scores.to_frame() and "hd95" not in scores.as_json()
    assert "<td>&lt;b&gt;</td>" in scores._repr_html_() and "mDice" in scores._repr_html_()


def test_scoring_imports_neither_torch_nor_pandas():
    script = "import sys, segrepro; m = segrepro.Metric(2); m.update([0, 1], [0, 1]); m.compute().describe()"
    check = "; assert not {'torch', 'pandas', 'scipy', 'matplotlib'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script + check], check=True)
