"""Class lists, label maps and split lists, as people and spreadsheets write them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_json, read_text
from segrepro.protocols import MAX_CLASSES, VOID
from segrepro.readers.io.colours import Colour
from segrepro.readers.io.lookup import default_void
from segrepro.readers.io.pairing import MASK_SUFFIXES, normalised, some
from segrepro.readers.io.palette import VOID_COLOUR
from segrepro.sheets import DELIMITERS, Row, by_heading, read_rows

MAX_FILE_ID = 2**24

_NUMBER = r"-?[0-9]{1,9}(?:\.0+)?"
_RGB = r"#[0-9a-fA-F]{6}|\"?[(\[]?[0-9]{1,9}(?:[\s,;|]+[0-9]{1,9}){2}[)\]]?\"?"
_ID, _COLOUR, _NAME = f"(?P<id>{_NUMBER})", f"(?P<colour>{_RGB})", r"(?P<name>\S(?:.*?\S)??)"
_THEN = rf"\s*[{DELIMITERS}:=\uff1a]\s*"
_FORMS = {
    "7,road,128,64,128": _ID + _THEN + _NAME + _THEN + _COLOUR,
    "road,7,128,64,128": _NAME + _THEN + _ID + _THEN + _COLOUR,
    "road:128,64,128": rf"{_NAME}(?:{_THEN}{_COLOUR}(?:\s*:.*)?|::[^:]*:[^:]*)",
    "128 64 128 road": rf"{_COLOUR}(?:{_THEN}|\s+){_NAME}",
    "7,road": rf"{_ID}(?:{_THEN}|\s+[-–—]\s+|[.)]?\s+){_NAME}",
    "road,7": _NAME + _THEN + _ID,
}
"""The lines that a list without a header may have, by example. All its lines have the same form."""
_STRAY_NUMBER = re.compile(rf"(?:^|[{DELIMITERS}])\s*(?:-?\d[\d.E+]*|{_RGB})\s*(?:[{DELIMITERS}]|$)|::$")
_NEEDLESS_QUOTES = re.compile(rf'(?<![^{DELIMITERS} ])"([^"{DELIMITERS}]*)"(?![^{DELIMITERS}])')
_JSON_OR_YAML = re.compile(r"""[\[{]\s*(["'{].*|\d+\s*:.*)?|(names|classes|labels):\s*([\[{].*)?""")
_MOST_TITLE_LINES = 4

_NAME_HEADINGS = ("name", "classname", "labelname", "categoryname", "names", "class", "label", "category")
_ID_HEADING = re.compile(r".*(id|idx|index|value)|class|label|number|pixel")
_COLOUR_HEADING = re.compile(r".*(colou?r|hex|rgb)(code)?")
_TITLE_WORDS = frozenset({"classes", "labels", "names", "categories", "legend", "list", "dataset"})
_HEADING_WORDS = _TITLE_WORDS | {*_NAME_HEADINGS, "classid", "id", "idx", "index", "number", "pixel", "value"}
_VOID_NAMES = frozenset({"void", "ignore", "ignored", "unlabeled", "unlabelled"})
_FIRST_NAMES = _VOID_NAMES | {"background", "bg"}
_NEGATIONS = frozenset({"no", "not", "non", "other", "unknown"})
_PLURAL = re.compile(r"[^su]s$", re.IGNORECASE)

_IMAGE_HEADING = re.compile(r"(image|img|photo|file){0,2}(id|name|path)?s?")
_EXTENSION = "|".join(re.escape(suffix) for suffix in sorted(MASK_SUFFIXES | {".mat"}))
_FIRST_FILE = re.compile(rf"(.+?)(?:{_EXTENSION})(?:[\s,;|].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class ClassList:
    names: tuple[str, ...]
    file_ids: dict[int, int]
    """The class index, or VOID, of each id that the list gives. An unnumbered list counts from 0."""
    colours: dict[Colour, int] | None = None
    """The id of each colour, in a label map."""
    untested_title: Path | None = field(default=None, compare=False)
    """The file of an unnumbered list whose first line could yet be a title, which only masks can show."""

    def title_fault(self, highest_id: int) -> str | None:
        """A title takes id 0, and so leaves the last name with an id that no mask holds."""
        first, *others = self.names
        if not self.untested_title or highest_id != len(others) - 1:
            return None
        return (
            f'{self.untested_title}: "{first}" may be a heading or class 0, since no mask holds '
            f'{len(others)}, which would be the id of "{others[-1]}". {_title_fix(first)}'
        )


@dataclass(frozen=True)
class _Entry:
    name: str
    file_id: int | None = None
    colour: Colour | None = None


def read_class_list(path: Path) -> ClassList:
    """One class a line: under a header, in one of the known forms, or as a name alone."""
    if path.suffix.lower() == ".json":
        return _class_list(_id2label(path), path)
    rows = read_rows(normalised(read_text(path)), path)
    if any(_JSON_OR_YAML.fullmatch(row.text) for row in rows):
        raise InputError(f"{path} looks like JSON or YAML. Write one class a line, as in road or 7,road.")
    entries = (_under_header(rows) or _in_one_form(rows) or _names(rows)) if rows else []
    listed = _class_list(entries, path)
    bare = len(rows) == len(entries) > 2 and all(entry == _Entry(entry.name) for entry in entries)
    first, *others = listed.names
    # A sound dataset may lack its last class too, so masks count only against a line that stands out.
    suspect = bare and _stands_out(first, others) and not _FIRST_NAMES.intersection(_words(first))
    if suspect and not names_void(others[-1]):
        return replace(listed, untested_title=path)
    return listed


def read_split_list(path: Path) -> tuple[str, ...]:
    """One image a line, as a relative stem: from the column that a header names, or else the first."""
    rows = read_rows(normalised(read_text(path)), path)
    names = [_unquoted(re.split(r'\t|(?<=")[,; ]', row.text)[0].strip()) for row in rows]
    for place, row in enumerate(rows[:_MOST_TITLE_LINES]):
        header = ["".join(_words(cell)) for cell in row.cells]
        headings = [heading for heading in header if len(heading) > 1 and _IMAGE_HEADING.fullmatch(heading)]
        if headings and not (place and _FIRST_FILE.fullmatch(names[0])):
            # An `id` beside a file's name numbers the rows.
            column = min(headings, key=lambda heading: heading in ("id", "ids", "name"))
            if len(header) > 1 or not place:
                body = rows[place + 1 :]
                names = [by_heading(header, each)[column] for each in body] if header[1:] else names[1:]
                break
    paths = [name.replace("\\", "/").removeprefix("./").lstrip("/") for name in names]
    ids = [named[1] if (named := _FIRST_FILE.fullmatch(name)) else name for name in paths if name]
    _refuse_repeats(ids, "image", path)
    return tuple(ids)


def names_void(name: str) -> bool:
    return name.strip("_").lower() in _VOID_NAMES


def _id2label(path: Path) -> list[_Entry]:
    """Hugging Face's class list."""
    names = read_json(path)
    if not (
        isinstance(names, dict)
        and all(n.isdecimal() and isinstance(names[n], str) and names[n].strip() for n in names)
    ):
        raise InputError(f'{path} is JSON, but not ids and names such as {{"0": "sky", "1": "road"}}.')
    return [_Entry(" ".join(normalised(names[n]).split()), int(n)) for n in sorted(names, key=int)]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"').strip() if quoted else text


def _entry(row: Row, fields: Mapping[str, str | None]) -> _Entry:
    """The class of a row whose `name`, and any `id` and `colour`, have been picked out."""
    name, number, paint = fields["name"], fields.get("id"), fields.get("colour")
    if not name or not (number is None or re.fullmatch(_NUMBER, number)):
        raise InputError(f'{row.where}: "{row.text}" needs a name and a whole number as its id.')
    file_id = None if number is None else int(float(number))
    if not paint:
        return _Entry(name, file_id)
    paint = re.sub(r"\.0+\b", "", paint)
    valid = re.fullmatch(_RGB, paint)
    rgb = bytes.fromhex(paint[1:]) if valid and paint[0] == "#" else [*map(int, re.findall("[0-9]+", paint))]
    if not valid or max(rgb) > 255:
        raise InputError(f"{row.where}: {paint} is not a colour. Write R,G,B from 0 to 255, or #804080.")
    return _Entry(name, file_id, (rgb[0], rgb[1], rgb[2]))


def _under_header(rows: Sequence[Row]) -> list[_Entry]:
    """A table whose headings pick out the names, ids and colours, so that it may have other columns too."""
    wide = (place for place, row in enumerate(rows[:_MOST_TITLE_LINES]) if sum(map(bool, row.cells)) > 1)
    for place in wide:
        header, body = ["".join(_words(cell)) for cell in rows[place].cells], rows[place + 1 :]
        if not body or not set(header) & set(_NAME_HEADINGS) or _STRAY_NUMBER.search(rows[place].text):
            continue
        table = [by_heading(header, row) for row in body]
        numeric = [key for key in header if any(re.fullmatch(_NUMBER, cells[key]) for cells in table)]
        numbers = [key for key in numeric if all(re.fullmatch(_NUMBER, cells[key]) for cells in table)]
        name = next((key for key in _NAME_HEADINGS if key in header and key not in numbers), None)
        ids = [key for key in numeric if key != name and _ID_HEADING.fullmatch(key)]
        if len(ids) > 1:
            both = " or ".join(f'"{rows[place].cells[header.index(key)]}"' for key in ids[:2])
            raise InputError(f"{rows[place].where}: the masks' ids could be {both}. Keep only that column.")
        hues = [key for hue in ("red", "green", "blue") for key in (hue[0], hue) if key in header]
        paints = hues or [key for key in header if _COLOUR_HEADING.fullmatch(key)][:1]
        paints = (
            paints if hues or any(re.fullmatch(_RGB, cells[k]) for cells in table for k in paints) else []
        )
        # Without ids, other numbers may yet be the ids, and a line above the header may be class 0.
        if name and (ids or not ({*numeric} - {name, *paints} or (place and not paints))):
            fields = {"name": [name], "id": ids, "colour": paints}
            return [
                _entry(
                    row,
                    {part: ",".join(cells[key] for key in keys) for part, keys in fields.items() if keys},
                )
                for row, cells in zip(body, table, strict=True)
            ]
    return []


def _in_one_form(rows: Sequence[Row]) -> list[_Entry]:
    fits = {example: [_fields(form, row) for row in rows] for example, form in _FORMS.items()}
    example, found = max(fits.items(), key=lambda fit: sum(map(bool, fit[1])))
    first = next((place for place, fields in enumerate(found) if fields), 0)
    # A heading, and any title above it, may precede the classes.
    start = first if first and _HEADING_WORDS.intersection(_words(rows[first - 1].text)) else 0
    misfits = [row for row, fields in zip(rows[start:], found[start:], strict=True) if not fields]
    if not misfits:
        return [_entry(row, fields) for row, fields in zip(rows, found, strict=True) if fields]
    if start or len(misfits) < len(rows) / 2 or any(_stray_number(row.text) for row in rows):
        raise InputError(
            f'{misfits[0].where}: cannot tell the columns of "{misfits[0].text}" apart. Write every line as '
            f"{example if any(found) else '7,road or road:128,64,128'}, or add a header row that calls "
            "them id and name. Put quotes around a name that holds a comma."
        )
    return []


def _fields(form: str, row: Row) -> dict[str, str | None] | None:
    match = re.fullmatch(form, _NEEDLESS_QUOTES.sub(r"\1", _unquoted(row.text)))
    if not match or _stray_number(match["name"]) or not match["name"].strip(DELIMITERS):
        return None
    return match.groupdict() | {"name": _unquoted(match["name"])}


def _stray_number(text: str) -> bool:
    """Whether one of several cells is a number or a colour, so that the text is more than a name."""
    return (
        _unquoted(text) == text and not re.fullmatch(r"[-\d.E+]+", text) and bool(_STRAY_NUMBER.search(text))
    )


def _names(rows: Sequence[Row]) -> list[_Entry]:
    names = [_unquoted(row.text) for row in rows] if rows[1:] else [*filter(None, rows[0].cells)]
    stems, _, ends = zip(*(name.rpartition(" ") for name in names), strict=True)
    if (
        all(stems)
        and len(set(stems)) == len(names)
        and all(map(str.isdecimal, ends))
        and {"0", "1"} & {*ends}
    ):
        raise InputError(
            f'{rows[0].where}: the number in "{names[0]}" may be an id or part of the name. '
            "Put each id first, as in 0,background."
        )
    if _may_be_title(rows[0].text, names[1:]):
        raise InputError(
            f'{rows[0].where}: "{rows[0].text}" may be a heading or class 0. {_title_fix(names[0])}'
        )
    # labelme's labels.txt opens with its void.
    return [_Entry(name) for name in names if name != "__ignore__"]


def _may_be_title(first: str, others: Sequence[str]) -> bool:
    """Whether a first line speaks of the list, counts it, is underlined, or is written unlike the rest."""
    words, second = set(_words(first)), set(_words(others[0])) if others else set()
    if words & _FIRST_NAMES:
        return False
    if (
        {"id", "name"} <= words
        or (words <= {*_HEADING_WORDS, *"rgb"} and words & _HEADING_WORDS)
        or words & _TITLE_WORDS - second
    ):
        return True
    underlined = bool(others) and len(others[0]) > 2 and not second
    if underlined or (first == str(len(others)) and not any(map(str.isdecimal, others))):
        return True
    capitals = first != first.lower() and all(name == name.lower() for name in others)
    capitals = capitals and not words & _NEGATIONS
    return first.endswith(":") or (capitals and (" " in first or bool(second & _FIRST_NAMES)))


def _stands_out(first: str, others: Sequence[str]) -> bool:
    """Whether a name precedes the background, or is the only one with capitals or in the plural."""
    traits = (str.isupper, lambda name: name != name.lower(), lambda name: bool(_PLURAL.search(name)))
    alone = any(trait(first) and not any(map(trait, others)) for trait in traits)
    return alone or bool(_FIRST_NAMES.intersection(_words(others[0])))


def _title_fix(first: str) -> str:
    return (
        "If it is a heading, delete it or start it with #. "
        f"If it is a class, number the lines, as in 0,{first}."
    )


def _class_list(entries: Sequence[_Entry], path: Path) -> ClassList:
    if len(entries) > MAX_CLASSES:
        raise InputError(f"{path} names {len(entries):,} classes, and the limit is {MAX_CLASSES:,}.")
    if entries and entries[-1].name in ("Total", "Grand Total") and entries[-1].file_id is None:
        raise InputError(
            f'{path}: the last line, "{entries[-1].name}", may be a sum or a class. Delete a sum. '
            f"If it is a class, number the lines, as in 0,{entries[0].name}."
        )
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
