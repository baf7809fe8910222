"""index.html: the whole report as one page that loads nothing else."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from jinja2 import Environment, StrictUndefined

from segrepro.reporting.render.document import Node
from segrepro.reporting.wording import CHANGED_SETTINGS, DEPARTURES

_FOLDED = ("Not measured", DEPARTURES, CHANGED_SETTINGS, "Protocol", "Hardware and software")


@dataclass(frozen=True)
class Part:
    nodes: Sequence[Node]
    anchor: str = ""
    in_menu: bool = False
    """The top of the page links to it, by its first heading."""


def page(title: str, parts: Sequence[Part]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda node: type(node).__name__
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, parts=parts, folded=_FOLDED)
