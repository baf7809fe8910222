"""The style of every picture, and its PNG. matplotlib is slow to import, so load this only to draw."""

import io
import re
import textwrap

from anyascii import anyascii
from matplotlib import font_manager, style
from matplotlib.figure import Figure
from matplotlib.text import Text

_WIDE_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),
)
_FONTS = ["DejaVu Sans", *sorted(set(_WIDE_FONTS) & set(font_manager.get_font_names()))]
_LONGEST_NAME = 22
_TALLEST_INCHES = 200

styled = style.context(
    [
        "default",
        {"font.family": _FONTS, "font.size": 9, "text.parse_math": False},
        {"axes.spines.top": False, "axes.spines.right": False},
    ]
)
"""Decorates a function that draws."""


def titled(title: str, width: float, height: float) -> Figure:
    """An empty figure. `height` is in inches, and leaves out the title."""
    figure = Figure((width, min(height + 0.4, _TALLEST_INCHES)), layout="constrained")
    lines = (textwrap.fill(line, int(width * 11)) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontweight="bold")
    return figure


def as_png(figure: Figure, stamp: str | None = None) -> bytes:
    """With every text legible. `stamp` is kept in the file, to tell later whether it is up to date."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if (changed := list(map(legible, labels))) != labels:
            axis.set_ticks(axis.get_ticklocs(), changed)
    for text in figure.findobj(Text):
        text.set_text(legible(text.get_text()))
    figure.savefig(png := io.BytesIO(), format="png", dpi=110, metadata={"Software": None, "Comment": stamp})
    return png.getvalue()


def legible(text: str) -> str:
    """Letters that no installed font has, which would be drawn as boxes, become Latin ones."""

    def drawable(found: re.Match[str]) -> str:
        fonts = (font_manager.get_font(font_manager.findfont(name)) for name in _FONTS)
        return found[0] if any(font.get_char_index(ord(found[0])) for font in fonts) else anyascii(found[0])

    return re.sub(r"[^\n -~]", drawable, text.replace("\t", " "))


def class_label(index: int, name: str) -> str:
    """A short name. Latin letters may spell two names alike, so such a name gains its class's number."""
    name = " ".join(name.split())
    name = name if legible(name) == name else f"{index}: {legible(name)}"
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
