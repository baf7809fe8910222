"""A table as LaTeX that needs no package, and compiles both alone and under \\input."""

from collections.abc import Iterator, Sequence

from segrepro.markup import escape_latex, one_line
from segrepro.table import Table

_COLUMNS_PER_PAGE = 5

# LaTeX sets \@nodocument to \relax once a document has begun.
_OPENING = r"""\expandafter\ifx\csname @nodocument\endcsname\relax\def\segreproend{}\else
\documentclass{article}\usepackage{booktabs,graphicx}\def\segreproend{\end{document}}\begin{document}\fi
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
% If your document can set Greek, Cyrillic or CJK text, first define \segreprotext as #1.
\providecommand{\segreprotext}[2]{#2}"""

# Shrinks a table that is too wide, if the document has graphicx.
_FITTED = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"
)


def latex(
    title: str, remark: str, grids: Sequence[Table], footnotes: Sequence[str], comments: Sequence[str]
) -> str:
    """`remark` joins each grid's caption, and `footnotes` go under the last table."""
    tables = [table for grid in grids for table in _tables(title, remark, grid)]
    if tables and footnotes:
        paragraphs = r"\par ".join(map(escape_latex, footnotes))
        tables[-1] += "\n" + rf"\par\smallskip\parbox{{\linewidth}}{{{paragraphs}}}"
    floats = [f"{table}\n\\end{{table}}" for table in tables] or [escape_latex(title)]
    head = [f"% {one_line(comment)}" for comment in (remark, *comments)]
    return "\n".join([*head, _OPENING, *floats, "\\segreproend\n"])


def _tables(title: str, remark: str, grid: Table) -> Iterator[str]:
    """A wide grid is split into several. Each is left open at its end."""
    labels = grid.labels or 0
    for start in range(labels, len(grid.header), _COLUMNS_PER_PAGE):
        page = grid.select([*range(labels), *range(len(grid.header))[start : start + _COLUMNS_PER_PAGE]])
        more = " (continued)" if start > labels else ""
        caption = ". ".join(filter(None, [title + more, grid.caption, "" if more else remark]))
        yield "\n".join(
            [
                r"\begin{table}[htbp]\centering\footnotesize\setlength{\tabcolsep}{3pt}",
                rf"\caption{{{escape_latex(caption)}}}\smallskip",
                rf"\sbox0{{{page.latex()}}}%",
                _FITTED,
            ]
        )
