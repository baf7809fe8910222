"""The probe and its feature cache, from files to a held-out score."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import segrepro
from benchmarking import (
    ON_CPU,
    SMALL,
    command,
    on,
    peer_autocast,
    real_split,
    resident_mib,
    scene,
    scenes,
    sized,
    write_pairs,
)
from catalog_models import build_model
from peers import has_onnx_runtime, in_onnx_runtime
from segrepro.catalog.definitions import Recipe
from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.profiling.flops import count_flops
from segrepro.training.sampling import hold_out
from training_race import process
from user_folders import save

TRUNK, SIDE = sized(("vit_small_patch14_dinov2.lvd142m", 224), ("test_vit", 32))
IMAGES, EPOCHS, CLASSES = sized(100, 10), sized(10, 1), 33
ADE20K_IMAGES = sized(20_210, 40)
LIMIT_MIB = 8e9 / 2**20


INT8 = pytest.param(Hardware.choose("cpu", "int8"), id="int8", marks=pytest.mark.headline)


@pytest.mark.parametrize("hardware", [*ON_CPU, INT8])
def test_the_trunks_pass(versus, hardware):
    """int8 is set against the peers in float32, and has a target only where the processor has VNNI."""
    side, is_int8 = sized(336, 32), hardware.precision == "int8"
    probe = build_model("probe", "paper", CLASSES, not SMALL, trunk=TRUNK, input_size=side)
    trunk = timm.create_model(TRUNK, pretrained=not SMALL, img_size=side).eval()
    real = real_split("sift-flow", "train")
    photos = (
        [real.image(index) for index in range(4)] if real else [each for each, _ in scenes(4, (256, 256))]
    )
    images = torch.tensor(np.stack([Image.fromarray(each).resize((side, side)) for each in photos]))
    batches = images.permute(0, 3, 1, 2).split(2)
    usual = Hardware.choose("cpu", "float32") if is_int8 else hardware

    def blocks(trunk, pixels):
        return trunk.forward_intermediates(pixels, probe.trunk._blocks, norm=True, intermediates_only=True)

    def own():
        with forward_pass(hardware):
            return [probe.frozen_features(batch) for batch in batches]

    def in_timm():
        with peer_autocast(usual):
            return [blocks(trunk, probe.normalise(batch)) for batch in batches]

    peers = {"timm": in_timm}
    if has_onnx_runtime(usual):
        graph = in_onnx_runtime(trunk, blocks, probe.normalise(batches[0]))
        peers["ONNX Runtime"] = lambda: [graph(probe.normalise(batch)) for batch in batches]
    target = 1 if not is_int8 else 2 if torch.cpu._is_vnni_supported() else None
    with evaluating(probe, hardware):
        last = own()[-1][-1]
        for peer in peers.values():
            assert (
                SMALL
                or (peer()[-1][-1] - last).norm()
                < (1e-3 if hardware.precision == "float32" else 0.2) * last.norm()
            )
        named = {name + " in float32" * is_int8: peer for name, peer in peers.items()}
        facts = on(hardware) | {"flops": count_flops(own).total}
        work, note = "A frozen DINOv2-S's pass" + ", int8" * is_int8, f"four {side}² images"
        versus(work, own, named, (target,) * len(peers), 7, note, warmups=0, **facts)


def write_race(root):
    """Returns the trunk's local weights file, which only a rehearsal has."""
    if real := real_split("sift-flow", "train"):
        chosen = np.linspace(0, len(real) - 1, IMAGES).astype(int)
        pairs = ((real.image(index), real.labels(index)) for index in chosen)
    else:
        pairs = scenes(IMAGES, (256, 256))
    write_pairs(root / "data", pairs, CLASSES, "train")
    write_pairs(root / "data", scenes(1, (8, 8)), CLASSES)  # or a fifth of the others would become `val`
    if not SMALL:
        return ""
    torch.manual_seed(1)
    save_file(timm.create_model(TRUNK).state_dict(), root / "trunk.safetensors")
    return str(root / "trunk.safetensors")


def ours(root, weights):
    shutil.rmtree(root / "runs", ignore_errors=True)
    settings = {"trunk": TRUNK, "trunk_path": weights, "input_size": SIDE, "epochs": EPOCHS, "validations": 1}
    run = segrepro.train(
        "probe", root / "data", store=root / "runs", device="cpu", precision="float32", **settings
    )
    return run.stages[0][0].training.curve[-1].score


