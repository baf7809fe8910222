"""Finds files, and names each by its path under a folder less its extension."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

from segrepro.errors import InputError
from segrepro.outputs import outputs_in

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


def is_picture(path: Path | None) -> TypeGuard[Path]:
    """Whether a path names one picture, and not a container such as an HDF5 file."""
    return path is not None and path.suffix.lower() in IMAGE_SUFFIXES


def normalised(name: str) -> str:
    """One spelling of accents: macOS stores them decomposed, and people type them composed."""
    return unicodedata.normalize("NFC", name)


def find_images(folder: Path) -> dict[str, Path]:
    return find_files(folder, IMAGE_SUFFIXES)


def find_masks(folder: Path) -> dict[str, Path]:
    return find_files(folder, MASK_SUFFIXES)


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files at any depth, by relative stem (`city/frame1`), sorted. Two with one stem are refused."""
    found, duplicates = by_stem(walk(folder, suffixes))
    if duplicates:
        raise InputError(first_few(duplicates))
    return found


def by_stem(files: Iterable[tuple[str, Path]]) -> tuple[dict[str, Path], list[str]]:
    """The files sorted by stem, and a message for each that repeats a stem."""
    found: dict[str, Path] = {}
    duplicates = []
    for stem, path in files:
        if found.setdefault(stem, path) is not path:
            both = " and ".join(sorted([str(found[stem]), str(path)]))
            duplicates.append(f"{both} name the same image. Keep one.")
    return {stem: found[stem] for stem in sorted(found)}, sorted(duplicates)


def walk(folder: Path, suffixes: Collection[str]) -> Iterator[tuple[str, Path]]:
    """Each file's relative stem and path. It follows links, even broken ones, and skips our own outputs."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check the path.")
    pending: list[tuple[Path, str, tuple[Path, ...]]] = [(folder, "", ())]
    while pending:
        current, prefix, above = pending.pop()
        real = current.resolve()
        if real in above:
            continue
        with os.scandir(current) as entries:
            folders = {entry.name for entry in entries if entry.is_dir()}
        ours = outputs_in(current)
        # Listing twice is quicker than joining paths: `iterdir` makes its own without parsing them.
        for path in current.iterdir():
            if is_litter(name := path.name) or name in ours:
                continue
            stem, dot, extension = name.rpartition(".")
            if name in folders:
                pending.append((path, f"{prefix}{name}/", (*above, real)))
            elif dot + extension.lower() in suffixes:
                yield normalised(prefix + stem), path


def some(items: Collection[object], most: int = 3) -> str:
    """The first few of `items`, for a message."""
    shown = ", ".join(map(str, list(items)[:most]))
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def first_few(faults: Sequence[str], most: int = 5) -> str:
    """One message for several faults, a line each."""
    return "\n".join([*faults[:most], *([f"And {len(faults) - most:,} more."] if len(faults) > most else [])])
