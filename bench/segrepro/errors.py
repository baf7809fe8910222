"""The errors that users see. Each carries its exit code and is printed without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class SegreproError(Exception):
    """A job failed, or a gate found a regression."""

    exit_code = 1


class InputError(SegreproError, ValueError):
    """Bad input or usage. The message names the file or value, and the fix."""

    exit_code = 2


class MissingDataError(InputError):
    """A dataset, or part of one, is not on disk. A plan goes on without the runs that need it."""


class NotComparableError(SegreproError):
    """Results are missing, or were measured under different protocols."""

    exit_code = 3


def unknown_name(kind: str, name: str, known: Iterable[str], where: str = "") -> InputError:
    """The error for a mistyped name, with the nearest known ones."""
    names = sorted(known)
    near = get_close_matches(name, names, n=3)
    if near:
        hint = "Did you mean " + " or ".join(f'"{match}"' for match in near) + "?"
    else:
        hint = f"Choose from: {', '.join(names)}." if names else "There are none."
    prefix = f"{where}: " if where else ""
    return InputError(f'{prefix}unknown {kind} "{name}". {hint}')


def first_line(error: Exception) -> str:
    """A library's complaint, short enough to quote."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".:") or type(error).__name__
