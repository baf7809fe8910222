"""Batches on a GPU are the CPU's, wherever their data is kept, and making one never waits."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from segrepro.catalog.definitions import Recipe
from segrepro.store.features import FeatureCache
from segrepro.training import loop
from segrepro.training.batches import Batches
from segrepro.training.decoded import Decoded
from segrepro.training.sampling import Sampler
from small_training import seeded

pytestmark = pytest.mark.cuda


@pytest.fixture
def batches(split, tmp_path):
    decoded, caches = Decoded(split, tmp_path, objects=False), []
    random = np.random.default_rng(0)
    for view in ("plain", "flipped"):
        (tmp_path / view).mkdir()
        caches.append(FeatureCache(tmp_path / view))
        shapes = (3, 5, 7), (2, 2, 9)
        caches[-1].append((name, [random.random(s).astype(np.float16) for s in shapes]) for name in split.ids)
    sampler = Sampler(decoded, np.arange(len(split)), Recipe(lr=1, steps=9, batch_size=4, resize=(9, 20)), 0)
    return lambda device: Batches(decoded, sampler, torch.device(device), boxes=False, features=caches)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("resident", ["everything", "one view", "nothing", "until the third step"])
def test_cached_features_reach_the_gpu_without_a_wait(batches, monkeypatch, resident):
    view_bytes = 24 * 2 * (3 * 5 * 7 + 2 * 2 * 9)
    free = {"one view": 2 * view_bytes, "nothing": 0}.get(resident, 2**30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 2**30))
    ours, found = batches("cuda"), []
    assert len(ours._resident) == {"one view": 1, "nothing": 0}.get(resident, 3)
    if resident == "everything":
        monkeypatch.setattr(np, "fromfile", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step, batch in enumerate(ours.stream(range(6))):
            found.append((batch.images, batch.labels, batch.features))
            if step == 2 and resident == "until the third step":
                assert ours.give_up_resident()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    monkeypatch.undo()
    expected = [(batch.images, batch.labels, batch.features) for batch in batches("cpu").stream(range(6))]
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "fields", [{"loss": "dice+focal"}, {"loss": "lovasz+ohem"}, {"rotation": 20, "colour_jitter": 0.3}]
)
def test_other_losses_and_augmentations_give_the_cpus_first_loss(gpu, split, tmp_path, fields):
    def first_loss(hardware):
        model, recipe = seeded(), Recipe(lr=0.01, steps=1, batch_size=3, holdout=0, **fields)
        model.head[0].p = 0
        options = {"seed": 0, "cache": tmp_path, "checkpoint": tmp_path / "saved"}
        return loop.train(model, split, recipe, hardware, **options).curve[0].loss

    assert first_loss(gpu) == pytest.approx(first_loss(gpu.choose("cpu", "float32")), rel=0.01)
