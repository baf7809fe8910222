"""The feature cache: it must change nothing but the time, and never serve the wrong features."""

import shutil
from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from catalog_models import build_model, with_random_scorers
from outside_models import CPU, photo, run, run_json
from segrepro.adapters.support.build import build
from segrepro.catalog.definitions import FeatureView
from segrepro.hardware import Hardware
from segrepro.out_of_memory import OutOfMemoryError
from segrepro.protocols import Batch
from segrepro.store.features import FEATURE_INDEX, FEATURES, FeatureCache
from segrepro.store.store import Store
from segrepro.training import features
from small_training import make_dataset, open_split

TINY = "test_resnet"


@pytest.fixture(scope="module")
def trunk_file(tmp_path_factory):
    return save_trunk(tmp_path_factory.mktemp("trunk") / "trunk.safetensors", seed=0)


def save_trunk(path, seed):
    torch.manual_seed(100 + seed)  # no run has this seed, or the file would look like a random start
    save_file(timm.create_model(TINY, zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture
def project(tmp_path, trunk_file):
    return Project(make_dataset(tmp_path / "data"), Store(tmp_path / "runs"), trunk_file)


class Project(namedtuple("Project", "data store trunk")):
    def arguments(self, model="probe", **settings):
        if "probe" in model:
            settings = {"trunk": TINY, "trunk_path": self.trunk, "input_size": 64} | settings
        settings = {"steps": 4, "batch_size": 2, "holdout": 2, "precision": "float32"} | settings
        options = ["--dataset", self.data, "--store", self.store.root, "--profile", "demo", "--device", "cpu"]
        return ["train", model, *options, *(f"--set={key}={value}" for key, value in settings.items())]

    def train(self, model="probe", **settings):
        return self.store.record(run_json(*self.arguments(model, **settings))["key"])

    def evaluate(self, trained):
        options = "--dataset", self.data, "--store", self.store.root, "--device", "cpu"
        return run_json("evaluate", trained.key, *options, "--set=precision=float32")

    def caches(self):
        return {record.key: record for record in self.store.records() if record.kind == "features"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("holistic-probe", {}),
        ("probe", {"trunk": "test_vit", "input_size": [48, 80]}),
        ("fcn-plus", {"frozen_stages": 2, "zoom": 0.75}),
        ("fcn-plus", {"frozen_stages": 4, "trunk": TINY}),
        ("fcn-plus", {"frozen_stages": 2, "trunk": "test_convnext"}),
        ("holistic-fcn-plus", {"frozen_stages": 5, "trunk": "test_vit"}),
        ("holistic-dilatednet-plus", {"frozen_stages": 4}),
        ("holistic-dilatednet-plus", {"frozen_stages": 5, "projection": [4, 6, 8]}),
        ("light-dcnn", {"frozen_stages": 5, "input_size": 45, "heads": 5, "batch_norm": "both"}),
        ("light-dcnn", {"frozen_stages": 4}),
        ("light-dcnn", {"frozen_stages": 2}),
        ("opn", {"frozen_stages": 3, "backend": "torchvision"}),
    ],
)
def test_a_model_goes_on_from_its_features_exactly_as_from_the_image(name, settings):
    model = with_random_scorers(build_model(name, **settings)).train()
    images = torch.cat([photo(70, 90, seed) for seed in range(2)])
    labels, boxes = (images[:, 0] // 52).short(), [torch.tensor([[5.0, 8, 45, 50]])] * 2
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def gradients(batch):
        model.load_state_dict(state)
        torch.manual_seed(0)
        learnt = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.autograd.grad(sum(model.losses(batch).values()), learnt, allow_unused=True)

    whole = gradients(Batch(images, labels, boxes=boxes))
    # Blank images prove that only the features are read.
    cached = gradients(Batch(0 * images, labels, boxes=boxes, features=model.frozen_features(images)))
    torch.testing.assert_close(cached, whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("holistic-probe", {"flip": "true"}),
        ("fcn-plus", {"frozen_stages": 3, "batch_size": 1}),
        (
            "light-dcnn",
            {"frozen_stages": 5, "scales": [1], "crop": [], "regions": "image", "resize": [48, 48]},
        ),
        ("opn", {"frozen_stages": 2, "scales": [1], "crop": [], "resize": [48, 64]}),
    ],
)
def test_cached_and_uncached_runs_agree(project, model, settings):
    runs = [
        project.train(model, lr=1e-3, seed=1, cache_features=cache, **settings) for cache in ("true", "false")
    ]
    for field, tolerance in (("loss", 0.005), ("score", 1)):  # one pixel moves a score by half a point
        curves = [[point[field] for point in each.result["curve"]] for each in runs]
        np.testing.assert_allclose(*curves, atol=tolerance)
    scores = [project.store.evaluation(project.evaluate(each)["key"]) for each in runs]
    counts = [each.counts.get("plain", each.arrays.get("proposals/found")) for each in scores]
    np.testing.assert_allclose(*counts, atol=3)
    assert len(project.caches()) == 3  # training images, the same flipped, and test images


def test_seeds_and_heads_share_one_pass_whose_time_counts_as_training(project):
    runs = [project.train(), project.train(seed=1), project.train("holistic-probe", head_channels=8, lr=0.1)]
    (cache,) = project.caches().values()
    assert cache.result["size_bytes"] == (project.store.folder(cache.key) / FEATURES).stat().st_size
    for each in runs:
        assert each.result["feature_seconds"] == cache.result["seconds"] < each.result["train_seconds"]
        project.evaluate(each)
    assert len(project.caches()) == 2


def test_a_changed_image_trunk_or_size_never_meets_an_old_cache(project, tmp_path):
    project = project._replace(trunk=save_trunk(tmp_path / "trunk.safetensors", seed=0))
    project.train()
    project.train(input_size=96)
    project.train(layers=[-1])
    save_trunk(project.trunk, seed=1)
    project.train()
    path = project.data / "images/train/007.png"
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    project.train()
    assert len({(project.store.folder(key) / FEATURES).read_bytes() for key in project.caches()}) == 5


def test_features_that_the_trunk_does_not_compute_are_noticed(project):
    project.train()
    path = project.store.folder(*project.caches()) / FEATURES
    np.fromfile(path, np.float16)[::-1].tofile(path)
    failed = run(*project.arguments(seed=1))
    assert failed.exit_code == 1 and "does not hold what this trunk computes" in failed.stderr


def nudge_weights(monkeypatch):
    """As a hub does when it replaces a file: the name stays, and the features move by a few percent."""

    def nudged(*arguments, **options):
        model = build(*arguments, **options)
        next(model.trunk.parameters()).data *= 1.02
        return model

    monkeypatch.setattr("segrepro.execution.work.build", nudged)


def use_bfloat16(monkeypatch):
    choose = Hardware.choose
    monkeypatch.setattr(Hardware, "choose", lambda device, _precision: choose(device, "bfloat16"))


@pytest.mark.parametrize(
    ("change", "cause"), [(nudge_weights, "other weights"), (use_bfloat16, "in float32")]
)
def test_a_cache_serves_only_the_weights_and_precision_that_made_it(project, monkeypatch, change, cause):
    project.train()
    change(monkeypatch)
    failed = run(*project.arguments(seed=1))
    assert failed.exit_code == 1 and cause in " ".join(failed.stderr.split())
    run("runs", "clean", "--store", project.store.root, "--yes")
    project.train(seed=1)


def test_a_run_is_scored_by_its_own_trunk_when_the_cache_is_of_another(project, monkeypatch):
    first = project.train()
    run("runs", "clean", "--store", project.store.root, "--yes")
    with monkeypatch.context() as patched:
        nudge_weights(patched)
        second = project.train(seed=1)
    project.evaluate(first)
    log = project.store.folder(project.evaluate(second)["key"]) / "log.txt"
    assert "so the whole network runs instead" in " ".join(log.read_text().split())


def test_a_cache_that_records_no_weights_or_precision_still_serves(project):
    project.train()
    path = project.store.folder(*project.caches()) / FEATURE_INDEX
    with np.load(path) as index:
        earlier = {name: index[name] for name in ("ids", "shapes", "times")}
    np.savez(path, **earlier)
    before = project.caches()
    project.train(seed=1)
    assert project.caches() == before


def test_a_pass_that_other_weights_began_starts_again(tmp_path):
    split, model = open_split(make_dataset(tmp_path / "data")), build_model("probe")
    features.cache_features(model, split.take(range(3)), FeatureView(), CPU, tmp_path)
    next(model.trunk.parameters()).data *= 1.02
    (tmp_path / "whole").mkdir()
    for folder in tmp_path, tmp_path / "whole":
        features.cache_features(model, split, FeatureView(), CPU, folder)
    assert (tmp_path / FEATURES).read_bytes() == (tmp_path / "whole" / FEATURES).read_bytes()


def test_an_interrupted_pass_goes_on_where_it_stopped(tmp_path, monkeypatch):
    split, model, shown = open_split(make_dataset(tmp_path / "data")), build_model("probe"), []
    monkeypatch.setattr(features, "_CPU_BATCH_PIXELS", 2 * 128**2)
    folders = [tmp_path / "whole", tmp_path / "resumed"]
    for folder in folders:
        folder.mkdir()
    features.cache_features(model, split, FeatureView(), CPU, folders[0])

    def interrupt_once(_trunk, inputs):
        shown.append(len(inputs[0]))
        if len(shown) == 4:
            raise KeyboardInterrupt

    model.trunk.register_forward_pre_hook(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        features.cache_features(model, split, FeatureView(), CPU, folders[1])
    with (folders[1] / FEATURES).open("ab") as file:
        file.write(b"half an image")
    assert len(FeatureCache(folders[1])) == 6
    features.cache_features(model, split, FeatureView(), CPU, folders[1])
    assert shown[4:] == [1, 2, 2]  # one image to check the trunk, and the four that were left
    assert (folders[0] / FEATURES).read_bytes() == (folders[1] / FEATURES).read_bytes()


def test_a_trunk_that_does_not_fit_halves_its_batch_and_then_names_a_setting(tmp_path):
    split, model, shown = open_split(make_dataset(tmp_path / "data")), build_model("probe"), []

    def exhaust(_trunk, inputs):
        shown.append(len(inputs[0]))
        raise torch.OutOfMemoryError

    model.trunk.register_forward_pre_hook(exhaust)
    with pytest.raises(OutOfMemoryError, match=r"128×128 pixels.*--set input_size="):
        features.cache_features(model, split, FeatureView(), CPU, tmp_path)
    assert shown == [10, 5, 3, 2, 1]


@pytest.mark.parametrize("loss", ["cleaned", "cut short"])
def test_lost_features_are_computed_again_only_when_needed(project, loss):
    project.train()
    path = project.store.folder(*project.caches()) / FEATURES
    whole = path.read_bytes()
    if loss == "cleaned":
        assert "cached features" in run("runs", "clean", "--store", project.store.root, "--yes").stdout
        assert run_json(*project.arguments())["reused"] and not path.exists()
    else:
        path.write_bytes(whole[:-2])
    project.train(seed=1)
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (
            "probe",
            {"scales": [0.5, 1], "crop": [8, 8]},
            "Set scales=[1] and crop=[], or cache_features=false",
        ),
        ("fcn-plus", {"frozen_stages": 5}, "cannot follow the padding of a batch"),
        ("fcn-plus", {}, "needs a frozen trunk"),
        ("fcn-8s", {}, "has no trunk to cache"),
    ],
)
def test_what_a_cache_cannot_follow_is_refused_before_any_work(project, model, settings, message):
    refused = run(*project.arguments(model, cache_features="true", **settings))
    assert refused.exit_code == 2 and message in " ".join(refused.stderr.split())
    assert not project.store.keys()


