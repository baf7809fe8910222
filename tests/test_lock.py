"""requirements.lock keeps up with pyproject.toml."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_the_lock_pins_every_dependency_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = map(Requirement, (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines())
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    extras = (line for lines in project["optional-dependencies"].values() for line in lines)
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        if wanted.name != "segrepro":
            version = versions.get(canonicalize_name(wanted.name))
            assert version and version in wanted.specifier, f"Run `make lock`: it lacks {wanted}."
