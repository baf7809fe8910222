"""Finds the images of a dataset that are the same photo, whatever they are called."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from segrepro.readers.reader import Reader

Sample = tuple[str, str]
"""A split's name and an image's id."""

_TAIL_BYTES = 256


def identical_images(
    reader: Reader, ids: Mapping[str, Sequence[str]], *, decode: bool = True
) -> list[list[Sample]]:
    """The groups of two or more samples, among each split's `ids`, that have the same pixels.

    Metadata is at the start of a file, so JPEGs that end differently need no decoding to be told apart.
    The same test spares decoding a benchmark, whose files one program wrote, and any dataset unless `decode`.
    """
    photos = {(split, each): reader.photo_path(split, each) for split in ids for each in ids[split]}
    all_jpeg = all(path and path.suffix.lower() in (".jpg", ".jpeg") for path in photos.values())
    if all_jpeg or reader.published or reader.generated or not decode:
        by_id = reader.generated or not decode
        keys = {each: _tail(path) if path else by_id and each[1] for each, path in photos.items()}
        counts = Counter(keys.values())
        ids = {split: [each for each in ids[split] if counts[keys[split, each]] > 1] for split in ids}
    groups = defaultdict(list)
    for split, candidates in ids.items():
        for image_id, digest in zip(candidates, reader.image_digests(split, candidates), strict=True):
            groups[digest].append((split, image_id))
    return [group for group in groups.values() if len(group) > 1]


def _tail(path: Path) -> bytes | Path:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return file.read()
    return path
