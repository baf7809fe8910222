"""Reads a paper's published.csv."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.markup import unescape_csv

_REQUIRED = ("table", "row", "column", "value")
_NO_VALUE = ("", "-", "–", "—", "n/a")


@dataclass(frozen=True)
class Published:
    table: str
    dataset: str
    row: str
    column: str
    value: str
    """With the digits that the paper prints."""
    note: str
    where: str


def read_published(path: Path) -> list[Published]:
    lines = io.StringIO(read_text(path))
    number, header, delimiter = _header(lines, path)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    found = []
    try:
        for cells in reader:
            where = f"{path}, line {number + reader.line_num}"
            cells = [unescape_csv(" ".join(cell.split())) for cell in cells]
            if not any(cells) or cells[0].startswith("#"):
                continue
            fields = dict(zip(header, cells, strict=False))
            if any(cells[len(header) :]) or not fields.keys() >= set(_REQUIRED):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(header)} headings. "
                    f'Give one cell for each, and put any text that holds "{delimiter}" in double quotes.'
                )
            if fields["value"].casefold() not in _NO_VALUE:
                fields["value"] = _number(fields["value"], where)
                names = ("table", "dataset", "row", "column", "value", "note")
                found.append(Published(**{name: fields.get(name, "") for name in names}, where=where))
    except csv.Error as error:
        raise InputError(f"{path}, line {number + reader.line_num}: {error}. Check its quotes.") from error
    return found


def _header(lines: io.StringIO, path: Path) -> tuple[int, list[str], str]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            header = [name.strip().strip('"').strip().casefold() for name in line.split(delimiter)]
            if all(header.count(name) == 1 for name in _REQUIRED):
                return number, header, delimiter
    raise InputError(f"{path} has no header. Start it with the line: table,dataset,row,column,value,note")


def _number(text: str, where: str) -> str:
    number = text.removesuffix("%").strip().replace("−", "-").removeprefix("+")
    # One or two digits after a comma cannot be a group of thousands.
    number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", number)
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", number):
        raise InputError(f'{where}: the value "{text}" is not a plain number. Write it like 41.2.')
    return number
