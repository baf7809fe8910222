"""The one reader of lists and CSV files, which a person may have typed or a spreadsheet saved again."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segrepro.errors import InputError
from segrepro.markup import unescape_csv

DELIMITERS = "\t;,|\uff0c"

Line = tuple[str, dict[str, str]]
"""Where a row is, and its cells by heading."""
_FORMULA_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the line."""
    text: str
    """As it is written, less padding and a spreadsheet's empty cells."""
    cells: list[str]


def read_rows(text: str, path: Path) -> list[Row]:
    """The rows, less comments and empty ones, divided by the delimiter that gives the most one width."""
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.")
    lines = io.StringIO(text).readlines()
    used = [delimiter for delimiter in DELIMITERS if delimiter in text] or [","]
    return max((list(_rows(lines, delimiter, path)) for delimiter in used), key=_rows_of_one_width)


def read_sheet(text: str, path: Path, required: Sequence[str]) -> list[Line] | None:
    """The rows under the first one that has the `required` headings. None if there is no such row."""
    rows = iter(read_rows(text, path))
    for row in rows:
        header = ["_".join(cell.casefold().split()) for cell in row.cells]
        if set(required) <= set(header):
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f'{row.where}: two columns are headed "{repeated[0]}". Keep one.')
            return [(each.where, by_heading(header, each)) for each in rows]
    return None


def by_heading(header: Sequence[str], row: Row) -> dict[str, str]:
    if any(row.cells[len(header) :]):
        raise InputError(
            f"{row.where}: {len(row.cells)} cells under {len(header)} headings. "
            "Put any cell that holds the delimiter in double quotes."
        )
    cells = (unescape_csv(" ".join(cell.split())) for cell in row.cells)
    return dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _rows(lines: list[str], delimiter: str, path: Path) -> Iterator[Row]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            text = "".join(lines[start : reader.line_num]).strip().strip("\ufeff,;\t ")
            if (
                reader.line_num == len(lines)
                and text.count('"') % 2
                and (text[0] == '"' or f'{delimiter}"' in text)
            ):
                raise csv.Error("a quote is never closed")
            if text.startswith(_FORMULA_ERRORS):  # it would pass for a comment
                raise InputError(
                    f'{path}, line {start + 1}: "{text}" is a formula\'s error. Correct that cell.'
                )
            if text.strip('",;\t ') and not text.startswith(("#", '"# ', "sep=", '"sep=')):
                yield Row(f"{path}, line {start + 1}", text, [cell.strip() for cell in cells])
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1}: {error}. Check its quotes.") from error


def _rows_of_one_width(rows: list[Row]) -> tuple[int, int]:
    widths = Counter(len(row.cells) for row in rows if sum(map(bool, row.cells)) > 1)
    return max(widths.values(), default=0), len(rows)
