"""Measures the footprints from which `plan` estimates a GPU's memory, and rewrites planning/footprints.csv.

Usage: python tests/simulator/simulate.py --gib 80 ampere python tests/support/footprints.py [--all]
Without --all it measures only the shipped networks that have no row yet.
"""

import csv
import json
import math
import sys
from dataclasses import astuple, fields, replace

import torch

from full_size import empty_model, no_values, shipped_runs
from segrepro.hardware import Hardware
from segrepro.planning.gpu_memory import FOOTPRINTS, Footprint, sizing
from segrepro.planning.pixels import input_megapixels, number
from segrepro.protocols import CHANNELS, Batch, Proposer
from segrepro.training.trainer import total_loss

MIB = 2**20
MEGAPIXELS = 4
FEW_CLASSES, MANY_CLASSES = 2, 130


def shipped_networks():
    """By adapter and sizing parameters."""
    runs = (run for profile in ("fast", "paper", "quick", "demo") for _, run in shipped_runs(profile))
    networks = {}
    for run in runs:
        if run.recipe and not run.model.parts:
            networks.setdefault((run.model.adapter, json.dumps(sizing(run.model), sort_keys=True)), run.model)
    for (adapter, _), spec in list(networks.items()):
        if spec.parameters.get("trunk") == "resnet152.tv_in1k":  # the trunks that users set most
            for trunk in ("resnet18", "resnet50", "resnet101"):
                other = spec.model_copy(update={"parameters": spec.parameters | {"trunk": trunk}})
                networks.setdefault((adapter, json.dumps(sizing(other), sort_keys=True)), other)
    return networks


def footprint(spec, hardware):
    side = int(number(spec, "input_size") or number(spec, "shorter_side") or 512)
    width = side * 4 // 3 if number(spec, "shorter_side") else side
    each = input_megapixels(spec, side * width / 1e6)
    images = min(64, math.ceil(MEGAPIXELS / each))
    pixels = torch.empty(images, side, width, CHANNELS[spec.modality], dtype=torch.uint8, device="cuda")
    boxes = [torch.tensor([[0.0, 0, 9, 9]], device="cuda")] * images
    batch = Batch(
        pixels.permute(0, 3, 1, 2),
        pixels[..., 0].short(),
        boxes=boxes,
        host_boxes=[torch.tensor([[0.0, 0, 9, 9]])] * images,
    )

    def per_megapixel(work, beyond):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return max(0, (torch.cuda.max_memory_allocated() - before) / MIB - beyond) / (images * each)

    def step(model, batch):
        def work():
            with hardware.autocast():
                loss = total_loss(model.train(), batch)
            loss.backward()
            model.zero_grad()

        return per_megapixel(work, beyond=weights / 2)

    @torch.no_grad()
    def infer():
        with hardware.autocast():
            # Choosing proposals needs values, and little memory beside the trunk's.
            return (
                total_loss(model, batch)
                if isinstance(model, Proposer)
                else model.eval().predict(batch.images)
            )

    model = hardware.place(empty_model(spec.model_copy(update=_without_oracle(spec)), FEW_CLASSES))
    weights = sum(weight.nbytes for weight in model.parameters()) / MIB
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) / MIB
    training = cached = step(model, batch)
    if spec.features and hasattr(model, "frozen_features"):
        with torch.no_grad(), hardware.autocast():
            features = [maps.float() for maps in model.frozen_features(batch.images)]
        held = sum(maps.nbytes for maps in features) / MIB / (images * each)
        cached = held + step(model, replace(batch, features=features)) if features else training
    inference = per_megapixel(infer, beyond=0)
    many = step(hardware.place(empty_model(spec, MANY_CLASSES)), batch)
    per_class = max(0, many - training) / (MANY_CLASSES - FEW_CLASSES)
    return Footprint(weights, trained, training, cached, inference, per_class)


def _without_oracle(spec):
    return {"parameters": {name: value for name, value in spec.parameters.items() if name != "oracle"}}


def measured_rows():
    return {tuple(row[:2]): row for row in list(csv.reader(FOOTPRINTS.read_text().splitlines()))[1:]}


def main(everything):
    hardware, earlier, rows = Hardware.choose("cuda"), {} if everything else measured_rows(), []
    for key, spec in shipped_networks().items():
        if key not in earlier:
            with no_values():
                earlier[key] = [*key, *(f"{mib:.1f}" for mib in astuple(footprint(spec, hardware)))]
            torch.cuda.empty_cache()
        rows.append(earlier[key])
    with FOOTPRINTS.open("w", newline="") as file:
        header = ["adapter", "parameters", *(field.name for field in fields(Footprint))]
        csv.writer(file, lineterminator="\n").writerows([header, *sorted(rows)])


if __name__ == "__main__":
    main("--all" in sys.argv)
