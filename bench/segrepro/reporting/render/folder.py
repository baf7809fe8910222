"""The folder that reports go to. Writing an unchanged report again touches nothing and recomputes little."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from segrepro.files import digest, file_digest, read_text
from segrepro.outputs import LOCAL_LEDGER, Outputs, read_ledger

MEMORY = ".cache.json"
NOTES = "NOTES.txt"

_REPORTING = Path(__file__).parents[1]


class ReportFolder:
    """It gathers a report's files, and `close` writes all of them or refuses all."""

    def __init__(self, root: Path) -> None:
        self.root = root
        written = read_text(root / NOTES) if (root / NOTES).is_file() else ""
        self.notes = [" ".join(words) for each in re.split(r"\n\s*\n", written) if (words := each.split())]
        """The paragraphs that the user wants beside every result, such as where the data came from."""
        self._outputs = Outputs(root, inputs=[root / NOTES])
        self._files: dict[str, str | bytes | None] = {}
        self._earlier: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self._earlier = dict(json.loads((root / MEMORY).read_bytes()))

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: str | bytes | None, *, private: bool = False) -> None:
        """Write a report's file, or remove it for None. git skips a private one, of dataset content."""
        self._files[name] = content
        if private and content is not None:
            self._outputs.private.add(name)

    def draw(self, name: str, inputs: object, painter: str, *arguments: Any, private: bool = False) -> bytes:
        """Write a PNG, which `painter` ("module:function") draws from `arguments` and a stamp.

        The stamp digests `inputs` and that module, so an unchanged picture never imports matplotlib.
        """
        module, _, function = painter.partition(":")
        stamp = digest([inputs, file_digest(_REPORTING / f"{module.replace('.', '/')}.py")])
        png = self.read(name)
        if png is None or stamp.encode() not in png:
            png = getattr(import_module(f"segrepro.reporting.{module}"), function)(*arguments, stamp)
        self.write(name, png, private=private)
        return png

    def recall(self, key: str) -> Any:
        """What the previous report kept under `key`, or None."""
        return self._earlier.get(key)

    def keep(self, key: str, value: Any) -> None:
        self._kept[key] = value

    def memoised(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self.keep(key, self._earlier[key] if key in self._earlier else compute())
        return self._kept[key]

    def close(self) -> None:
        if not self._earlier and MEMORY in read_ledger(self.root):  # It is damaged, and of no use to anyone.
            (self.root / MEMORY).unlink(missing_ok=True)
        self.write(MEMORY, json.dumps(self._kept, sort_keys=True), private=True)
        self._outputs.write(self._files)
        # The file may be the user's, so it is only added to.
        ignored = (self.read(".gitignore") or b"").decode(errors="replace")
        patterns = ["/" + name.replace("[", "\\[") for name in sorted({LOCAL_LEDGER, *self._outputs.private})]
        if new := [f"{pattern}\n" for pattern in patterns if pattern not in ignored.splitlines()]:
            with (self.root / ".gitignore").open("a", encoding="utf-8") as file:
                file.writelines(new if ignored[-1:] in "\n" else ["\n", *new])
