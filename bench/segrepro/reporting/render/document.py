"""The parts that reports are made of, and their Markdown. Their text is plain, and escaped on output."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from segrepro.markup import escape_markdown, markdown_code
from segrepro.table import Table


@dataclass(frozen=True)
class Banner:
    text: str


@dataclass(frozen=True)
class Heading:
    level: int
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Picture:
    name: str
    """Of its file, from the Markdown that shows it."""
    description: str
    png: bytes


@dataclass(frozen=True)
class Notes:
    """A titled list. Each group of points may have a subject."""

    title: str
    groups: Sequence[tuple[str, Sequence[str]]]
    code: bool = False


@dataclass(frozen=True)
class Fold:
    """Nodes that stay hidden behind a title until the reader opens it."""

    title: str
    nodes: Sequence["Node"]


Node = Banner | Heading | Paragraph | Table | Picture | Notes | Fold


def notes(title: str, groups: Sequence[tuple[str, Sequence[str]]], code: bool = False) -> list[Node]:
    """A titled list of points, or nothing if there are none."""
    kept = [group for group in groups if group[1]]
    return [Notes(title, kept, code)] if kept else []


def markdown(nodes: Iterable[Node], underline: str = "<ins>{}</ins>") -> str:
    return "\n\n".join(_markdown(node, underline) for node in nodes) + "\n"


def _markdown(node: Node, underline: str) -> str:
    match node:
        case Banner():
            return f"> **{escape_markdown(node.text)}**"
        case Heading():
            return f"{'#' * node.level} {escape_markdown(node.text)}"
        case Paragraph():
            return escape_markdown(node.text)
        case Picture():
            return f"![{escape_markdown(node.description)}]({quote(node.name)})"
        case Table():
            return node.markdown(underline)
        case Fold():
            inside = markdown(node.nodes, underline)
            return f"<details><summary>{html.escape(node.title)}</summary>\n\n{inside}\n</details>"
        case Notes():
            return f"**{escape_markdown(node.title)}**\n\n" + "\n".join(_points(node))


def _points(node: Notes) -> Iterable[str]:
    for subject, points in node.groups:
        texts = [(markdown_code if node.code else escape_markdown)(point) for point in points]
        if not subject:
            yield from (f"- {text}" for text in texts)
        elif len(texts) == 1:
            yield f"- {escape_markdown(subject)}: {texts[0]}"
        else:
            yield f"- {escape_markdown(subject)}:"
            yield from (f"  - {text}" for text in texts)
