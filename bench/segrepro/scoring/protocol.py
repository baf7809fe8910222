"""Which images an evaluation scores, and the conditions that are recorded with it."""

from segrepro.catalog.definitions import EvaluationOptions
from segrepro.readers.split import Split
from segrepro.store.results import Protocol


def evenly_spaced(total: int, most: int | None) -> list[int]:
    """Up to `most` positions, each in the middle of an equal part of `total`."""
    count = total if most is None else min(most, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def sampled(split: Split, options: EvaluationOptions) -> Split:
    """The images that `max_images` keeps."""
    positions = evenly_spaced(len(split), options.max_images)
    return split if len(positions) == len(split) else split.take(positions)


def protocol_of(split: Split, options: EvaluationOptions) -> Protocol:
    """The protocol of a split that is already sampled, less the fingerprint of its truth."""
    return Protocol(
        dataset=split.dataset.name,
        split=split.name,
        classes=len(split.dataset.classes),
        average=options.average or split.dataset.definition.average,
        images=len(split),
        partial=split.partial,
        excluded=split.dataset.excluded,
        duplicates=len(split.also_in_train.intersection(split.ids)),
        options=options.model_dump(mode="json", exclude_defaults=True),
    )
