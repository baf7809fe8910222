"""Removes this machine's paths from what gets shared: reports and exports."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

from segrepro.store.results import Binding

_ABSOLUTE_PATH = re.compile(r"""(?<![\w.:/~…*)\]}>])(?:[A-Za-z]:\\|/(?=[^\s/'"]+/))[^\s'"]*[^\s'".,;:)]""")


def without_paths(text: str, data_name: str = "") -> str:
    """Reports get shared, so an absolute path keeps only its last part, or its place in the data folder."""
    return _ABSOLUTE_PATH.sub(lambda path: _tail(path[0], data_name), text)


def _tail(path: str, data_name: str = "") -> str:
    parts = [part for part in re.split(r"[/\\]", path) if part]
    start = parts.index(data_name) if data_name in parts else -1
    return "/".join(["…", *parts[start:]])


def portable(binding: Binding) -> Binding:
    words = shlex.split(binding.command)
    data_name = next((Path(value).name for option, value in pairwise(words) if option == "--data"), "")
    shortened = [_tail(word) if word.startswith("/") else without_paths(word) for word in words]
    return binding.model_copy(
        update={
            "command": " ".join(map(_quoted, shortened)),
            "missing": binding.missing and without_paths(binding.missing, data_name).replace("`", '"'),
            "stand_in": binding.stand_in and without_paths(binding.stand_in),
            "deviations": tuple(map(without_paths, binding.deviations)),
            "size_deviations": tuple(map(without_paths, binding.size_deviations)),
        }
    )


def _quoted(word: str) -> str:
    return "…/" + shlex.quote(word[2:]) if word.startswith("…/") else shlex.quote(word)