def test_the_plan_shows_the_disk_that_the_cache_will_take(project, tmp_path):
    study = tmp_path / "mine.toml"
    study.write_text(
        '[runs.a]\nmodel = "probe"\ndataset = "data"\nset = { steps = 1 }\n'
        '[tables.1]\nrows = [{ label = "A", run = "a" }]'
    )
    options = [study, "--store", project.store.root, "--profile", "demo", "--device", "cpu"]
    planned = run_json("plan", *options)["disk_bytes"]
    assert "Cached features will take about" in run("plan", *options).stdout
    assert run("reproduce", *options, "--out", tmp_path / "out").exit_code == 0
    assert planned == sum(record.result["size_bytes"] for record in project.caches().values())
    assert run_json("plan", *options)["disk_bytes"] == 0

    run("runs", "clean", "--store", project.store.root, "--yes")
    assert run_json("plan", *options)["seconds"] == 0
    again = run_json("plan", *options, "--set=lr=0.1")
    assert again["disk_bytes"] == planned
    assert all(
        job["seconds"] and job["state"] != "done" for job in again["jobs"] if job["kind"] == "features"
    )


def test_too_little_disk_is_refused_before_any_work(project, monkeypatch):
    needed = 10 * 2 * (8 * 8 * 48 + 4 * 4 * 192 + 2 * 2 * 96)  # images, bytes, and the trunk's three maps
    usage = shutil.disk_usage(project.data)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage._replace(free=needed - 1))
    refused = run(*project.arguments())
    assert refused.exit_code == 2 and "Caching the features needs" in refused.stderr
    assert not project.store.keys()
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage._replace(free=needed))
    project.train()


