"""The user's own losses and augmentations, which a recipe names as `module:function`."""

from collections.abc import Iterable
from pathlib import Path

from segrepro.catalog.code import Code, file_beside
from segrepro.catalog.definitions import Recipe


def with_hook_files(recipe: Recipe, folders: Iterable[Path | None]) -> Recipe:
    """The recipe, knowing which of its hooks are plain files in these folders, and so need no installing."""
    homes, located = [folder for folder in folders if folder], recipe.model_copy()
    located._hook_files = {hook: file_beside(hook, homes) for hook in recipe.hooks}
    return located


def hook_code(recipe: Recipe | None) -> Code:
    code = Code()
    for hook in recipe.hooks if recipe else ():
        assert recipe is not None
        code.add(hook, recipe.hook_file(hook))
    return code


def hook_identity(recipe: Recipe | None) -> dict[str, list[str]]:
    """What the hooks add to a training's key. Empty without any."""
    code = hook_code(recipe)
    return (
        {"hooks": [code.sources_digest(), *code.identity(training=True)]} if recipe and recipe.hooks else {}
    )
