"""Runs a Proposer over a split, and scores its boxes against the split's objects."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from segrepro.adapters.boxes import TrueBoxes
from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.batches import stacked_features
from segrepro.files import replacing
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.metrics.recall import MIN_IOU, best_anchor_iou, box_iou, count_found
from segrepro.networks import rpn
from segrepro.progress import track
from segrepro.protocols import Proposer
from segrepro.readers.dataset import Split
from segrepro.readers.io.bands import as_rgb
from segrepro.readers.io.palette import BOX_COLOURS
from segrepro.readers.io.prefetch import in_threads
from segrepro.scoring.protocol import evenly_spaced, protocol_of
from segrepro.store.features import FeatureCache
from segrepro.store.results import Evaluation

GALLERY_IMAGES = 8
GALLERY_BOXES = 10
_GALLERY_SIDE = 512
_OBJECT, _HIT, _MISS = BOX_COLOURS.values()


def propose_split(
    proposer: Proposer, split: Split, hardware: Hardware, features: FeatureCache | None = None
) -> list[np.ndarray]:
    """Each image's (proposals, 4) float32 boxes, best first. A torch model is left in evaluation mode."""
    if isinstance(proposer, TrueBoxes):
        objects = (split.objects(index)[1] for index in range(len(split)))
        return [boxes[np.argsort(-np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))] for boxes in objects]
    hardware.place(proposer)
    if isinstance(proposer, torch.nn.Module):
        proposer.eval()
    proposals = []
    images = track(in_threads(split.image, range(len(split))), "Proposing", len(split))
    with torch.no_grad(), forward_pass(hardware):
        for image, image_id in zip(images, split.ids, strict=True):
            batch = torch.tensor(image, device=hardware.device)[None].permute(0, 3, 1, 2)
            maps = [features.read(features.positions[image_id])] if features else []
            cached = {"features": stacked_features(maps, hardware.device)} if maps else {}
            proposals.append(_checked(proposer.propose(batch, **cached), image_id))
    return proposals


def evaluate_proposals(
    proposals: Sequence[np.ndarray], split: Split, options: EvaluationOptions, *, folder: Path | None = None
) -> Evaluation:
    """Count the objects that each image's top 1..n proposals find, and likewise the matchable ones.

    With `folder`, draws a few evenly spaced images as `gallery/<n>-proposals.png`, for the nth id.
    """
    if not split.labelled:
        raise InputError(
            f"The {split.name} split of {split.dataset.name} has no labels, so proposals cannot be scored "
            "on it. Choose a labelled split."
        )
    if len(proposals) != len(split):
        raise InputError(
            f"There are proposals for {len(proposals)} images, but {split.dataset.name}/{split.name} has "
            f"{len(split)}. Make them on the same split."
        )
    most = max([1, *map(len, proposals)])
    found, totals = np.zeros((2, len(split), most), np.int64), np.zeros((2, len(split)), np.int64)
    shown = evenly_spaced(len(split), GALLERY_IMAGES)
    for index, boxes in enumerate(track(proposals, "Scoring proposals", len(split))):
        instances, objects = split.objects(index)
        for kind, counted in enumerate([objects, _matchable(objects, instances.shape)]):
            found[kind, index], totals[kind, index] = count_found(boxes, counted, most), len(counted)
        if folder is not None and index in shown:
            with replacing(folder / "gallery" / f"{index}-proposals.png") as draft:
                _drawn(split.image(index), boxes[:GALLERY_BOXES], objects).save(draft, "PNG")
    protocol = protocol_of(split, options).model_copy(update={"fingerprint": split.fingerprint})
    arrays = {"proposals/found": found[0], "proposals/objects": totals[0]}
    arrays |= {"matchable/found": found[1], "matchable/objects": totals[1]}
    return Evaluation(split.ids, split.dataset.classes, protocol, {}, arrays)


def _matchable(objects: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Those that one of the paper's anchors overlaps well, whatever the proposer, so that rows compare."""
    scale = min(rpn.SHORTER_SIDE / min(size), rpn.LONGER_SIDE / max(size))
    overlaps = best_anchor_iou(scale * objects, rpn.ANCHOR_SIZES, rpn.ASPECT_RATIOS, rpn.STRIDE)
    return np.asarray(objects[overlaps >= MIN_IOU])


def _checked(answer: list[torch.Tensor], image_id: str) -> np.ndarray:
    shapes = [tuple(boxes.shape) for boxes in answer]
    if len(shapes) != 1 or shapes[0][1:] != (4,):
        raise InputError(
            f"propose() returned shapes {shapes} for the one image {image_id}. "
            "Return a list with one (proposals, 4) tensor for each image."
        )
    return answer[0].float().cpu().numpy()


def _drawn(image: np.ndarray, boxes: np.ndarray, objects: np.ndarray) -> Image.Image:
    """Objects in white, the proposals that find one in green, and the others in orange."""
    height, width = image.shape[:2]
    scale = _GALLERY_SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = Image.fromarray(as_rgb(image)).resize(size)
    hits = (box_iou(boxes, objects) >= MIN_IOU).any(axis=1)
    pen = ImageDraw.Draw(picture)
    for group, colour, thickness in ((boxes[~hits], _MISS, 1), (boxes[hits], _HIT, 2), (objects, _OBJECT, 2)):
        for x0, y0, x1, y1 in (group * scale).tolist():
            pen.line([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], colour, thickness)
    return picture
