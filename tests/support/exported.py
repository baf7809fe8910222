"""Small datasets on disk, as annotation tools and hubs export them."""

import io
import json

import numpy as np
from PIL import Image

from user_folders import opened, save_photo, write

SIZE = (20, 30)


def square(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def filled(*boxes, size=SIZE):
    """A mask from (id, left, top, right, bottom), the last on top."""
    mask = np.zeros(size, int)
    for value, left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = value
    return mask


def labels_of(folder_or_toml, split="val"):
    found = opened(folder_or_toml).split(split)
    return {image_id: found.labels(index).tolist() for index, image_id in enumerate(found.ids)}


def coco(path, photos, drawn, categories=((1, "cat"), (3, "dog")), size=SIZE):
    """`drawn` gives the (category, segmentation) pairs of each file name. `photos` is where those go."""
    images, annotations = [], []
    for number, (name, shapes) in enumerate(drawn.items()):
        if photos:
            save_photo(photos / name, size)
        images.append({"id": number, "file_name": name, "height": size[0], "width": size[1]})
        for category, segmentation in shapes:
            fields = {"image_id": number, "category_id": category, "bbox": [2, 2, 4, 4]}
            annotations.append({"id": len(annotations), "segmentation": segmentation, **fields})
    listed = [dict(zip(("id", "name", "supercategory"), each, strict=False)) for each in categories]
    return write(path, json.dumps({"images": images, "annotations": annotations, "categories": listed}))


def brush(alpha):
    """Label Studio's run lengths of an RGBA canvas: single values apart, and longer runs as repeats."""
    values = np.dstack([np.where(alpha, shade, 0) for shade in (200, 30, 30)] + [alpha]).ravel()
    bits = [f"{len(values):032b}", f"{7:05b}", *(f"{width - 1:04b}" for width in (3, 4, 8, 16))]
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    for value, length in zip(values[starts], np.diff(starts, append=len(values)), strict=True):
        for count in [2**16] * (length // 2**16) + [length % 2**16] * bool(length % 2**16):
            bits.append(f"000000{value:08b}" if count == 1 else f"111{count - 1:016b}{value:08b}")
    text = "".join(bits)
    text += "0" * (-len(text) % 8)
    return list(int(text, 2).to_bytes(len(text) // 8))


def region(tool, label, size=SIZE, **value):
    sides = {"original_height": size[0], "original_width": size[1]}
    return {"id": label, "type": f"{tool}labels", "value": {f"{tool}labels": [label], **value}, **sides}


def task(address, *results, **fields):
    return {
        "id": 7,
        "data": {"image": address},
        "annotations": [{"result": each, **fields} for each in results],
    }


def encoded(pixels, kind="PNG", name=None):
    """A cell of Hugging Face's Image feature."""
    Image.fromarray(np.asarray(pixels, np.uint8)).save(buffer := io.BytesIO(), kind)
    return {"bytes": buffer.getvalue(), "path": name}


def parquet(path, **columns):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=100)
    return path