def script(root, weights, cached):
    """What one writes by hand: the same frozen blocks under a two-layer head. Returns its held-out mIU."""
    torch.manual_seed(0)
    overlay = {"file": weights} if weights else None
    trunk = timm.create_model(TRUNK, pretrained=True, img_size=SIDE, pretrained_cfg_overlay=overlay).eval()
    photos = [Image.open(path).resize((SIDE, SIDE)) for path in sorted(root.glob("data/images/train/*"))]
    images = torch.tensor(np.stack(photos)).permute(0, 3, 1, 2)
    labels = torch.tensor(np.stack([Image.open(path) for path in sorted(root.glob("data/masks/train/*"))]))
    mean, std = (255 * torch.tensor(trunk.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))

    @torch.no_grad()
    def extract(chosen):
        maps = trunk.forward_intermediates(
            (images[chosen] - mean) / std, [-4, -1], norm=True, intermediates_only=True
        )
        return torch.cat(maps, 1).permute(0, 2, 3, 1)

    features = torch.cat(list(map(extract, torch.arange(IMAGES).split(8)))).__getitem__ if cached else extract
    head = nn.Sequential(
        nn.Linear(2 * trunk.embed_dim, 256), nn.LayerNorm(256), nn.ReLU(), nn.Linear(256, CLASSES)
    )

    def scores(chosen, size):
        return F.interpolate(head(features(chosen)).permute(0, 3, 1, 2), size, mode="bilinear")

    trained_on, held = map(torch.tensor, hold_out(IMAGES, Recipe(lr=1, epochs=1)))
    batches = [part for _ in range(EPOCHS) for part in trained_on[torch.randperm(len(trained_on))].split(8)]
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=len(batches))
    for chosen in batches:
        coarse = labels[chosen, 2::4, 2::4].long()  # a loss at full size would slow it, for no gain
        F.cross_entropy(scores(chosen, coarse.shape[1:]), coarse, ignore_index=255).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        predicted = torch.cat([scores(chosen, labels.shape[1:]).max(1).indices for chosen in held.split(8)])
    return segrepro.score(predicted.numpy(), labels[held].numpy(), classes=CLASSES, average="truth").miou


@pytest.mark.long
def test_time_to_a_held_out_score(versus, tmp_path):
    weights, reached = write_race(tmp_path), {}
    peers = {
        "a stock loop that runs the trunk each epoch": lambda: reached.update(
            stock=script(tmp_path, weights, False)
        ),
        "a script that caches by hand": lambda: reached.update(by_hand=script(tmp_path, weights, True)),
    }
    note = f"{TRUNK} at {SIDE}², {IMAGES} images of which a fifth are held out, {EPOCHS} epochs, float32"
    versus(
        "Training a probe to the peers' held-out mIU, from files",
        lambda: reached.update(ours=ours(tmp_path, weights)),
        peers,
        (5, 1),
        rounds=3,
        note=note,
        warmups=0,
    )
    assert SMALL or reached["ours"] >= max(reached.values()), reached


def train_on_many(root, images):
    """The peak memory in MiB, and the cache's size. A cheap stem with many channels makes a large cache."""
    image, labels = scene(np.random.default_rng(0), (64, 64))
    for number in range(images):
        image[0, 0] = number % 256, number // 256, 0
        save(root / f"data/images/train/{number:05}.png", image, compress_level=0)
        save(root / f"data/masks/train/{number:05}.png", labels, compress_level=0)
    write_pairs(root / "data", scenes(1, (8, 8)), 150)
    save_file(timm.create_model("resnet18").state_dict(), root / "trunk.safetensors")
    settings = ["trunk=resnet18", f"trunk_path={root / 'trunk.safetensors'}", "layers=[0]", "input_size=128"]
    settings += [f"max_steps={sized(20, 1)}", "validations=1"]
    arguments = ["train", "probe", "--dataset", root / "data", "--store", root / "runs", "--device", "cpu"]
    try:
        with process() as pool:
            pool.submit(command, *arguments, *(f"--set={setting}" for setting in settings)).result()
            peak = pool.submit(resident_mib, "VmHWM").result()
        return peak, sum(path.stat().st_size for path in root.glob("runs/jobs/*/features.bin"))
    finally:
        shutil.rmtree(root)


@pytest.mark.long
def test_memory_does_not_grow_with_the_cache(benchmark, record, tmp_path):
    few, _ = train_on_many(tmp_path / "few", sized(500, 10))
    peak, cached = benchmark.pedantic(train_on_many, (tmp_path / "many", ADE20K_IMAGES), rounds=1)
    note = f"generated files, {cached / 1e9:.1f} GB of features; {few:,.0f} MiB with 500 images"
    work = f"Memory of the whole process, caching and training on {ADE20K_IMAGES:,} images"
    record(work, note, measured=f"{peak:,.0f} MiB", limit="under 8 GB")
    assert SMALL or cached > 8e9
    assert peak < min(LIMIT_MIB, few + 300)
