"""Finds definitions. The folders are the registry: built-ins, plug-ins and `--catalog` load alike."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib import resources
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from segrepro.catalog.code import IMPORT_PATH, file_beside
from segrepro.catalog.definitions import (
    DatasetDefinition,
    ModelDefinition,
    Profile,
    Recipe,
    read_toml,
    validated,
)
from segrepro.catalog.grids import written_out
from segrepro.catalog.papers import Paper, toml_files
from segrepro.errors import InputError, unknown_name
from segrepro.protocols import OWN_DEFINITION

ENTRY_POINT_GROUP = "segrepro.catalog"
MODULE_ADAPTER = "segrepro.adapters.module:Module"

T = TypeVar("T")


def builtin_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    # A wheel ships the definitions inside the package; a checkout reads them in place.
    return package / "builtin" if (package / "builtin").is_dir() else package.parents[1]


def is_path_parameter(name: str) -> bool:
    return name == "path" or name.endswith("_path")


class Catalog:
    def __init__(self, folders: Iterable[Path] = ()) -> None:
        given = [Path(folder) for folder in folders]
        for folder in given:
            if not any((folder / kind).is_dir() for kind in ("models", "datasets", "reproductions")):
                raise InputError(
                    f"--catalog {folder}: no models/, datasets/ or reproductions/ folder there. "
                    "Put each definition in the one for its kind."
                )
        plugins = [
            Path(str(resources.files(point.module))) for point in entry_points(group=ENTRY_POINT_GROUP)
        ]
        self.folders = list(dict.fromkeys(path.resolve() for path in [builtin_folder(), *plugins, *given]))

    @cached_property
    def model_files(self) -> dict[str, Path]:
        return _by_name("model", ((path.stem, path, path) for path in self._find("models/*.toml")))

    @cached_property
    def dataset_files(self) -> dict[str, Path]:
        return _by_name("dataset", ((path.stem, path, path) for path in self._find("datasets/*.toml")))

    @cached_property
    def paper_sources(self) -> dict[str, Path]:
        folders = dict.fromkeys(path.parent for path in self._find("reproductions/*/*.toml"))
        return _by_name("paper", ((folder.name, folder, folder) for folder in folders))

    def model(self, name: str, where: str = "", beside: Path | None = None) -> ModelDefinition:
        """A catalog name, a TOML file or a network's `module:factory`. Files are relative to `beside`."""
        if (match := IMPORT_PATH.fullmatch(name)) and not name.lower().endswith(".toml"):
            file = file_beside(name, [beside or Path()])
            parameters = {"factory": name} | ({"code_path": file} if file else {})
            return ModelDefinition(name=match[2], adapter=MODULE_ADAPTER, parameters=parameters)
        path = _definition_file("model", name, self.model_files, where, beside)
        return _model(path.stem, read_toml(path), path, path)

    def dataset(self, name: str, where: str = "", beside: Path | None = None) -> DatasetDefinition:
        """A catalog name, a TOML file, or a folder whose format the readers will recognise."""
        folder = (beside or Path()) / Path(name).expanduser()
        if name not in self.dataset_files and folder.is_dir():
            path = folder.resolve() / OWN_DEFINITION
            if not path.exists():
                return DatasetDefinition(name=path.parent.name, reader="auto", root=path.parent)
        else:
            path = _definition_file("dataset", name, self.dataset_files, where, beside)
        fields = read_toml(path) | {"name": path.stem, "source": path}
        if path.name == OWN_DEFINITION and folder.is_dir():
            fields = {"reader": "auto", "root": "."} | fields | {"name": path.parent.name}
        dataset = validated(DatasetDefinition, fields, path)
        return dataset.model_copy(update={"root": dataset.root and path.parent / dataset.root.expanduser()})

    def paper(self, name: str) -> Paper:
        """A catalog name, a folder of TOML files, or one TOML file."""
        source = self.paper_sources.get(name) or Path(name).resolve()
        files = toml_files(source)
        if not files:
            raise unknown_name("target", name, self.paper_sources)
        fields: dict[str, Any] = {}
        for path in files:
            for key, value in self._paper_fields(path):
                fields[key] = _joined(fields[key], value, f"{path}, {key}") if key in fields else value
        paper = validated(Paper, fields | {"name": source.stem, "source": source}, source)
        if self.paper_sources.get(paper.name, source) != source:
            raise InputError(f'{source}: the catalog already has a paper named "{paper.name}". Rename it.')
        for exhibit, needs in paper.exhibits().items():
            for need in needs:
                if need.run not in paper.runs:
                    raise unknown_name("run", need.run, paper.runs, f"{source}, {exhibit}")
        return paper

    def _paper_fields(self, path: Path) -> Iterator[tuple[str, Any]]:
        """What one file adds to a paper, with its grids written out. A key may come several times."""
        for key, value in read_toml(path).items():
            if key in ("grids", "models") and not isinstance(value, dict):
                raise InputError(f"{path}: give each of the {key} a table of its own, such as [{key}.mine].")
            if key == "grids":
                for name, grid in value.items():
                    yield from written_out(name, grid, f"{path}, grids.{name}").items()
            elif key == "models":
                for name, fields in value.items():
                    where = f"{path}, models.{name}"
                    if name in self.model_files or not isinstance(fields, dict):
                        raise InputError(
                            f"{where}: write it as a table, under a name that the catalog lacks."
                        )
                    yield key, {name: _model(name, {"adapter": MODULE_ADAPTER} | fields, path, where)}
            elif key != "recipes":
                yield key, value

    def recipe_file(self, name: str) -> Path | None:
        """None for a recipe that the catalog does not hold."""
        return self._recipes[name][0] if name in self._recipes else None

    def recipe(self, name: str, profile: Profile, where: str = "", source: Path | None = None) -> Recipe:
        """A recipe's form in one profile. `source` is a paper outside the catalog, with its own recipes."""
        recipes = self._recipes
        if source is not None and source not in self.paper_sources.values():
            recipes = _read_recipes([*self.recipe_files, *toml_files(source)])
        if name not in recipes:
            raise unknown_name("recipe", name, recipes, where)
        path, forms = recipes[name]
        if not all(isinstance(form, dict) for form in forms.values()):
            return validated(Recipe, forms, f"{path}, recipes.{name}")
        if profile not in forms:
            raise InputError(f"{path}: add [recipes.{name}.{profile}], or choose another --profile.")
        return validated(Recipe, forms[profile], f"{path}, recipes.{name}.{profile}")

    @cached_property
    def recipe_files(self) -> list[Path]:
        return [*self._find("reproductions/*.toml"), *self._find("reproductions/*/*.toml")]

    @cached_property
    def _recipes(self) -> dict[str, tuple[Path, dict[str, Any]]]:
        return _read_recipes(self.recipe_files)

    def _find(self, pattern: str) -> Iterator[Path]:
        for folder in self.folders:
            yield from (path for path in sorted(folder.glob(pattern)) if not path.name.startswith("."))


