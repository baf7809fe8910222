"""Hashes of files and of images, remembered so that unchanged data is read once."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from segrepro.files import digest, file_digest, write_text
from segrepro.progress import track
from segrepro.readers.io.prefetch import in_threads

_FILES_PER_TASK = 16
_SETTLED_NS = 50_000_000
"""File times are coarse, so a file this young could change again and keep its stamp."""


class Hashes:
    """The hashes of one dataset's files. The memo in `cache` only ever saves time."""

    def __init__(self, root: Path, cache: Path | None) -> None:
        self._memo = cache and cache / f"hashes-{digest(str(root.resolve()))}.json"
        self._known: dict[str, str] = {}

    def of(self, paths: Iterable[Path]) -> dict[str, str]:
        """Each file's hash, by its path as a string."""
        return self.named({str(path): path for path in paths}, lambda name: file_digest(Path(name)))

    def named(self, files: Mapping[str, Path], compute: Callable[[str], str]) -> dict[str, str]:
        """`compute(name)` for each name, unless its file is unchanged since that was last computed."""
        self._known = self._known or self._remembered()
        stamps, hashes, young = {}, {}, set()
        now = time.time_ns()
        for name, path in files.items():
            status = path.stat()
            stamps[name] = stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
            if (known := self._known.get(name, "")).startswith(stamp):
                hashes[name] = known[len(stamp) :]
            elif abs(now - status.st_ctime_ns) < _SETTLED_NS:
                young.add(name)
        fresh = _hashed([name for name in stamps if name not in hashes], compute)
        if fresh.keys() - young:
            settled = {name: stamps[name] + value for name, value in fresh.items() if name not in young}
            self._known = self._remembered() | self._known | settled
            self._remember()
        return hashes | fresh

    def _remembered(self) -> dict[str, str]:
        if self._memo:
            with suppress(OSError, ValueError):
                check, _, body = self._memo.read_text(encoding="utf-8").partition("\n")
                if check == digest(body):
                    return json.loads(body)
        return {}

    def _remember(self) -> None:
        if self._memo:
            body = json.dumps(self._known)
            with suppress(OSError):
                write_text(self._memo, f"{digest(body)}\n{body}")


def pixel_digest(image: np.ndarray) -> str:
    hashed = hashlib.sha256(f"{image.shape} {image.dtype}".encode())
    hashed.update(np.ascontiguousarray(image).data)
    return hashed.hexdigest()[:16]


def _hashed(names: list[str], compute: Callable[[str], str]) -> dict[str, str]:
    tasks = [names[start : start + _FILES_PER_TASK] for start in range(0, len(names), _FILES_PER_TASK)]
    done = (value for task in in_threads(lambda task: [*map(compute, task)], tasks) for value in task)
    return dict(zip(names, track(done, "Fingerprinting the data", len(names)), strict=True)) if names else {}