def test_a_trained_probe_needs_neither_its_cache_nor_its_trunks_file(project, tmp_path):
    project = project._replace(trunk=shutil.copy(project.trunk, tmp_path / "trunk.safetensors"))
    trained = project.train()
    project.trunk.unlink()
    run("runs", "clean", "--store", project.store.root, "--yes")
    assert project.evaluate(trained)["miou"] > 0
    new = project.data / "images/val/011.png"
    labelled = run("predict", trained.key, new, "--store", project.store.root, "--out", tmp_path / "out")
    assert labelled.exit_code == 0, labelled.output
    assert Image.open(next((tmp_path / "out").rglob("011.png"))).size == Image.open(new).size


def test_rank_lists_each_backbone_with_the_score_that_evaluate_gives(project):
    options = [
        "--dataset",
        project.data,
        "--store",
        project.store.root,
        "--profile",
        "demo",
        "--device",
        "cpu",
    ]
    arguments = ["rank", f"{TINY}={project.trunk}", "narrow-resnet", *options, "--set=steps=3"]
    ranked = run_json(*arguments)["backbones"]
    assert {each["trunk"] for each in ranked} == {TINY, "narrow-resnet"}
    assert ranked[0]["miou"] >= ranked[1]["miou"] and ranked[0]["size_mib"] != ranked[1]["size_mib"]
    for each in ranked:
        assert run_json("evaluate", each["run"], *options)["miou"] == each["miou"]
        assert each["latency_ms"] > 0 and each["gflops"] > 0

    keys = project.store.keys()
    refused = run(*arguments, "--set=lr=0.1", "resnet_50")
    assert refused.exit_code == 2 and 'Did you mean "resnet50"' in refused.stderr
    assert project.store.keys() == keys


def test_int8_has_a_cache_of_its_own_and_is_recorded(project, tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    settings = {"trunk": "test_vit", "trunk_path": tmp_path / "vit.safetensors"}
    runs = [project.train(**settings, precision=precision) for precision in ("float32", "int8")]
    assert [each.precision for each in runs] == ["float32", "int8"]
    folders = (project.store.folder(each.identity["upstream"]["features"]) for each in runs)
    exact, rounded = (FeatureCache(folder).read(0)[-1].astype(np.float32) for folder in folders)
    assert 0.001 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
