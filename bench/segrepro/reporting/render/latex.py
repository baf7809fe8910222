"""Tables as one LaTeX float that needs no package, and compiles both alone and under \\input."""

import math
from collections.abc import Iterator, Sequence

from segrepro.markup import escape_latex, one_line
from segrepro.table import Table, Text

_WIDEST_CHARACTERS = 130
_WIDEST_WITH_CLASSES = 240
"""Papers set PASCAL VOC's 21 classes and a few other columns in one table, however small."""

# LaTeX sets \@nodocument to \relax once a document has begun.
_OPENING = r"""\expandafter\ifx\csname @nodocument\endcsname\relax\def\segreproend{}\else
\documentclass{article}\usepackage{booktabs,graphicx}\def\segreproend{\end{document}}\begin{document}\fi
\begin{table}[htbp]\centering\footnotesize\setlength{\tabcolsep}{4pt}
% For a document without booktabs or graphicx.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\providecommand{\rotatebox}[2]{#2}
% If your document can set Greek, Cyrillic or CJK text, first define \segreprotext as #1.
\providecommand{\segreprotext}[2]{#2}"""

# Shrinks a table that is too wide, if the document has graphicx.
_FITTED = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"
)


def latex(
    caption: str, label: str, tables: Sequence[Table], footnotes: Sequence[str], comments: Sequence[str]
) -> str:
    lines = [f"% {escape_latex(comment)}" for comment in comments]
    lines += [_OPENING, rf"\caption{{{escape_latex(caption)}}}\label{{{label}}}"]
    for table in tables:
        lines += [rf"\par\medskip {escape_latex(table.caption)}"] if table.caption else []
        lines += [f"\\par\\smallskip\\sbox0{{{part.latex()}}}%\n{_FITTED}" for part in _legible_parts(table)]
    if paragraphs := r"\par ".join(map(escape_latex, filter(None, footnotes))):
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{{paragraphs}}}")
    return "\n".join([*lines, r"\end{table}", "\\segreproend\n"])


def _legible_parts(table: Table) -> Iterator[Table]:
    """A table too wide to shrink is cut into even parts, each of which repeats its labels."""
    labels, widths, widest = table.labels or 0, [], _WIDEST_CHARACTERS
    for title, *cells in zip(table.header, *table.rows, strict=True):
        if isinstance(title, Text) and title.upright:
            title, widest = "", _WIDEST_WITH_CLASSES
        widths.append(2 + max(len(one_line(cell)) for cell in (title, *cells)))
    figures = range(labels, len(widths))
    parts = math.ceil(sum(widths[labels:]) / max(widest - sum(widths[:labels]), widest / 2))
    each = math.ceil(len(figures) / parts) if figures else 1
    for start in range(0, len(figures), each):
        yield table.select([*range(labels), *figures[start : start + each]])
