"""A shard is the part of an evaluation that one process made. Merged, shards are the whole of it.

A shard carries its files as arrays and writes none, so the ranks need share nothing but their results.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from segrepro.errors import SegreproError
from segrepro.evaluation import label_sweep
from segrepro.evaluation.exhibits import write_files
from segrepro.scoring.fingerprint import fingerprinted
from segrepro.store.results import Evaluation

_POSITIONS, _FOLDER, _FILE = "shard/positions", "shard/folder", "shard/file/"
_SUMMED = ("confusion", "sweep/counts")


def shard_arrays(
    positions: Sequence[int], files: Mapping[str, bytes], folder: Path | None
) -> dict[str, np.ndarray]:
    arrays = {_FILE + name: np.frombuffer(content, np.uint8) for name, content in files.items()}
    place = {} if folder is None else {_FOLDER: np.array(str(folder.absolute()))}
    return arrays | place | {_POSITIONS: np.array(positions, np.int64)}


def merge(shards: Sequence[Evaluation]) -> Evaluation:
    """The whole evaluation, from its shards in any order. Writes its files in the first folder given."""
    first = shards[0]
    if len(shards) == 1 and _POSITIONS not in first.arrays:
        return first
    order = _order(shards)
    filled = [shard for shard in shards if shard.ids]
    ids = [image_id for shard in filled for image_id in shard.ids]
    ids = [ids[index] for index in order]
    counts = {
        name: np.concatenate([shard.counts[name] for shard in filled])[order] for name in filled[0].counts
    }
    arrays = {}
    for name in filled[0].arrays:
        if name in _SUMMED:
            arrays[name] = sum((shard.arrays[name] for shard in filled[1:]), start=filled[0].arrays[name])
        elif not name.startswith("shard/"):
            arrays[name] = np.concatenate([shard.arrays[name] for shard in filled])[order]
    if "sweep/counts" in arrays:
        arrays |= label_sweep.axes(ids, counts["plain"])
    if folder := next((str(shard.arrays[_FOLDER]) for shard in shards if _FOLDER in shard.arrays), None):
        carried = (item for shard in filled for item in shard.arrays.items() if item[0].startswith(_FILE))
        write_files({name.removeprefix(_FILE): content.tobytes() for name, content in carried}, Path(folder))
    protocol = fingerprinted(first.protocol, ids, counts.get("plain"))
    return Evaluation(tuple(ids), first.classes, protocol, counts, arrays)


def _order(shards: Sequence[Evaluation]) -> np.ndarray:
    protocol = shards[0].protocol
    if any(shard.protocol != protocol or _POSITIONS not in shard.arrays for shard in shards):
        raise SegreproError("These are not shards of one evaluation, so they cannot be merged.")
    positions = np.concatenate([shard.arrays[_POSITIONS] for shard in shards])
    if not np.array_equal(np.sort(positions), np.arange(protocol.images)):
        raise SegreproError(
            f"The shards hold {len(positions)} results for {len(set(positions.tolist()))} of "
            f"{protocol.images} images. Each image must be scored exactly once."
        )
    return np.argsort(positions)
