"""Refuses to score a model on images that it was trained on, under whatever names they now have."""

from segrepro.errors import InputError
from segrepro.progress import say
from segrepro.readers.io.pairing import some
from segrepro.readers.split import Split


def refuse_training_images(model: object, split: Split) -> None:
    """A published benchmark's own duplicates are counted in its protocol instead."""
    trained_on = getattr(model, "trained_on", None)
    if not trained_on or split.generated:
        return
    pairs = zip(split.ids, split.image_digests, strict=True)
    seen = [image for image, digest in pairs if digest in trained_on and image not in split.also_in_train]
    if seen and split.name == "train":
        say(f"The model was trained on {len(seen):,} of these images, so this score is no test of it.")
    elif seen:
        raise InputError(
            f"The model was trained on {len(seen):,} of the {len(split):,} images in the {split.name} "
            f"split of {split.dataset.name} ({some(seen)}), so its score would be inflated. "
            "Take them out of that split, or train it again without them."
        )
