"""Users' text, such as class names, stays text in Markdown, LaTeX and CSV. For HTML, use `html.escape`."""

import re
import unicodedata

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
        "`": r"\textasciigrave{}",
        "→": r"$\rightarrow$",
    }
)
# What pdflatex sets with no package: ASCII, most accented Latin letters, and common signs.
_NOT_IN_LATEX = re.compile(
    "[^ -~À-ÏÑ-Ýß-ïñ-ýÿ-ăĆ-ďĒ-ėĚ-ĥĨ-ĭİıĴ-ķĹ-ľŁ-ňŌ-ťŨ-űŴ-ž" + "§°·µ–—\u2018\u2019“”…†‡±−≥≤→]+"
)
_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        [
            "alpha",
            "beta",
            "gamma",
            "delta",
            "epsilon",
            "zeta",
            "eta",
            "theta",
            "iota",
            "kappa",
            "lambda",
            "mu",
            "nu",
            "xi",
            "pi",
            "rho",
            "varsigma",
            "sigma",
            "tau",
            "upsilon",
            "phi",
            "chi",
            "psi",
            "omega",
            "Gamma",
            "Delta",
            "Theta",
            "Lambda",
            "Xi",
            "Pi",
            "Sigma",
            "Phi",
            "Psi",
            "Omega",
        ],
        strict=True,
    )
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
    """Other scripts become `\\segreprotext{as written}{as pdflatex can set it}`."""
    text = unicodedata.normalize("NFC", one_line(value)).translate(_LATEX)
    return _NOT_IN_LATEX.sub(_in_both_scripts, re.sub("(?<=-)(?=-)", "{}", text))


def _in_both_scripts(found: re.Match[str]) -> str:
    from anyascii import anyascii

    written = "".join(filter(str.isprintable, found[0]))
    bases = (unicodedata.normalize("NFD", letter)[0] for letter in written)
    plain = (
        f"$\\{_GREEK[base]}$" if base in _GREEK else anyascii(letter).translate(_LATEX)
        for letter, base in zip(written, bases, strict=True)
    )
    return rf"\segreprotext{{{written}}}{{{''.join(plain)}}}"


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
