"""Hugging Face datasets: a folder of images with a metadata table, or parquet files that hold the images."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from segrepro.errors import InputError, unknown_name
from segrepro.files import digest, read_text
from segrepro.progress import track
from segrepro.readers.exports.indexed import Indexed, expecting, image_ids, library, samples
from segrepro.readers.exports.survey import split_named_by
from segrepro.readers.folder import Found
from segrepro.readers.io.pairing import MASK_SUFFIXES, is_litter
from segrepro.readers.layout import POOL
from segrepro.sheets import read_sheet

_PHOTO_COLUMNS = ("file_name", "image", "pixel_values", "img", "rgb", "photo")
_MASK_COLUMNS = ("label", "labels", "mask", "annotation", "segmentation", "segmentation_mask", "seg", "gt")
_SIGNATURES = {
    b"\xff\xd8": ".jpg",
    b"II": ".tif",
    b"MM": ".tif",
    b"BM": ".bmp",
    b"GI": ".gif",
    b"RI": ".webp",
}
_ROWS_AT_ONCE = 32

Pair = tuple[Path, Path | None]
"""A photo, and its mask if it has one."""


class _Table(Indexed):
    """Rows with a photo and a mask. The options `images` and `masks` name their columns."""

    def choose_columns(self, pictures: Sequence[str], where: Path) -> tuple[str, str | None]:
        """Among the columns that hold pictures, the photos' and the masks'."""
        by_name = {name.lower().removesuffix("_file_name"): name for name in pictures}
        for option in filter(None, (self.options.images, self.options.masks)):
            if option not in pictures and option not in by_name:
                raise unknown_name("column of pictures", option, pictures, str(where))

        def column(option: str | None, usual: Sequence[str], taken: str | None) -> str | None:
            free = [name for name in pictures if name != taken]
            named = [by_name[name] for name in usual if by_name.get(name) in free]
            choices = [by_name.get(option, option)] if option else named or free
            if len(choices) > 1:
                raise InputError(
                    f"{where} has pictures in the columns {', '.join(pictures)}. Name the right two "
                    f"{self.among_options}, as `images` and `masks`. For example, "
                    f'`{"masks" if usual is _MASK_COLUMNS else "images"} = "{choices[0]}"`.'
                )
            return choices[0] if choices else None

        usual_mask = self.options.masks or next((name for name in _MASK_COLUMNS if name in by_name), "")
        photo = column(self.options.images, _PHOTO_COLUMNS, by_name.get(usual_mask, usual_mask))
        if photo is None:
            raise InputError(
                f"{where} has no column of photos. Give it an Image column of photos and one of masks."
            )
        return photo, column(self.options.masks, _MASK_COLUMNS, photo)

    def labelled_rows(self, pairs: Sequence[Pair], split: str, where: Path) -> Found:
        """Rows without a mask are left out, unless they are the whole of a test split."""
        kept = [pair for pair in pairs if pair[1]]
        if not kept and split != "test":
            raise InputError(f"{where} has no masks. They must be images, in a column of their own.")
        if kept and len(kept) < len(pairs):
            self.remarks.append(
                f"{len(pairs) - len(kept):,} rows of {where.name} have no mask, so are left out."
            )
        by_id = dict(zip(image_ids([photo for photo, _ in kept or pairs], where), kept or pairs, strict=True))
        masks = {image_id: mask for image_id, (_, mask) in by_id.items() if mask}
        return samples({image_id: photo for image_id, (photo, _) in by_id.items()}, masks)


class ImageFolder(_Table):
    kind = "image-folder"

    def read_index(self) -> dict[str, Found]:
        index = {}
        for split, [path] in self.index_files().items():
            with expecting("the format of an image folder's metadata", path):
                rows = _metadata(path)
                pictures = dict.fromkeys(name for row in rows for name in row if _is_file_name(row[name]))
                photo, mask = self.choose_columns(list(pictures), path)
                names = [(row[photo], row.get(mask or "")) for row in rows]
                pairs = [
                    (_beside(path, own), _beside(path, other) if other else None) for own, other in names
                ]
            # One table may list the folders of several splits.
            parts: dict[str, list[Pair]] = {}
            for pair in pairs:
                folder = os.path.relpath(pair[0].parent, path.parent)
                parts.setdefault(split_named_by(folder) if split == POOL else split, []).append(pair)
            for name, part in ({split: pairs} if POOL in parts else parts).items():
                index[name] = self.labelled_rows(part, name, path)
        return index


class Parquet(_Table):
    """Parquet is read a group of rows at a time, which would make each shuffled sample cost hundreds.

    So the files inside are copied out once, unchanged, and read like any others.
    """

    kind = "parquet"

    def read_index(self) -> dict[str, Found]:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segrepro" / "parquet"
        own, index = cache / digest(str(self.root.resolve())), {}
        for split, shards in self.index_files(shards=True).items():
            stamps = [(each.name, each.stat().st_size, each.stat().st_ctime_ns) for each in shards]
            choice = own / f"{split}-{digest([self.options.images, self.options.masks, self.options.files])}"
            folder = choice / digest(stamps)
            try:
                if not folder.exists():
                    own.mkdir(parents=True, exist_ok=True)
                    with FileLock(own / ".lock"):
                        self._unpack(shards, split, folder)
            except OSError as error:
                raise InputError(
                    f"Cannot unpack {shards[0]} into {cache}: {error}. Set XDG_CACHE_HOME to another folder."
                ) from error
            masks = {path.stem: path for path in (folder / "masks").iterdir()}
            pairs = [(path, masks.get(path.stem)) for path in sorted((folder / "images").iterdir())]
            index[split] = self.labelled_rows(pairs, split, shards[0])
        return index

    def _unpack(self, shards: list[Path], split: str, folder: Path) -> None:
        if folder.exists():  # another process did it while this one waited
            return
        shutil.rmtree(folder.parent, ignore_errors=True)  # the copies of older files
        folder.parent.mkdir()
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft, stems = Path(scratch, "draft"), {}
            for kind in "images", "masks":
                (draft / kind).mkdir(parents=True)
            rows = (
                row for shard in track(shards, f"Unpacking {split}", len(shards)) for row in self._rows(shard)
            )
            for number, (name, *contents) in enumerate(rows):
                stem = f"{split}_{number:06d}"
                stems[stem] = PureWindowsPath(name).stem
                for kind, content in zip(("images", "masks"), contents, strict=True):
                    if content:
                        (draft / kind / f"{stem}{_SIGNATURES.get(content[:2], '.png')}").write_bytes(content)
            own = {stem.casefold() for stem in stems.values() if stem and not is_litter(stem)} - stems.keys()
            if len(own) == len(stems):
                for path in list(draft.glob("*/*")):
                    path.rename(path.with_stem(stems[path.stem]))
            draft.rename(folder)

    def _rows(self, shard: Path) -> Iterator[tuple[str, bytes | None, bytes | None]]:
        """Each row's file name, photo and mask."""
        with (
            expecting("the parquet format", shard),
            library("pyarrow.parquet", "parquet").ParquetFile(shard) as file,
        ):
            pictures = [each.name for each in file.schema_arrow if _holds_pictures(str(each.type))]
            photo, mask = self.choose_columns(pictures, shard)
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[photo, *filter(None, [mask])]):
                for row in batch.to_pylist():
                    if not row[photo]:
                        raise InputError(f"{shard} has a row with no photo. Remove it.")
                    name = row[photo]["path"] if isinstance(row[photo], dict) else None
                    yield name or "", self._contents(row[photo], shard), self._contents(row.get(mask), shard)

    def _contents(self, cell: Any, shard: Path) -> bytes | None:
        if isinstance(cell, dict) and cell["path"] and not cell["bytes"]:
            raise InputError(
                f"{shard} names {cell['path']} without holding it. Embed the files with "
                "datasets.table.embed_table_storage, or list them in a metadata.csv."
            )
        return cell["bytes"] if isinstance(cell, dict) else cell


def _holds_pictures(arrow_type: str) -> bool:
    return arrow_type.endswith("binary") or (arrow_type.startswith("struct<") and "bytes: " in arrow_type)


def _is_file_name(cell: object) -> bool:
    return (
        isinstance(cell, str)
        and f".{cell.rpartition('.')[2].strip().lower()}" in MASK_SUFFIXES
        and "." in cell
    )


def _beside(table: Path, name: str) -> Path:
    return table.parent / name.strip().replace("\\", "/")


def _metadata(path: Path) -> Sequence[dict[str, Any]]:
    if path.suffix == ".parquet":
        return library("pyarrow.parquet", "parquet").ParquetFile(path).read().to_pylist()
    text = read_text(path)
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    headings: Iterable[str] = ("file_name", "image_file_name", *re.findall(r"\w+_file_name", text[:4096]))
    sheet = next(filter(None, (read_sheet(text, path, [heading]) for heading in headings)), None)
    if not sheet:
        raise InputError(f"{path} has no rows under a file_name heading. Add them.")
    return [cells for _, cells in sheet]
