"""Finds files, and pairs them by their path under a folder less its extension, never by position."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
)
LOSSY_SUFFIXES = frozenset({".jpg", ".jpeg", ".webp"})
MASK_SUFFIXES = IMAGE_SUFFIXES | {".npy"}
"""Lossy files are found too, so that the decoder refuses them by name."""

_LITTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})


def is_litter(name: str) -> bool:
    """Whether an operating system or a notebook left this file or folder behind."""
    return name.startswith(".") or name.lower() in _LITTER


def normalised(name: str) -> str:
    """One spelling of accents: macOS stores them decomposed, and people type them composed."""
    return unicodedata.normalize("NFC", name)


def find_images(folder: Path) -> dict[str, Path]:
    return find_files(folder, IMAGE_SUFFIXES)


def find_masks(folder: Path) -> dict[str, Path]:
    return find_files(folder, MASK_SUFFIXES)


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files at any depth, by relative stem (`city/frame1`), sorted. Two with one stem are refused."""
    return by_stem(walk(folder, suffixes))


def by_stem(files: Iterator[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    duplicates = []
    for stem, path in files:
        if found.setdefault(stem, path) is not path:
            duplicates.append(" and ".join(sorted([str(found[stem]), str(path)])))
    if duplicates:
        raise InputError(f"These files name the same image: {some(sorted(duplicates))}. Keep one of each.")
    return dict(sorted(found.items()))


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Each file's relative stem and path. Links are followed, and a broken one counts as a file."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    pending: list[tuple[Path, str, tuple[Path, ...]]] = [(folder, "", ())]
    while pending:
        current, prefix, above = pending.pop()
        real = current.resolve()
        if real in above:
            continue
        with os.scandir(current) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                stem, dot, extension = entry.name.rpartition(".")
                if entry.is_dir():
                    pending.append((current / entry.name, f"{prefix}{entry.name}/", (*above, real)))
                elif dot + extension.lower() in suffixes:
                    yield normalised(prefix + stem), current / entry.name


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, tuple[Path, Path]]
    only_first: list[Path]
    only_second: list[Path]


def pair(first: Mapping[str, Path], second: Mapping[str, Path]) -> Pairing:
    return Pairing(
        pairs={stem: (path, second[stem]) for stem, path in first.items() if stem in second},
        only_first=[path for stem, path in first.items() if stem not in second],
        only_second=[path for stem, path in second.items() if stem not in first],
    )


def some(items: Collection[object], most: int = 3) -> str:
    """The first few of `items`, for a message."""
    shown = ", ".join(map(str, list(items)[:most]))
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")
