"""Runs a Proposer over a split, and scores its boxes against the split's objects."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.errors import InputError
from segrepro.evaluation.batches import stacked_features
from segrepro.files import replacing
from segrepro.hardware import Hardware
from segrepro.metrics.recall import MIN_IOU, box_iou, count_found
from segrepro.progress import track
from segrepro.protocols import Proposer
from segrepro.readers.dataset import Split
from segrepro.readers.io.prefetch import in_threads
from segrepro.scoring.protocol import evenly_spaced, protocol_of
from segrepro.store.features import FeatureCache
from segrepro.store.results import Evaluation

GALLERY_IMAGES = 8
GALLERY_BOXES = 10
_GALLERY_SIDE = 512
_OBJECT, _HIT, _MISS = "white", "#00c853", "#ff6d00"


def propose_split(
    proposer: Proposer, split: Split, hardware: Hardware, features: FeatureCache | None = None
) -> list[np.ndarray]:
    """Each image's (proposals, 4) float32 boxes, best first. A torch model is left in evaluation mode."""
    hardware.place(proposer)
    if isinstance(proposer, torch.nn.Module):
        proposer.eval()
    proposals = []
    images = track(in_threads(split.image, range(len(split))), "Proposing", len(split))
    with torch.no_grad(), hardware.autocast():
        for image, image_id in zip(images, split.ids, strict=True):
            batch = torch.tensor(image, device=hardware.device)[None].permute(0, 3, 1, 2)
            maps = [features.read(features.positions[image_id])] if features else []
            cached = {"features": stacked_features(maps, hardware.device)} if maps else {}
            proposals.append(_checked(proposer.propose(batch, **cached), image_id))
    return proposals


def evaluate_proposals(
    proposals: Sequence[np.ndarray], split: Split, options: EvaluationOptions, *, folder: Path | None = None
) -> Evaluation:
    """Count the objects that each image's top 1..n proposals find.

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
    found, totals = np.zeros((len(split), most), np.int64), np.zeros(len(split), np.int64)
    shown = evenly_spaced(len(split), GALLERY_IMAGES)
    for index, boxes in enumerate(track(proposals, "Scoring proposals", len(split))):
        _, objects = split.objects(index)
        found[index], totals[index] = count_found(boxes, objects, most), len(objects)
        if folder is not None and index in shown:
            with replacing(folder / "gallery" / f"{index}-proposals.png") as draft:
                _drawn(split.image(index), boxes[:GALLERY_BOXES], objects).save(draft, "PNG")
    protocol = protocol_of(split, options).model_copy(update={"fingerprint": split.fingerprint})
    arrays = {"proposals/found": found, "proposals/objects": totals}
    return Evaluation(split.ids, split.dataset.classes, protocol, {}, arrays)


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
    picture = Image.fromarray(image[..., :3]).resize(size)
    hits = (box_iou(boxes, objects) >= MIN_IOU).any(axis=1)
    pen = ImageDraw.Draw(picture)
    for group, colour, thickness in ((boxes[~hits], _MISS, 1), (boxes[hits], _HIT, 2), (objects, _OBJECT, 2)):
        for x0, y0, x1, y1 in (group * scale).tolist():
            pen.line([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], colour, thickness)
    return picture
