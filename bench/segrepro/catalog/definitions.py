"""The schema of models, datasets, recipes and runs."""

import math
import sys
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from segrepro.catalog.loss_terms import CROSS_ENTROPY, canonical_loss, loss_terms
from segrepro.errors import InputError
from segrepro.files import read_text
from segrepro.protocols import MAX_CLASSES, Average, Modality

Profile = Literal["demo", "quick", "fast", "paper"]
Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
SplitName = Literal["train", "val", "test"]
Size = tuple[PositiveInt, PositiveInt]
"""Height, width."""
Share = Annotated[float, Field(ge=0, le=1)]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


class Definition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class FeatureDefinition(Definition):
    """What `cache_features` needs to know of a model without building it."""

    name: str
    """Models whose adapters are in one module share a cache when this name and these parameters agree."""
    parameters: tuple[str, ...]
    """Those that decide what the frozen trunk computes."""
    values_per_pixel: dict[str, PositiveFloat] = {}
    """Cached values for each input pixel, under TRUNK, `frozen_stages` or `default`. For `plan` alone."""


class FeatureView(Definition):
    """How a whole image is shown to a trunk. The fields are the recipe's."""

    resize: Size | None = None
    shorter_side: PositiveInt | None = None
    longer_side: PositiveInt | None = None
    flip: bool = False

    def resized(self, height: float, width: float) -> tuple[float, float]:
        if self.resize:
            return self.resize
        factor = self.shorter_side / min(height, width) if self.shorter_side else 1.0
        factor = min(factor, (self.longer_side or math.inf) / max(height, width))
        return height * factor, width * factor


class ModelDefinition(Definition):
    """One file under models/. Its name is the file's stem."""

    name: str
    source: Path | None = None
    adapter: ImportPath
    version: int = 1
    """Raised by any change to the adapter that changes its numbers."""
    description: str = ""
    modality: Modality = "rgb"
    recipe: str | None = None
    """How to train it; empty for a model with nothing of its own to train. Without one, a model that
    has `weights` or a `path` is ready as it is, and any other takes the `default` recipe."""
    proposes: bool = False
    """It is a Proposer, so its boxes are stored once for every run that uses them."""
    parameters: dict[str, Any] = {}
    """The adapter's keyword arguments. One named `path` or `*_path` is a file or folder, relative to
    this definition, whose contents go into the keys of jobs."""
    profiles: dict[Profile, dict[str, Any]] = {}
    """The parameters that differ in each profile."""
    parts: dict[str, str] = {}
    """Models that are built first, and passed to the adapter under these keywords."""
    costs: dict[str, PositiveFloat] = {}
    """Forward GFLOP per megapixel, under the first of TRUNK-PROFILE, TRUNK, PROFILE and `default`."""
    features: FeatureDefinition | None = None
    """Given if the adapter is `Cacheable`."""
    part_recipes: dict[str, str] = {}
    """The recipes of parts that train differently within this model."""
    weights: Path | None = None
    """A checkpoint to start from, or to evaluate."""
    deviations: tuple[str, ...] = ()
    """How it departs from its paper in every profile."""

    def own_recipe(self) -> str:
        if self.recipe is not None:
            return self.recipe
        ready = self.weights or (self.parameters.get("path") and not self.parameters.get("new_head"))
        return "" if ready else "default"


class Archive(Definition):
    urls: tuple[str, ...]
    """The official address, then mirrors."""
    filename: str
    checksum: str | None = None
    """`sha256:…`, `sha1:…` or `md5:…`."""
    size_bytes: int | None = None
    into: str = "."
    """Where it unpacks, under the data folder."""
    login: bool = False


class DatasetDefinition(Definition):
    """One file under datasets/. Its name is the file's stem."""

    name: str
    source: Path | None = None
    reader: str
    """A built-in format's name, or `pkg.module:Class`."""
    version: int = 1
    description: str = ""
    root: Path | None = None
    """Where the files are, relative to this definition. Without it, they are under `--data`."""
    classes: Annotated[tuple[str, ...], Field(max_length=MAX_CLASSES)] = ()
    """Empty where the format has its own class list."""
    splits: dict[SplitName, NonNegativeInt] = {}
    """The size of each whole split, where it is known."""
    report_split: SplitName | None = None
    average: Average = "union"
    exclude: tuple[str, ...] = ()
    """The names of classes that are trained and counted, but left out of the means."""
    partial: bool = False
    """Declares that only some of the listed files are present."""
    demo: str | None = None
    """The generated dataset that stands in for this one in the demo profile."""
    options: dict[str, Any] = {}
    """The reader's own settings."""
    archives: tuple[Archive, ...] = ()
    credit: str = ""
    terms: str = ""

    @property
    def mean_rule(self) -> dict[str, Any]:
        """For identities, which leave out `exclude` while it is empty."""
        return {"average": self.average} | ({"exclude": sorted(self.exclude)} if self.exclude else {})

    @property
    def is_users_own(self) -> bool:
        """It is real data, with no generated stand-in for the demo profile to use."""
        return not self.demo and self.reader != "demo"


