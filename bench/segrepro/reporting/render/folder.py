"""The folder that reports go to. Writing an unchanged report again touches nothing and recomputes little."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from segrepro.files import read_text, replacing

MEMORY = ".cache.json"
NOTES = "NOTES.txt"


class ReportFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        written = read_text(root / NOTES) if (root / NOTES).is_file() else ""
        self.notes = [" ".join(words) for each in re.split(r"\n\s*\n", written) if (words := each.split())]
        """The paragraphs that the user wants beside every result, such as where the data came from."""
        self._private = {MEMORY}
        self._earlier: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self._earlier = dict(json.loads((root / MEMORY).read_bytes()))

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: str | bytes | None, *, private: bool = False) -> None:
        """None removes what an earlier report left. A private file holds dataset content: git skips it."""
        if content is None:
            (self.root / name).unlink(missing_ok=True)
            return
        if private:
            self._private.add(name)
        data = content.encode() if isinstance(content, str) else content
        if self.read(name) != data:
            with replacing(self.root / name) as draft:
                draft.write_bytes(data)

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
        self.write(MEMORY, json.dumps(self._kept, sort_keys=True))
        # The user's own lines stay.
        lines = (self.read(".gitignore") or b"").decode().splitlines()
        patterns = ("/" + name.replace("[", "\\[") for name in sorted(self._private))
        self.write(".gitignore", "".join(f"{line}\n" for line in dict.fromkeys([*lines, *patterns])))