def anchored(parameters: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The parameters, with each path made absolute from `folder`."""
    return {
        name: str((folder / Path(str(value)).expanduser()).resolve())
        if value and is_path_parameter(name.rpartition(".")[2])
        else value
        for name, value in parameters.items()
    }


def _model(name: str, fields: dict[str, Any], source: Path, where: object) -> ModelDefinition:
    model = validated(ModelDefinition, fields | {"name": name, "source": source}, where)
    return model.model_copy(
        update={
            "weights": model.weights and source.parent / model.weights.expanduser(),
            "parameters": anchored(model.parameters, source.parent),
            "profiles": {key: anchored(values, source.parent) for key, values in model.profiles.items()},
        }
    )


def _read_recipes(files: Iterable[Path]) -> dict[str, tuple[Path, dict[str, Any]]]:
    found = []
    for path in files:
        recipes = read_toml(path).get("recipes", {})
        if not isinstance(recipes, dict) or not all(isinstance(forms, dict) for forms in recipes.values()):
            raise InputError(f"{path}: write each recipe as a table, such as [recipes.mine].")
        found += [(name, path, (path, forms)) for name, forms in recipes.items()]
    return _by_name("recipe", found)


def _by_name(kind: str, entries: Iterable[tuple[str, Path, T]]) -> dict[str, T]:
    found: dict[str, tuple[Path, T]] = {}
    for name, path, value in entries:
        if name in found:
            raise InputError(f'Two {kind}s are named "{name}": {found[name][0]} and {path}. Rename one.')
        found[name] = path, value
    return {name: value for name, (_, value) in found.items()}


def _definition_file(kind: str, name: str, known: dict[str, Path], where: str, beside: Path | None) -> Path:
    if name in known:
        return known[name]
    path = (beside or Path()) / Path(name).expanduser()
    if path.suffix.lower() == ".toml" and path.is_file():
        return path.resolve()
    if path.suffix.lower() == ".toml" or "/" in name:
        raise InputError(f"{where + ': ' if where else ''}no {kind} at {path}. Check the path.")
    raise unknown_name(kind, name, known, where)


def _joined(earlier: Any, later: Any, where: str) -> Any:
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    if isinstance(earlier, dict) and isinstance(later, dict) and not earlier.keys() & later.keys():
        return earlier | later
    raise InputError(f"{where}: a grid, or another file in this folder, defines the same name. Keep one.")
