"""Reads the numbers of a CSV file that a spreadsheet may have saved again."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

from segrepro.errors import InputError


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
