"""The built-in formats. A reader's module loads only when a dataset uses it."""

from functools import reduce
from importlib import import_module
from pathlib import Path

from segrepro.catalog.definitions import DatasetDefinition
from segrepro.errors import InputError, unknown_name
from segrepro.readers.exports.survey import Survey
from segrepro.readers.folder import CLASS_LISTS, ID2LABEL
from segrepro.readers.layout import children
from segrepro.readers.reader import Reader

FORMATS = {
    "ade20k": "segrepro.readers.benchmarks.ade20k:ADE20K",
    "cityscapes": "segrepro.readers.benchmarks.cityscapes:Cityscapes",
    "coco": "segrepro.readers.exports.coco:COCO",
    "cvat": "segrepro.readers.exports.cvat:CVAT",
    "demo": "segrepro.readers.synthetic.demo:Demo",
    "folder": "segrepro.readers.folder:Folder",
    "image-folder": "segrepro.readers.exports.hugging_face:ImageFolder",
    "label-studio": "segrepro.readers.exports.label_studio:LabelStudio",
    "labelme": "segrepro.readers.exports.labelme:Labelme",
    "nyudv2": "segrepro.readers.benchmarks.nyudv2:NYUDv2",
    "parquet": "segrepro.readers.exports.hugging_face:Parquet",
    "pascal-context": "segrepro.readers.benchmarks.pascal_context:PascalContext",
    "roboflow": "segrepro.readers.exports.roboflow:Roboflow",
    "sift-flow": "segrepro.readers.benchmarks.sift_flow:SiftFlow",
    "voc": "segrepro.readers.benchmarks.voc:VOC",
    "yolo": "segrepro.readers.exports.yolo:YOLO",
}


def recognise(root: Path, definition: DatasetDefinition) -> str:
    """The format of a user's folder, from the files that only that format has."""
    if (root / "gtFine").is_dir() or (root / "leftImg8bit").is_dir():
        return "cityscapes"
    if any((root / split / "_classes.csv").is_file() for split in ("train", "valid", "test")):
        return "roboflow"
    if (root / "SegmentationClass").is_dir() or (root / "SegmentationClassPNG").is_dir():
        if (root / "labelmap.txt").is_file():
            return "cvat"
        if (root / "class_names.txt").is_file():
            return "labelme"
    if (masks := definition.options.get("masks")) and (root / str(masks)).is_dir():
        return "folder"
    lists = children(root, (*CLASS_LISTS, ID2LABEL))
    has_classes = definition.classes or "class_list" in definition.options or lists
    return Survey(root).export_format(bool(has_classes)) or "folder"


def reader_class(definition: DatasetDefinition, data: Path | None) -> type[Reader]:
    name = definition.reader
    if name == "auto":
        root = definition.root or (data and Reader.locate(definition, data))
        name = recognise(root, definition) if root else "folder"
    where = f"{definition.source or definition.name}, reader"
    if name not in FORMATS and ":" not in name:
        raise unknown_name("format", name, [*FORMATS, "auto"], where)
    module, _, attributes = FORMATS.get(name, name).partition(":")
    try:
        found: object = reduce(getattr, attributes.split("."), import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f'{where}: cannot load "{name}" ({error}). Install its package, or add its folder to PYTHONPATH.'
        ) from error
    if not (isinstance(found, type) and issubclass(found, Reader)):
        raise InputError(f'{where}: "{name}" must be a subclass of segrepro.readers.reader.Reader.')
    return found
