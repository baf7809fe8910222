"""Pairs images, truths and predictions by the part of the name that they share, never by position."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from segrepro.errors import InputError
from segrepro.readers.io.pairing import LOSSY_SUFFIXES, MASK_SUFFIXES, normalised

SHARED = "{}"
"""In a pattern, the part of the name that both files have. `*` stands for anything."""

_WORD_EDGE = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=[\W_])(?=[^\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|^|$")
_MASK_ENDING = re.compile(r"[_. -](masks?|labels?|gt|seg|segmentation|L)$", re.IGNORECASE)
_SPLIT_WORD = re.compile("train|val|test")
_SAMPLED_NAMES = 200
_SAMPLED_PHOTOS = 8
_MOST_AFFIXES = 8
_MOST_NAMES = 0.9


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, str]
    """The second name of each first name that has one."""
    patterns: tuple[str, str] = SHARED, SHARED


def pair(
    first: Collection[str],
    second: Collection[str],
    patterns: tuple[str | None, str | None] = (None, None),
    options: Sequence[str] = ("{}", "{}"),
) -> Pairing:
    """Pair relative stems. A side without a pattern is given the prefix and suffix that pair the most.

    Subfolders must agree, unless one side has none. Where two patterns pair a name differently, the error
    offers both, spelt by that side's entry of `options`, such as `--truth-names "{}"`.
    """
    given = [pattern and _checked(pattern) for pattern in patterns]
    same = {name: name for name in first if name in second} if not any(given) else {}
    if same and len(same) == min(len(first), len(second)):
        return Pairing(same)
    flat = not all(any("/" in name for name in side) for side in (first, second))
    firsts, seconds = (
        {pattern: _shared_parts(side, pattern, flat) for pattern in ([own] if own else _affixes(side))}
        for side, own in zip((first, second), given, strict=True)
    )
    found = [Pairing(same, (given[0] or SHARED, given[1] or SHARED))]
    for both in product(firsts, seconds):
        ones, others = firsts[both[0]], seconds[both[1]]
        usual = len(ones) >= _MOST_NAMES * len(first) or len(others) >= _MOST_NAMES * len(second)
        if any(given) or SHARED in both or (usual and not same and _may_mark_kinds(both)):
            found.append(Pairing({ones[part]: others[part] for part in ones.keys() & others.keys()}, both))
    best = max(found, key=lambda each: (len(each.pairs), -len("".join(each.patterns))))
    for rival in (each for each in found if 2 * len(each.pairs) >= len(best.pairs) > 0):
        _refuse_rival(best, rival, options)
    return Pairing(dict(sorted(best.pairs.items())), best.patterns)


def renamed(name: str, pattern: str, other: str) -> str | None:
    """A name of one pattern as the other would spell it, if it fits."""
    folder, slash, stem = name.rpartition("/")
    fit = _compiled(pattern).fullmatch(stem)
    return fit and folder + slash + other.replace(SHARED, fit[1])


def fitting(files: Iterable[tuple[str, Path]], pattern: str) -> list[tuple[str, Path]]:
    fits = _compiled(_checked(pattern)).fullmatch
    return [(stem, path) for stem, path in files if fits(stem.rpartition("/")[2])]


def masks_among_photos(
    files: Iterable[tuple[str, Path]], is_photo: Callable[[Path], bool] | None = None
) -> list[tuple[str, Path]]:
    """The files of a folder, less any photos that lie beside their masks: X.jpg by X.png or X_mask.png.

    Where there may be no photos, `is_photo` tells whether X.png is one, and other lossless files stay.
    """
    files = list(files)
    stems = {stem for stem, _ in files}
    marked = [(stem, path) for stem, path in files if _MASK_ENDING.search(stem)]
    exact = [(stem, path) for stem, path in files if path.suffix.lower() not in LOSSY_SUFFIXES]
    if twins := stems & {_MASK_ENDING.sub("", stem) for stem, _ in marked}:
        if not is_photo:
            return marked
        doubtful = sorted(path for stem, path in exact if stem in twins)
        photos = twins if any(map(is_photo, doubtful[:: len(doubtful) // _SAMPLED_PHOTOS + 1])) else ()
        return [(stem, path) for stem, path in dict.fromkeys(marked + exact) if stem not in photos]
    lossy = {stem for stem, path in files if path.suffix.lower() in LOSSY_SUFFIXES}
    return exact if lossy and pair(lossy, dict(exact)).pairs else files


def _checked(pattern: str) -> str:
    if pattern.count(SHARED) != 1 or "/" in pattern:
        raise InputError(
            f'The pattern "{pattern}" needs one {{}} for the part of the name that is shared, and no folder. '
            'Write it like "{}_mask" or "gt_{}_*".'
        )
    stem, dot, extension = normalised(pattern).rpartition(".")
    return stem if dot + extension.lower() in MASK_SUFFIXES - {".jpg"} else stem + dot + extension


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*?").replace(re.escape(SHARED), "(.+)"))


def _shared_parts(names: Iterable[str], pattern: str, flat: bool) -> dict[str, str]:
    """The names that fit a pattern, by their shared part. Two with the same part pair with nothing."""
    fits, parts = _compiled(pattern).fullmatch, []
    for name in names:
        folder, _, stem = name.rpartition("/")
        if fit := fits(stem):
            parts.append((fit[1] if flat else f"{folder}/{fit[1]}", name))
    uses = Counter(part for part, _ in parts)
    return {part: name for part, name in parts if uses[part] == 1}


def _affixes(names: Collection[str]) -> list[str]:
    """The patterns of whole words with which a good share of the names start and end."""
    stems = [name.rpartition("/")[2] for name in sorted(names)[:: len(names) // _SAMPLED_NAMES | 1]]
    cuts = [(stem, edge.start()) for stem in stems for edge in _WORD_EDGE.finditer(stem)]
    starts, ends = (
        [affix for affix, count in Counter(side).most_common(_MOST_AFFIXES) if 8 * count >= len(stems)]
        for side in (
            [stem[:cut] for stem, cut in cuts if stem[cut : cut + 1].isalnum()],
            [stem[cut:] for stem, cut in reversed(cuts) if stem[cut - 1 : cut].isalnum()],
        )
    )
    return list(dict.fromkeys(start + SHARED + end for start in ["", *starts] for end in ["", *ends]))


def _may_mark_kinds(patterns: Sequence[str]) -> bool:
    """Whether two patterns may tell a photo from its mask, and not one frame or one split from another."""
    words = [re.findall(r"[^\W\d_]+", pattern.lower()) for pattern in patterns]
    splits = [set(_SPLIT_WORD.findall(" ".join(own))) for own in words]
    numbers = [set(re.findall(r"(?<![^\W_])\d+(?![^\W_])", pattern)) for pattern in patterns]
    return words[0] != words[1] and not any(all(each) and each[0] != each[1] for each in (splits, numbers))


def _refuse_rival(best: Pairing, rival: Pairing, options: Sequence[str]) -> None:
    for side in (1, 0):
        if best.patterns[1 - side] != rival.patterns[1 - side]:
            continue
        ours, theirs = (
            {names[1 - side]: names[side] for names in each.pairs.items()} for each in (best, rival)
        )
        # 1_flip_mask is no rival to 1_mask where it has a photo of its own, 1_flip.
        spare = {*theirs.values()} - {*ours.values()}
        if name := min((name for name in ours if theirs.get(name) in spare), default=None):
            choices = " or ".join(
                options[side].replace(SHARED, each.patterns[side]) for each in (best, rival)
            )
            raise InputError(f"{name} could pair with {ours[name]} or {theirs[name]}. Say which: {choices}.")
