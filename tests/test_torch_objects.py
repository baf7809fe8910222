"""`evaluate` and `train` with a caller's own Dataset, DataLoader, network and functions."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchmetrics.functional.classification import multiclass_jaccard_index
from torchvision.transforms import v2

import segrepro
from segrepro.adapters import live
from segrepro.errors import InputError
from small_training import make_dataset, open_split

MEAN, STD = (torch.tensor(each).view(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
FLOATS = {
    "0 to 1": lambda image: image / 255,
    "0 to 255": lambda image: image.float(),
    "ImageNet": lambda image: (image / 255 - MEAN) / STD,
    "−1 to 1": lambda image: image / 127.5 - 1,
}
SHORT = {"steps": 3, "batch_size": 2, "precision": "float32", "validations": 1}


class Squares(Dataset):
    def __init__(self, first=0, count=7, prepare=lambda image: image):
        self.first, self.count, self.prepare = first, count, prepare

    def __len__(self):
        return self.count

    def __getitem__(self, index):  # It never raises IndexError, as many do not.
        random = torch.Generator().manual_seed(self.first + index)
        image = torch.randint(256, (3, 10, 12), dtype=torch.uint8, generator=random)
        mask = image.argmax(0)
        mask[0] = 255
        return self.prepare(image), mask


class Net(nn.Module):
    def __init__(self, classes, width=4):
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(nn.Conv2d(3, width, 1), nn.ReLU(), nn.Conv2d(width, classes, 1))

    def forward(self, pixels):
        return self.layers(pixels)


def network(kind=Net, seed=0):
    torch.manual_seed(seed)
    return Net(3, 8) if kind is Net else nn.Sequential(nn.Conv2d(3, 3, 1))


def by_hand(model, dataset):
    images, masks = next(iter(DataLoader(dataset, len(dataset))))
    return 100 * multiclass_jaccard_index(model(images).argmax(1), masks, 3, ignore_index=255).item()


def miou(model, dataset, **options):
    return segrepro.evaluate(model, dataset, classes=3, precision="float32", **options).miou


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FLOATS)
def test_floats_reach_the_network_as_they_are(name, capsys, tmp_path):
    dataset = Squares(prepare=FLOATS[name])
    assert miou(network(), dataset) == pytest.approx(by_hand(network(), dataset), abs=1e-4)
    assert name in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_floats_from_no_photo_are_rounded_and_say_so(capsys):
    dataset = Squares(prepare=lambda image: (image / 50.0).sqrt() - 1)
    assert miou(network(), dataset) == pytest.approx(by_hand(network(), dataset), abs=0.5)
    assert "rounded to 256 levels" in capsys.readouterr().err


def test_every_form_of_one_dataset_gives_one_result():
    class Stream(IterableDataset):
        def __iter__(self):
            return (Squares()[index] for index in range(7))

    arrays = [(image.permute(1, 2, 0).numpy(), mask.numpy()) for image, mask in Stream()]
    forms = [
        Squares(),
        DataLoader(Squares(), 3, shuffle=True, drop_last=True),
        DataLoader(Squares(count=9), 2, sampler=SubsetRandomSampler(range(7))),
        DataLoader(Squares(count=9), 2, sampler=RandomSampler(range(7))),
        DataLoader(Squares(count=9), 2, sampler=WeightedRandomSampler([1] * 7 + [0, 0], 3)),
        DataLoader(Squares(count=9), 2, sampler=itertools.cycle(range(7))),
        DataLoader(Squares(count=9), batch_sampler=[[6, 5, 4], [0, 1, 2, 3]]),
        DataLoader(Squares(), 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),
        DataLoader(Stream(), 4),
        arrays,
        [(Image.fromarray(image), Image.fromarray(mask.astype(np.uint8))) for image, mask in arrays],
        ({"image": image, "mask": mask[None].float()} for image, mask in Stream()),
    ]
    results = [segrepro.evaluate(network(), form, classes=3, precision="float32") for form in forms]
    unit = Squares(prepare=FLOATS["0 to 1"])
    results.append(
        segrepro.evaluate(network(), unit, classes=3, precision="float32", mean=MEAN, std=STD.numpy())
    )

    expected = by_hand(network(), Squares(prepare=FLOATS["ImageNet"]))
    assert [each.miou for each in results] == pytest.approx([expected] * len(results), abs=1e-4)
    assert all(each.protocol == results[0].protocol for each in results)


IMAGE, MASK = Squares()[0]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([IMAGE], r"Give \(image, mask\)"),
        ([(IMAGE, MASK / 255)], "ToTensor"),
        ([(IMAGE, MASK.masked_fill(MASK == 255, -100))], "void=-100"),
        ([(IMAGE, 255 * (MASK > 0))], "only 0 and 255"),
        ([(IMAGE, MASK[1:])], "mask's size"),
        ([(IMAGE, IMAGE)], "class indices"),
        ([(IMAGE.long(), MASK)], "Give uint8"),
        ([(IMAGE * torch.nan, MASK)], "finite"),
        ([(IMAGE, MASK), (IMAGE / 255, MASK)], "Sample 1 .* one type"),
        (nn.Conv2d(3, 3, 1), "Give the model first"),
    ],
)
def test_a_faulty_dataset_is_refused(samples, message):
    with pytest.raises(InputError, match=message):
        miou(network(), samples)


def test_classes_are_asked_for_and_void_can_be_any_label():
    with pytest.raises(InputError, match="needs classes"):
        segrepro.evaluate(network(), Squares())
    assert miou(network(), [(IMAGE, MASK.masked_fill(MASK == 255, -1))], void=-1) == miou(
        network(), [(IMAGE, MASK)]
    )


def test_a_catalog_model_refuses_floats_of_unknown_scale():
    with pytest.raises(InputError, match="does not show how they were scaled"):
        segrepro.train("fcn-8s", Squares(prepare=lambda image: (image / 10.0).sqrt()), classes=3)


def test_random_transforms_are_not_frozen_in_silence():
    with pytest.raises(InputError, match="augment="):
        segrepro.train(network(), Squares(prepare=v2.ColorJitter(0.5)), classes=3)


@pytest.mark.parametrize("kind", [Net, nn.Sequential])
def test_a_module_trains_and_its_run_serves_everywhere(kind):
    model, train, val = network(kind), *(Squares(first, prepare=FLOATS["−1 to 1"]) for first in (0, 100))
    run = segrepro.train(model, train, classes=3, lr=0.1, **SHORT)
    torch.testing.assert_close(model.state_dict(), network(kind).state_dict())

    loaded, score = segrepro.load(run.name), segrepro.evaluate(run, val, precision="float32")
    assert score.miou == pytest.approx(by_hand(loaded, Squares(100, prepare=FLOATS["0 to 1"])), abs=1e-4)
    assert score.miou > miou(model, val)
    assert score.miou == miou(run, Squares(100)) == miou(loaded, Squares(100))
    before = segrepro.evaluate(model, val, classes=3, precision="float32")
    assert segrepro.compare(run, before)["difference"]["miou"]["difference"] == pytest.approx(
        score.miou - before.miou
    )
    with pytest.raises(InputError, match="trained on 2 of"):
        miou(run, Squares(5))

    assert segrepro.train(
        network(kind), DataLoader(train, 2, shuffle=True), classes=3, lr=0.1, **SHORT
    ).reused
    assert segrepro.train(network(kind, seed=1), train, classes=3, lr=0.1, **SHORT).key != run.key

    live._offered.clear()  # as in another process
    if kind is Net:
        torch.testing.assert_close(segrepro.load(run).state_dict(), loaded.state_dict())
    else:
        with pytest.raises(InputError, match="Sequential was a Python object in another process"):
            segrepro.load(run)


def test_a_modules_run_predicts_exports_and_trains_on(tmp_path):
    run = segrepro.train(network(nn.Sequential), Squares(), classes=3, **SHORT)
    expected = segrepro.load(run)(IMAGE[None] / 255).argmax(1)[0]
    Image.fromarray(IMAGE.permute(1, 2, 0).numpy()).save("photo.png")
    segrepro.predict(run, "photo.png", out="out", classes=["0", "1", "2"], precision="float32")
    segrepro.export(run, to="network.pt2")

    assert np.array_equal(Image.open("out/predictions/photo.png"), expected)
    assert torch.equal(torch.export.load("network.pt2").module()(IMAGE[None] / 255).argmax(1)[0], expected)
    further = segrepro.train(segrepro.load(run), Squares(50), **SHORT)
    with pytest.raises(InputError, match="trained on 7 of"):
        miou(further, Squares())


def test_runs_that_shared_a_name_are_compared_by_their_weights():
    runs = [segrepro.train(network(), Squares(), classes=3, lr=lr, **SHORT) for lr in (0.1, 1e-5)]
    first, second = (miou(run, Squares(100)) for run in runs)
    assert runs[0].name == runs[1].name and first != second
    assert segrepro.compare(*runs)["difference"]["miou"]["difference"] == pytest.approx(first - second)
    miou(runs[0], Squares(200))
    with pytest.raises(InputError, match="several scores"):
        segrepro.compare(*runs)


def test_an_object_of_the_wrong_kind_is_refused_with_what_to_give():
    run = segrepro.train(network(), Squares(), classes=3, **SHORT)
    for call, message in [
        (lambda: segrepro.load(run)(IMAGE[None]), "floats from 0 to 1"),
        (lambda: segrepro.load(run)(IMAGE / 255), "Give a batch"),
        (lambda: segrepro.predict(run, IMAGE), "reads files"),
        (lambda: segrepro.predict(run, Image.new("RGB", (4, 4))), "reads files"),
        (lambda: segrepro.export(network(), "a.pt2"), "Give the run"),
        (lambda: segrepro.export(run, "a.pt2", size=64), "a height and a width"),
        (lambda: segrepro.compare(segrepro.Metric(3), run), "compute"),
        (lambda: segrepro.reproduce(["holistic"]), "of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_dataset_trains_as_its_folder_does_and_leaks_across_forms(tmp_path):
    folder = make_dataset(tmp_path / "data")
    split = open_split(folder)
    pairs = [(split.image(index), split.labels(index)) for index in range(len(split))]
    runs = [
        segrepro.train(network(), folder, **SHORT),
        segrepro.train(network(), pairs, classes=3, void=-1, **SHORT),
    ]

    torch.testing.assert_close(*(segrepro.load(run).state_dict() for run in runs), rtol=0, atol=0)
    assert segrepro.evaluate(runs[1], folder).miou == segrepro.evaluate(runs[0], folder).miou
    with pytest.raises(InputError, match="trained on"):
        segrepro.evaluate(runs[0], pairs, void=-1)


def test_functions_are_hooks_whose_code_and_values_are_in_the_key():
    def train(weight, share):
        def scaled(logits, labels):
            return weight * F.cross_entropy(logits, labels, ignore_index=-1)

        hooks = {"loss": ["dice", scaled], "augment": v2.RandomVerticalFlip(share)}
        return segrepro.train(network(), Squares(), classes=3, **hooks, **SHORT)

    run = train(1, 0.5)
    assert len(run.stages[0][0].training.curve[0].losses) == 2
    assert train(1, 0.5).reused
    assert len({run.key, train(2, 0.5).key, train(1, 0.9).key}) == 3


def test_a_notebooks_edit_changes_the_fingerprint():
    def defined(scale=1, call="torch.relu"):
        cell = f"""
import torch
SCALE = {scale}
def activate(x): return {call}(x) * SCALE
class Net(torch.nn.Conv2d):
    def forward(self, x): return activate(super().forward(x))
"""
        exec(cell, names := {"__name__": "__main__"})
        return live.fingerprint(names["Net"](3, 3, 1))

    assert defined() == defined()
    assert len({defined(), defined(scale=2), defined(call="torch.tanh")}) == 3


def test_a_script_is_never_run_again_from_within_itself(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import torch, segrepro
class Net(torch.nn.Conv2d):
    def __init__(self, classes): super().__init__(3, classes, 1)
print("ran")
samples = [(torch.full((3, 8, 8), n, dtype=torch.uint8), torch.ones(8, 8)) for n in range(4)]
print(segrepro.load(segrepro.train(Net(2), samples, classes=2, steps=1)).class_names)
"""
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "ran\n('0', '1')\n", done.stderr
