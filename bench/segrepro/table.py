"""The one table type, and its text, Markdown, CSV, LaTeX and HTML. Cells are plain, and escaped on output."""

import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from segrepro.markup import NUMBER, escape_csv, escape_latex, escape_markdown, one_line

Mark = Literal["", "best", "second"]


@dataclass(frozen=True)
class Text:
    """A cell with emphasis or a link."""

    text: str
    mark: Mark = ""
    link: str = ""
    """The path of a report's exhibit, without a suffix."""
    latex: str = ""
    """The user's own LaTeX, in place of `text`."""
    upright: bool = False
    """LaTeX turns it to run upwards, as the heading of a narrow column."""

    def __str__(self) -> str:
        return self.text


class Table:
    """A cell is a `Text`, None for an empty one, or any value, which is shown as `str` shows it.

    The first `labels` columns are words, aligned left, and the rest are figures. By default, the figures
    are the columns that hold only numbers. A row whose first cell is empty continues the row above.
    """

    def __init__(
        self,
        header: Iterable[object],
        rows: Iterable[Iterable[object]],
        labels: int | None = None,
        caption: str = "",
    ) -> None:
        self.header, self.rows = list(header), [list(row) for row in rows]
        self.labels, self.caption = labels, caption

    def select(self, columns: Sequence[int]) -> "Table":
        header, *rows = ([row[column] for column in columns] for row in [self.header, *self.rows])
        return Table(header, rows, self.labels, self.caption)

    def without_empty_columns(self) -> "Table":
        columns = range(len(self.header))
        return self.select(
            [each for each in columns if any(row[each] not in (None, "") for row in self.rows)]
        )

    def text(self, borders: bool = True) -> str:
        """For a terminal, where nothing is escaped."""
        return self._tabulate("github" if borders else "simple", lambda cell: cell.text)

    def markdown(self, underline: str = "<ins>{}</ins>") -> str:
        def show(cell: Text) -> str:
            text = {"": "{}", "best": "**{}**", "second": underline}[cell.mark].format(
                escape_markdown(cell.text)
            )
            return f"[{text}]({quote(cell.link)}.md)" if cell.link else text

        caption = f"{escape_markdown(self.caption)}:\n\n" if self.caption else ""
        return caption + self._tabulate("pipe", show)

    def csv(self) -> str:
        """A whole file, with its final newline."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [escape_csv(cell).replace("\r", "\n") for cell in row] for row in [self.header, *self.rows]
        )
        return text.getvalue()

    def latex(self) -> str:
        """A `tabular` with booktabs' rules."""

        def show(cell: Text) -> str:
            text = cell.latex or escape_latex(re.sub(r"^-(?=\d)", "−", cell.text))
            text = rf"\rotatebox{{90}}{{{text}}}" if cell.upright else text
            return {"": text, "best": rf"\textbf{{{text}}}", "second": rf"\underline{{{text}}}"}[cell.mark]

        # tabulate's booktabs format would escape the cells again.
        top, head, body, bottom = re.split(r"(?m)^\\hline$", self._tabulate("latex_raw", show))
        return rf"{top}\toprule{head}\midrule{body}\bottomrule{bottom}"

    def html(self) -> str:
        def show(cell: Text) -> str:
            text = html.escape(cell.text)
            if cell.mark:
                text = f'<span class="{cell.mark}" data-word="{text}">{text}</span>'
            return f'<a href="#{quote(cell.link)}">{text}</a>' if cell.link else text

        caption = f"<caption>{html.escape(self.caption)}</caption>" if self.caption else ""
        unpadded = re.sub(r" +(?=</t[dh]>)|(?<=right;\">) +", "", self._tabulate("unsafehtml", show))
        return unpadded.replace("<table>", f"<table>{caption}", 1)

    __str__ = text
    _repr_html_ = html

    def _tabulate(self, style: str, show: Callable[[Text], str]) -> str:
        from tabulate import tabulate

        header, *rows = (
            [" ".join(show(cell if isinstance(cell, Text) else Text(_plain(cell))).split()) for cell in row]
            for row in [self.header, *self.rows]
        )
        aligned = ["right" if self._is_figures(column) else "left" for column in range(len(header))]
        return str(tabulate(rows, header, style, disable_numparse=True, colalign=aligned if rows else None))

    def _is_figures(self, column: int) -> bool:
        if self.labels is not None:
            return column >= self.labels
        cells = {one_line(row[column]) for row in self.rows} - {""}
        return bool(cells) and all(cell == "n/a" or NUMBER.fullmatch(cell) for cell in cells)


def _plain(cell: object) -> str:
    """A `Markdown` string is passed on as it is, so that it stays unescaped."""
    return cell if isinstance(cell, str) else one_line(cell)
