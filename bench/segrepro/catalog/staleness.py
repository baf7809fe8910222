"""Whether a stored run of a paper still is what its definition asks for. It reads no data or weights."""

from pathlib import Path
from typing import Literal, cast

from segrepro.catalog.catalog import Catalog, builtin_folder
from segrepro.catalog.code import Code
from segrepro.catalog.definitions import Profile, read_toml
from segrepro.catalog.hooks import hook_code
from segrepro.catalog.identity import model_code
from segrepro.catalog.papers import Paper
from segrepro.catalog.runs import Resolver, Run
from segrepro.catalog.settings import Settings
from segrepro.errors import InputError
from segrepro.files import digest, file_digest
from segrepro.store.results import Binding
from segrepro.store.store import Store

Standing = Literal["current", "outdated", "stale"]
"""`outdated`: a built-in definition has changed, as in an upgrade, and the scores are shown with a note.
`stale`: the user has edited their own definition or code, and the scores are not shown."""


def standing(catalog: Catalog, paper: Paper, binding: Binding, store: Store) -> Standing:
    try:
        profile, settings = cast(Profile, binding.profile), Settings.parse(binding.settings)
        run = Resolver(catalog, paper, profile, settings).named(binding.run)
    except InputError:
        return "stale"
    if binding.code and code_digest(run) not in ("", binding.code):
        return "stale"
    if binding.own_definitions is None and _entry_was_edited(run, binding, store):
        return "stale"
    if run.digest() == binding.digest:
        return "current"
    # A binding of format 1 cannot tell whose definition changed.
    return "outdated" if binding.own_definitions in (None, own_definitions(catalog, paper, run)) else "stale"


def _entry_was_edited(run: Run, binding: Binding, store: Store) -> bool:
    """A binding of format 1 has no digest of code, but its job has one of the file at `code_path`."""
    key = next(iter(binding.weights or binding.evaluations), None)
    path = Path(run.model.parameters.get("code_path", ""))
    if not (key and path.is_file() and store.state(key) == "done"):
        return False
    return store.record(key).identity["model"]["parameters"].get("code_path") != file_digest(path)


def code_digest(run: Run) -> str:
    """A digest of the user's code and its configuration behind every stage, or "" if there is none here."""
    every = (
        code
        for stage in run.stages()
        for code in (model_code(stage.model), hook_code(stage.recipe), Code().add(stage.dataset.reader))
    )
    return "".join(dict.fromkeys(code.sources_digest(named=True) for code in every))


def own_definitions(catalog: Catalog, paper: Paper, run: Run) -> str:
    """A digest of the definitions behind a run that are not built in."""
    sources = [path for stage in run.stages() for path in (stage.source, stage.dataset.source) if path]
    files = dict.fromkeys([*paper.files, *sources, *catalog.recipe_files])
    builtin = [builtin_folder() / kind for kind in ("models", "datasets", "reproductions")]
    return digest([str(read_toml(path)) for path in files if not any(map(path.is_relative_to, builtin))])
