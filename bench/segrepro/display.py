"""How a result shows itself: as text in a terminal, as HTML in a notebook, or as a pandas frame."""

import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from segrepro.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame


def as_text(parts: Iterable[Table | str]) -> str:
    return "\n\n".join(map(str, parts))


def as_html(parts: Iterable[Table | str]) -> str:
    return "\n".join(
        part.html() if isinstance(part, Table) else f"<p>{html.escape(part)}</p>" for part in parts
    )


def data_frame(records: Iterable[Mapping[str, Any]]) -> "DataFrame":
    """pandas is slow to import, so it waits till here."""
    from pandas import DataFrame

    return DataFrame(list(records))
