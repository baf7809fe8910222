"""Reads a CSV file that a spreadsheet may have saved again."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path

from segrepro.errors import InputError
from segrepro.markup import unescape_csv

Line = tuple[str, dict[str, str]]
"""Where it is, and its cells by heading."""


def read_sheet(text: str, path: Path, required: Sequence[str]) -> list[Line] | None:
    """The lines under the first one that has the `required` headings. None if there is no such line."""
    lines = io.StringIO(text)
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = ["_".join(name.strip(' "\n').casefold().split()) for name in line.split(delimiter)]
            if not set(required) <= set(header):
                continue
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f'{path}, line {number}: two columns are headed "{repeated[0]}". Keep one.')
            return list(_body(lines, header, delimiter, path, number))
    return None


def _body(lines: io.StringIO, header: list[str], delimiter: str, path: Path, start: int) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            where = f"{path}, line {start + reader.line_num}"
            cells = [unescape_csv(" ".join(cell.split())) for cell in cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {len(header)} headings. "
                    f'Put any cell that holds "{delimiter}" in double quotes.'
                )
            if any(cells):
                yield where, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}. Check its quotes.") from error


class Numbers:
    """Reads the numbers of one file, which has either decimal points or decimal commas."""

    def __init__(self) -> None:
        self._first_with: dict[str, str] = {}

    def read(self, text: str, where: str) -> Decimal:
        plain = text.replace("−", "-")
        marks = re.findall("[.,]", plain)
        if len(marks) > 1:
            raise InputError(
                f'{where}: "{text}" has thousands separators, or is no number. Save numbers without them.'
            )
        try:
            number = Decimal(plain.replace(",", "."))
        except InvalidOperation:
            raise InputError(f'{where}: "{text}" is not a plain number. Write it like 41.2.') from None
        for mark in marks:
            self._first_with.setdefault(mark, text)
        if len(self._first_with) > 1:
            raise InputError(
                f'{where}: the file has both "{self._first_with["."]}" and "{self._first_with[","]}". '
                "Save numbers with one decimal mark, and no thousands separators."
            )
        return Decimal("NaN") if number.is_nan() else number


def half_unit(number: Decimal, among: Sequence[Decimal] = ()) -> float:
    """How far rounding may have moved `number`.

    Spreadsheets drop trailing zeros, so 53 `among` 41.25 and 7.5 is taken for 53.00.
    """
    if not number.is_finite():
        return 0.0
    shapes = [each.as_tuple() for each in (number, *among) if each.is_finite()]
    by_decimals = min(int(shape.exponent) for shape in shapes)
    by_digits = number.adjusted() + 1 - max(len(shape.digits) for shape in shapes)
    return 10.0 ** min(max(by_decimals, by_digits), 300) / 2