SEGMENTER_FIELDS = (
    "loss",
    "focal_gamma",
    "ohem_threshold",
    "ohem_share",
    "aux_weight",
    "rotation",
    "augment",
)
"""The fields of a recipe that mean nothing to a model that trains on boxes."""


class Recipe(Definition):
    """How to train. docs/recipes.md explains each field."""

    optimizer: Literal["sgd", "adamw"] = "adamw"
    lr: PositiveFloat
    head_lr_factor: PositiveFloat = 1.0
    bias_lr_factor: PositiveFloat = 1.0
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine", "poly"] = "constant"
    poly_power: PositiveFloat = 0.9
    warmup: Share = 0.0
    drops: tuple[Share, ...] = ()
    batch_size: PositiveInt = 1
    epochs: PositiveFloat | None = None
    steps: PositiveInt | None = None
    max_steps: PositiveInt | None = None

    regions: Literal["image", "proposals", "objects"] = "image"
    region_min_iou: Share = 0.5
    region_max_aspect: PositiveFloat = 3.0
    region_margin: PositiveFloat = 1.0
    whole_image_share: Share = 0.0
    resize: Size | None = None
    shorter_side: PositiveInt | None = None
    longer_side: PositiveInt | None = None
    scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (1.0,)
    crop: Size | None = None
    flip: bool = True
    colour_jitter: Share = 0.0
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    blur: Annotated[float, Field(ge=0, le=32)] = 0.0
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    augment: tuple[ImportPath, ...] = ()
    cache_features: bool = False
    pad_to_compile: bool = True

    loss: str = CROSS_ENTROPY
    focal_gamma: NonNegativeFloat = 2.0
    ohem_threshold: Share = 0.7
    ohem_share: Share = 1 / 16
    aux_weight: NonNegativeFloat = 0.0

    rare_class_share: Share = 0.0
    class_weight_power: NonNegativeFloat = 0.0
    class_weights_on: Literal["images", "samples"] = "images"
    freeze_norm: bool = False
    norm_batches: NonNegativeInt = 0
    weight_average: Share = 0.0

    holdout: NonNegativeInt = 100
    validations: PositiveInt = 10
    select: Literal["last", "best"] = "last"

    _hook_files: dict[str, str] = PrivateAttr(default={})
    """Where this machine has each hook's code, which is no part of what the recipe means."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("give epochs or steps (with both, the longer one holds)")
        if self.select == "best" and not self.holdout:
            raise ValueError('select = "best" needs held-out images: set holdout above 0')
        random = {
            "scales=[1]": self.scales != (1,),
            "crop=[]": self.crop,
            "regions=image": self.regions != "image",
            **{f"{name}={'[]' if name == 'augment' else 0}": True for name in self.augmentations},
        }
        if self.cache_features and (changes := [change for change, needed in random.items() if needed]):
            raise ValueError(
                "cached features can follow a flip, but no other random change to an image. "
                f"Set {' and '.join(changes)}, or cache_features=false"
            )
        return self

    @field_validator("resize", "crop", mode="before")
    @classmethod
    def _empty_is_none(cls, size: Any) -> Any:
        """TOML has no null with which to turn these off."""
        return None if size in ("", []) else size

    @field_validator("loss", mode="before")
    @classmethod
    def _one_spelling(cls, loss: Any) -> str:
        return canonical_loss(loss)

    @field_validator("augment", mode="before")
    @classmethod
    def _listed(cls, hooks: Any) -> Any:
        return () if hooks in (None, "", "none") else [hooks] if isinstance(hooks, str) else hooks

    @property
    def augmentations(self) -> list[str]:
        """The fields in use that change a sample after it is cropped and flipped."""
        names = ("colour_jitter", "hue_jitter", "blur", "rotation", "augment")
        return [name for name in names if getattr(self, name)]

    @property
    def hooks(self) -> tuple[str, ...]:
        """The user's own losses and augmentations, as `module:function`."""
        return (*(name for name in loss_terms(self.loss) if ":" in name), *self.augment)

    def hook_file(self, hook: str) -> str:
        """Empty for a hook that is imported as any module is."""
        return self._hook_files.get(hook, "")

    @property
    def view(self) -> FeatureView:
        return FeatureView(resize=self.resize, shorter_side=self.shorter_side, longer_side=self.longer_side)

    def stretched(self, factor: float) -> Self:
        """The same recipe, `factor` times as long."""
        lengths = {name: n and math.ceil(n * factor) for name, n in self if name in ("steps", "max_steps")}
        return self.model_copy(update=lengths | {"epochs": self.epochs and self.epochs * factor})

    def held_out(self, images: int) -> int:
        """A small training split gives up a fifth of its images at most."""
        return min(self.holdout, images // 5)

    def scheduled_steps(self, images: int) -> int:
        """The schedule's length on a training split of this size. `max_steps` cuts it short."""
        samples = (self.epochs or 0) * (images - self.held_out(images))
        return max(self.steps or 1, math.ceil(samples / self.batch_size))

    def is_shorter_than(self, whole: "Recipe", images: int) -> bool:
        """Whether this recipe cuts `whole` short. A larger holdout or another batch size is no cut."""
        steps, full = (
            self.total_steps(images),
            whole.model_copy(update={"holdout": self.holdout}).scheduled_steps(images),
        )
        return (steps + 1) * self.batch_size <= (full - 1) * whole.batch_size or steps < self.scheduled_steps(
            images
        )

    def total_steps(self, images: int) -> int:
        return min(self.scheduled_steps(images), self.max_steps or sys.maxsize)


class EvaluationOptions(Definition):
    """How to evaluate. Whatever differs from these defaults is part of the result's protocol."""

    warp: Size | None = None
    """Label the image at this size, then resize the labels back by nearest neighbour (ADE20K's kit)."""
    test_scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (1.0,)
    test_flip: bool = False
    window: PositiveInt | None = None
    window_stride: PositiveInt | None = None
    crf: bool = False
    boundary: bool = False
    hd95: bool = False
    average: Average | None = None
    """Overrides the dataset's rule."""
    oracle: bool = False
    """Tell the model which classes each image holds."""
    max_images: PositiveInt | None = None
    """Score an evenly spaced sample of the split, which makes the result a stand-in."""


class RunDefinition(Definition):
    """A model, trained and evaluated on a dataset."""

    model: str
    dataset: str
    recipe: str | None = None
    """Defaults to the model's own."""
    split: SplitName | None = None
    """Defaults to the dataset's reported split."""
    parts: dict[str, str] = {}
    """For a composed model: the run that trains each part."""
    proposals: str | None = None
    """The run whose proposals this one trains on."""
    start_from: str | None = None
    """The run whose weights this one starts from."""
    set: dict[str, Any] = {}
    """Settings, as `--set` takes them."""
    profiles: dict[Profile, dict[str, Any]] = {}
    """Further settings in each profile."""
    schedule_factor: PositiveFloat = 1.0
    """Multiplies the recipe's length, after all settings."""
    seeds: PositiveInt = 1
    """How many to train where `--seeds` asks for fewer."""
    varied: tuple[str, ...] = ()
    """The settings that set it apart in a grid, and that `--set` may therefore not change."""
    max_seeds: PositiveInt | None = None
    """Caps `--seeds`."""
    control: str | None = None
    """A trivial run, such as a linear head, that this one must beat before it may decide a paper's claim."""
    deviations: tuple[str, ...] = ()


Schema = TypeVar("Schema", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def validated(schema: type[Schema], fields: dict[str, Any], where: object) -> Schema:
    """Build a definition, or say which field of which file is wrong."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise InputError("\n".join(_explain(fault, where) for fault in error.errors())) from None


def _explain(fault: Any, where: object) -> str:
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = {name for schema in Definition.__subclasses__() for name in schema.model_fields}
        near = get_close_matches(str(fault["loc"][-1]), known - {fault["loc"][-1]}, n=1)
        return f"{where}, {field}: unknown field. " + (f'Did you mean "{near[0]}"?' if near else "Remove it.")
    message = fault["msg"].removeprefix("Value error, ")
    found = "" if isinstance(fault["input"], dict) else f" (found {fault['input']!r:.200})"
    return f"{where}{', ' if field else ''}{field}: {message}{found}."
