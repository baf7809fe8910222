"""Loads a recipe's `module:function` hooks, and blames them for their own failures."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from segrepro.adapters.support.importing import resolve
from segrepro.catalog.definitions import Recipe
from segrepro.errors import InputError, first_line
from segrepro.out_of_memory import is_out_of_memory


class Hook:
    """`contract` tells the user what the hook is given and must return."""

    def __init__(self, recipe: Recipe, name: str, field: str, contract: str) -> None:
        self._name, self._field, self._contract = name, field, contract
        file, module = recipe.hook_file(name), name.partition(":")[0]
        try:
            found = resolve(name, file, field)
        except InputError as error:
            if getattr(error.__cause__, "name", None) != module or file:
                raise
            raise InputError(
                f"{field}: cannot import {name}. Put {module}.py beside the TOML file or in the current "
                "folder, or install its package."
            ) from error
        self.function: Callable[..., Any] = found
        if inspect.isclass(found):
            self.function = self()
        if not callable(self.function):
            raise self.fault(f"is a {type(self.function).__name__}, which cannot be called")
        if isinstance(self.function, nn.Module) and any(p.requires_grad for p in self.function.parameters()):
            raise InputError(
                f"{field}: {name} has weights, which would not be trained. Move them into the network, "
                "or freeze them with requires_grad_(False)."
            )

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            line = inspect.trace(0)[min(1, len(inspect.trace(0)) - 1)]
            place = "" if line.filename == __file__ else f" at {line.filename}, line {line.lineno}"
            raise self.fault(f"failed{place} ({type(error).__name__}: {first_line(error)})") from error

    def fault(self, what: str) -> InputError:
        return InputError(f"{self._field}: {self._name} {what}. {self._contract}")
