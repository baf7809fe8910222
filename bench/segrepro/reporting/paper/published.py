"""Reads a paper's published.csv."""

import re
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.sheets import read_sheet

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
    lines = read_sheet(read_text(path), path, _REQUIRED)
    if lines is None:
        raise InputError(f"{path} has no header. Start it with the line: table,dataset,row,column,value,note")
    return [
        Published(
            **{name: fields.get(name, "") for name in ("table", "dataset", "row", "column", "note")},
            value=_number(fields["value"], where),
            where=where,
        )
        for where, fields in lines
        if fields["value"].casefold() not in _NO_VALUE
    ]


def _number(text: str, where: str) -> str:
    number = text.removesuffix("%").strip().replace("−", "-").removeprefix("+")
    # One or two digits after a comma cannot be a group of thousands.
    number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", number)
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", number):
        raise InputError(f'{where}: the value "{text}" is not a plain number. Write it like 41.2.')
    return number
