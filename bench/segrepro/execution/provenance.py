"""The software that a job ran on."""

import platform
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from segrepro.catalog.code import library_version

_LIBRARIES = ("segrepro", "torch", "torchvision", "timm", "numpy", "numba", "pillow", "scipy", "safetensors")


def versions(libraries: Iterable[str] = ()) -> dict[str, str]:
    """The versions of Python, of the libraries behind every job, and of those that a model adds."""
    found = {name: library_version(name).partition(" ")[0] for name in (*_LIBRARIES, *sorted(libraries))}
    return {"python": platform.python_version()} | found


@cache
def commit() -> str | None:
    """The git commit that the package runs from, or None for an installed copy."""
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / ".git").exists():
        return None
    try:
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=12"],
            cwd=checkout,
            capture_output=True,
            text=True,
        )
    except FileNotFoundError:
        return None
    return described.stdout.strip() or None
