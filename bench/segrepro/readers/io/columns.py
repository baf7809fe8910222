"""Tells a class table's columns apart by their headings, so that it may hold columns of its own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from segrepro.errors import InputError

NUMBER = re.compile(r"(-?\d{1,9})(?:\.0+)?", re.ASCII)

_NAMES = ("name", "classname", "labelname", "categoryname", "names", "class", "classes", "label", "category")
_ID = re.compile(r".*(id|idx|index|value)|class|label|number|pixel")
_COLOUR = re.compile(r".*(colou?r|hex|rgb)(code)?")
_HEX = re.compile(r"#([\da-f]{2})([\da-f]{2})([\da-f]{2})", re.IGNORECASE)
_TRIPLE = re.compile(r"[(\[]?(\d{1,9})[,\s]+(\d{1,9})[,\s]+(\d{1,9})[)\]]?", re.ASCII)


@dataclass(frozen=True)
class Columns:
    names: Sequence[str]
    ids: Sequence[int] | None
    colours: Sequence[Sequence[int]] | None


def by_heading(header: Sequence[str], rows: Sequence[Sequence[str]], where: str) -> Columns | None:
    """None where the headings do not settle what the rows mean."""
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    columns = {
        heading: [row[place] if place < len(row) else "" for row in rows]
        for place, heading in enumerate(headings)
    }
    numbers = {heading: values for heading, cells in columns.items() if (values := _numbers(cells))}
    name = next((heading for heading in _NAMES if heading in columns and heading not in numbers), None)
    if name is None or not all(columns[name]) or any(any(row[len(header) :]) for row in rows):
        return None
    ids = [heading for heading in columns if _ID.fullmatch(heading) and heading not in _NAMES]
    ids = [heading for heading in numbers if _ID.fullmatch(heading)] or ids
    if len(ids) > 1:
        both = " or ".join(f'"{header[headings.index(heading)]}"' for heading in ids[:2])
        raise InputError(f"{where}: the masks' ids could be {both}. Keep only the column that they hold.")
    channels = [heading for heading in numbers if heading in ("r", "g", "b", "red", "green", "blue")]
    colours = next(
        (found for key in columns if _COLOUR.fullmatch(key) and (found := _rgb(columns[key]))), None
    )
    if channels:
        if [channel[0] for channel in channels] != ["r", "g", "b"]:
            return None
        colours = list(zip(*(numbers[channel] for channel in channels), strict=True))
    if ids:
        return Columns(columns[name], numbers[ids[0]], colours) if ids[0] in numbers else None
    # Numbers under any other heading may yet be the ids.
    others = (cell for key in columns.keys() - {name, *channels} for cell in columns[key])
    return None if any(map(NUMBER.fullmatch, others)) else Columns(columns[name], None, colours)


def _numbers(cells: Sequence[str]) -> list[int] | None:
    matches = [NUMBER.fullmatch(cell) for cell in cells]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _rgb(cells: Sequence[str]) -> list[tuple[int, ...]] | None:
    for spelling, base in (_HEX, 16), (_TRIPLE, 10):
        matches = [spelling.fullmatch(cell) for cell in cells]
        if all(matches):
            return [tuple(int(part, base) for part in match.groups()) for match in matches if match]
    return None
