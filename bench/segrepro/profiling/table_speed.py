"""The GFLOPs and speed that a table shows beside a run's scores."""

import math
from typing import Any

from segrepro.catalog.papers import Timing
from segrepro.errors import SegreproError
from segrepro.hardware import Hardware
from segrepro.profiling.conditions import Conditions
from segrepro.profiling.measure import Subject, profile_model
from segrepro.profiling.rows import OK
from segrepro.protocols import Proposer, Segmenter
from segrepro.readers.dataset import Dataset, Split
from segrepro.scoring.protocol import evenly_spaced

_SAMPLED_IMAGES = 9
_SECONDS = 1.0


def forward_speed(
    model: Any, name: str, dataset: Dataset, split: Split, timing: Timing, hardware: Hardware
) -> dict[str, Any]:
    """Measured as `segrepro profile` does, on the dataset's own images."""
    if not isinstance(model, Segmenter | Proposer):
        return {"reason": "it has no forward pass to time"}
    sizes = sorted(
        (split.image(n).shape[:2] for n in evenly_spaced(len(split), _SAMPLED_IMAGES)), key=math.prod
    )
    conditions = Conditions.model_validate(
        {
            "size": [timing.size or sizes[len(sizes) // 2]],
            "batch_size": timing.batch_size,
            "seconds": _SECONDS,
        }
        | {"measure": "forward", "device": str(hardware.device), "precision": hardware.precision}
    )
    [row] = profile_model(
        Subject(model, name, len(split.dataset.classes), split.modality), conditions, dataset
    )
    if row.status != OK:
        raise SegreproError(f"Timing {name} gave: {row.status}. Change [timing] in the study.")
    measured = row.model_dump(include={"gflops", "latency_ms", "size", "batch_size"})
    # From the median too, so that the two columns agree.
    return measured | {"images_per_second": 1000 * timing.batch_size / measured["latency_ms"]}
