"""Class lists, label maps and split lists, as people and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.protocols import MAX_CLASSES, VOID
from segrepro.readers.io.columns import NUMBER, by_heading
from segrepro.readers.io.decode import Colour
from segrepro.readers.io.lookup import default_void
from segrepro.readers.io.pairing import MASK_SUFFIXES, normalised, some
from segrepro.readers.io.palette import VOID_COLOUR

MAX_FILE_ID = 2**24

_VOID_NAMES = frozenset({"void", "ignore", "ignored", "unlabeled", "unlabelled"})
_HEADINGS = frozenset(
    {"class", "classes", "classname", "label", "labels", "name", "names", "category", "categories"}
    | {"classid", "id", "idx", "index", "number", "pixel", "value"}
)
_CHANNELS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_ID_HEADING = re.compile(r"(image|file)?[ _]?(id|name|path)?s?", re.IGNORECASE)
_NUMBERED = re.compile(r"(-?\d{1,9})(?:\s*[:=]\s*|\.?\s+)(\S.*)", re.ASCII)
_NAMED = re.compile(r"(\S.*?)\s*([:=\s])\s*(-?\d{1,9})", re.ASCII)
_JSON_OR_YAML = re.compile(r"""[\[{]\s*(["'{].*|\d+\s*:.*)?|(names|classes|labels):\s*([\[{].*)?""")
_MOST_TITLE_LINES = 3
_RGB = r"(\d{1,9})\s*,\s*(\d{1,9})\s*,\s*(\d{1,9})"
_COLOURED = re.compile(rf"(.+?)\s*:\s*(?:{_RGB}\s*(?::.*)?|:[^:]*:[^:]*)")
_EXTENSION = "|".join(re.escape(suffix) for suffix in sorted(MASK_SUFFIXES | {".mat"}))
_FIRST_FILE = re.compile(rf"(.+?)(?:{_EXTENSION})(?:[\s,;].*)?", re.IGNORECASE)

Line = tuple[int, str]


@dataclass(frozen=True)
class ClassList:
    names: tuple[str, ...]
    file_ids: dict[int, int]
    """The class index, or VOID, of each id that the list gives. An unnumbered list counts from 0."""
    colours: dict[Colour, int] | None = None
    """The id of each colour, in a label map."""


@dataclass(frozen=True)
class _Entry:
    name: str
    file_id: int | None = None
    colour: Colour | None = None


def read_class_list(path: Path) -> ClassList:
    """One class a line: a name, an id and a name, or a name and a colour (`road:128,64,128`)."""
    written = _written(path)
    lines = _trimmed(written)
    if not lines:
        raise InputError(f"{path} names no classes. Write one class a line.")
    if any(_JSON_OR_YAML.fullmatch(text) for _, text in lines):
        raise InputError(f"{path} looks like JSON or YAML. Write one class a line, as in road or 7,road.")
    entries = (
        _headed(written, path)
        or _label_map(lines, path)
        or _table(lines, path)
        or _numbered(lines)
        or _named(lines, path)
        or _names(lines, path)
    )
    return _class_list(entries, path)


def read_split_list(path: Path) -> tuple[str, ...]:
    """One image a line, as a relative stem. An extension, and a mask's path after it, are dropped."""
    ids = [_image_id(text) for _, text in _trimmed(_written(path))]
    if ids and _ID_HEADING.fullmatch(re.split("[,;]", ids[0])[0]):
        del ids[0]
    _refuse_repeats(ids, "image", path)
    return tuple(ids)


def names_void(name: str) -> bool:
    return name.strip("_").lower() in _VOID_NAMES


def _written(path: Path) -> list[Line]:
    """The numbered lines, less comments and blank lines."""
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.")
    lines = list(enumerate(normalised(text).split("\n"), 1))
    return [
        line
        for line, (_, content) in zip(lines, _trimmed(lines), strict=True)
        if content.strip('",;\t ') and not content.startswith(("#", '"# ', "sep="))
    ]


def _trimmed(lines: Sequence[Line]) -> list[Line]:
    """Less padding and a spreadsheet's empty cells."""
    return [(number, text.strip().strip("\ufeff,;\t ")) for number, text in lines]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"').strip() if quoted else text


def _image_id(text: str) -> str:
    first = re.split(r'\t|(?<=")[,; ]', text, maxsplit=1)[0].strip()
    first = _unquoted(first).replace("\\", "/").removeprefix("./").lstrip("/")
    named = _FIRST_FILE.fullmatch(first)
    return named[1] if named else first


def _colour(values: Iterable[str | int], path: Path, number: int) -> Colour:
    red, green, blue = map(int, values)
    if not all(0 <= value <= 255 for value in (red, green, blue)):
        raise InputError(f"{path}, line {number}: {red},{green},{blue} is not a colour. Use 0 to 255.")
    return red, green, blue


def _label_map(lines: Sequence[Line], path: Path) -> list[_Entry]:
    matches = [_COLOURED.fullmatch(_unquoted(text)) for _, text in lines]
    if not any(matches) and not any(text.endswith("::") for _, text in lines):
        return []
    entries = []
    for (number, text), match in zip(lines, matches, strict=True):
        if not match:
            raise InputError(f'{path}, line {number}: write "{text}" as name:R,G,B, like the other lines.')
        colour = _colour(match.groups()[1:], path, number) if match[2] else None
        entries.append(_Entry(match[1], colour=colour))
    return entries


def _headed(lines: Sequence[Line], path: Path) -> list[_Entry]:
    for delimiter in "\t;,":
        rows = [_cells(text, delimiter, path, number) for number, text in lines]
        wide = (place for place, row in enumerate(rows[: _MOST_TITLE_LINES + 1]) if sum(map(bool, row)) > 1)
        if (first := next(wide, None)) is None or first + 1 == len(rows):
            continue
        columns = by_heading(rows[first], rows[first + 1 :], f"{path}, line {lines[first][0]}")
        # Without ids or colours, a line above the header may as well be class 0.
        if columns and (columns.ids or columns.colours or not first):
            return [
                _Entry(
                    columns.names[place],
                    columns.ids[place] if columns.ids else None,
                    _colour(columns.colours[place], path, number) if columns.colours else None,
                )
                for place, (number, _) in enumerate(lines[first + 1 :])
            ]
    return []


def _table(lines: Sequence[Line], path: Path) -> list[_Entry]:
    for delimiter in "\t;,":
        rows = [_row(text, delimiter, path, number) for number, text in lines]
        first = next((place for place, row in enumerate(rows) if row), None)
        if first is None:
            continue
        # Only a header, and any title above it, may precede the rows.
        header = _words(lines[first - 1][1]) if first else []
        start = first if _HEADINGS.intersection(header) else max(first - 1, 0)
        for (number, text), row in zip(lines[start:], rows[start:], strict=True):
            if not row:
                raise InputError(f'{path}, line {number}: give "{text}" the columns of the other lines.')
        if [_CHANNELS[word] for word in header if word in _CHANNELS] not in ([], [0, 1, 2]):
            raise InputError(f"{path}, line {lines[first - 1][0]}: put the colours in the order R, G, B.")
        return [row for row in rows if row]
    return []


def _cells(text: str, delimiter: str, path: Path, number: int) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}. Write one class a line.") from error


def _row(text: str, delimiter: str, path: Path, number: int) -> _Entry | None:
    cells = [cell for cell in _cells(text, delimiter, path, number) if cell]
    numbers = [NUMBER.fullmatch(cell) for cell in cells]
    values = [int(match[1]) for match in numbers if match]
    shape = "".join("n" if match else "t" for match in numbers)
    if shape in ("nt", "nn", "tn"):
        return _Entry(cells[shape != "tn"], values[0])
    if shape in ("tnnn", "nnnt"):
        return _Entry(cells[shape.index("t")], colour=_colour(values, path, number))
    if shape in ("ntnnn", "tnnnn"):
        return _Entry(cells[shape.index("t")], values[0], _colour(values[1:], path, number))
    if len(cells) > 2 and values:
        raise InputError(
            f'{path}, line {number}: cannot tell the columns of "{text}" apart. '
            "Keep id,name or name,R,G,B, or add a header row that calls them id and name. "
            "Put quotes around a name that holds a comma."
        )
    return None


def _numbered(lines: Sequence[Line]) -> list[_Entry]:
    matches = [_NUMBERED.fullmatch(_unquoted(text)) for _, text in lines]
    if not all(matches):
        return []
    return [_Entry(_unquoted(match[2]), int(match[1])) for match in matches if match]


def _named(lines: Sequence[Line], path: Path) -> list[_Entry]:
    """`road: 7` or `road=7`. After a mere space, a number may be part of the name, as in `grade 2`."""
    matches = [match for _, text in lines if (match := _NAMED.fullmatch(_unquoted(text)))]
    if len(matches) < len(lines) or len({match[1] for match in matches}) < len(lines):
        return []
    ids = [int(match[3]) for match in matches]
    if all(match[2] in ":=" for match in matches):
        return [_Entry(_unquoted(match[1]), own) for match, own in zip(matches, ids, strict=True)]
    if min(ids) <= 1 and ids != list(range(len(ids))):
        raise InputError(
            f'{path}, line {lines[0][0]}: the number in "{lines[0][1]}" may be an id or part of the name. '
            "Put each id first, as in 0,background."
        )
    return []


def _names(lines: Sequence[Line], path: Path) -> list[_Entry]:
    names = [_unquoted(text) for _, text in lines]
    if len(names) == 1:
        names = [_unquoted(name.strip()) for name in re.split("[,;\t]", lines[0][1]) if name.strip()]
    words = set(_words(lines[0][1]))
    if {"id", "name"} <= words or (words & _HEADINGS and words <= _HEADINGS | _CHANNELS.keys()):
        raise InputError(
            f'{path}, line {lines[0][0]}: "{lines[0][1]}" may be a heading or class 0. '
            "Delete the line, or number the classes, as in 0,background."
        )
    # labelme's labels.txt opens with its void.
    return [_Entry(name) for name in names if name != "__ignore__"]


def _class_list(entries: Sequence[_Entry], path: Path) -> ClassList:
    if len(entries) > MAX_CLASSES:
        raise InputError(f"{path} names {len(entries):,} classes, and the limit is {MAX_CLASSES:,}.")
    ids = [place if entry.file_id is None else entry.file_id for place, entry in enumerate(entries)]
    _refuse_repeats(ids, "id", path)
    _refuse_repeats([entry.name for entry in entries], "class", path)
    _refuse_repeats([",".join(map(str, entry.colour)) for entry in entries if entry.colour], "colour", path)
    names: list[str] = []
    file_ids = {}
    for file_id, entry in sorted(zip(ids, entries, strict=True), key=lambda item: item[0]):
        if not -1 <= file_id <= MAX_FILE_ID:
            raise InputError(f"{path}: the id {file_id} is outside -1 to {MAX_FILE_ID:,}. Renumber it.")
        marked_void = entry.file_id == default_void(len(entries) - 1) or entry.colour == VOID_COLOUR
        if file_id < 0 or (names_void(entry.name) and marked_void):
            file_ids[file_id] = VOID
        else:
            file_ids[file_id] = len(names)
            names.append(entry.name)
    if not names:
        raise InputError(f"{path} names no classes. Write one class a line.")
    colours = {entry.colour: file_id for file_id, entry in zip(ids, entries, strict=True) if entry.colour}
    return ClassList(tuple(names), file_ids, colours or None)


def _refuse_repeats(values: Sequence[object], kind: str, path: Path) -> None:
    repeated = [f'"{value}"' for value, count in Counter(values).items() if count > 1]
    if repeated:
        raise InputError(f"{path} lists the {kind} {some(repeated)} more than once. Keep one line for each.")
