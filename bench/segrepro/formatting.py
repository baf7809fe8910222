"""Numbers as they are shown to people. Values stay unrounded until they reach these functions."""

import math


def nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def percent(value: float | None, sign: str = "") -> str:
    """A score that is in percent already, to two decimals. `sign` is "+" for a difference."""
    return "n/a" if value is None or math.isnan(value) else f"{value:{sign}.2f}"


def span(low: float | None, high: float | None, sign: str = "") -> str:
    return "n/a" if percent(low) == "n/a" else f"{percent(low, sign)} to {percent(high, sign)}"


def significant(value: float | None, digits: int = 3) -> str:
    """That many digits, or every whole one, and never an exponent. None is empty."""
    if value is None:
        return ""
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2] or 0)
    return f"{value:.{max(0, digits - 1 - exponent)}f}"


def abbreviated(count: float) -> str:
    """32.5 M for 32,520,000."""
    rounded = float(f"{count:.3g}")
    unit, size = next((each for each in (("B", 1e9), ("M", 1e6), ("k", 1e3)) if rounded >= each[1]), ("", 1))
    return f"{count / size:.1f} {unit}" if unit else f"{count:.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size_bytes: int) -> str:
    unit, size = next(
        (each for each in (("GiB", 2**30), ("MiB", 2**20)) if size_bytes >= each[1]), ("KiB", 2**10)
    )
    return f"{size_bytes / size:.1f} {unit}"
