"""Users' text, such as class names, stays text in Markdown, LaTeX and CSV. For HTML, use `html.escape`."""

import re

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@")

# An underscore inside a word, and an ampersand that starts no entity, mean nothing to Markdown.
_MARKDOWN_INLINE = re.compile(r"[\\`*\[\]<>|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)")
_MARKDOWN_BLOCK = re.compile(r"^(?=#|[-+]( |$)|--)|(?<=\d)(?=[.)]( |$))")

_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the `\\` that ends a row, a bare bracket or star would be read as its argument.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "×": r"$\times$",
        "±": r"$\pm$",
        "−": "$-$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "σ": r"$\sigma$",
        "γ": r"$\gamma$",
    }
)


class Markdown(str):
    """Text that is Markdown already, which `escape_markdown` leaves alone."""


def escape_markdown(value: object) -> Markdown:
    """One line of Markdown that renders as `value`."""
    if isinstance(value, Markdown):
        return value
    text = _MARKDOWN_INLINE.sub(r"\\\g<0>", one_line(value))
    marker = _MARKDOWN_BLOCK.search(text)
    if marker and (marker.start() == 0 or text[: marker.start()].isdecimal()):
        text = f"{text[: marker.start()]}\\{text[marker.start() :]}"
    return Markdown(text)


def markdown_code(value: object) -> Markdown:
    """A code span, for use outside tables."""
    text = one_line(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return Markdown(f"{fence}{padding}{text}{padding}{fence}")


def escape_latex(value: object) -> str:
    return one_line(value).translate(_LATEX)


def escape_csv(value: object) -> str:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe. Numbers stay numbers."""
    text = "" if value is None else str(value)
    return f"'{text}" if _is_formula(text.lstrip("'")) else text


def unescape_csv(text: str) -> str:
    """The inverse of `escape_csv`."""
    return text[1:] if text.startswith("'") and _is_formula(text.lstrip("'")) else text


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_STARTS) and not NUMBER.fullmatch(text)


def one_line(value: object) -> str:
    return "" if value is None else " ".join(str(value).split())
