"""Small images of coloured blocks, with their boxes in COCO's JSON."""

import json

import numpy as np
from PIL import Image, ImageDraw

CATEGORIES = {3: "red", 7: "lime", 40: "blue"}  # A block has the colour that names its class.


def draw_boxed_scenes(folder, count, empty=(), most=3, sides=(40, 72)):
    """Write folder/images and folder/boxes.json, and return the folder.

    Sizes vary. Each image has from one to `most` blocks, but those in `empty` have none.
    """
    rng, images, objects = np.random.default_rng(count), [], []
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        width, height = rng.integers(*sides, 2).tolist()
        image = Image.fromarray(rng.integers(64, size=(height, width, 3), dtype=np.uint8))
        for _ in range(0 if number in empty else rng.integers(1, most + 1)):
            category = int(rng.choice(list(CATEGORIES)))
            w, h = rng.integers(sides[0] // 4, sides[0] // 2, 2).tolist()
            x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
            ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), CATEGORIES[category])
            ids = {"id": len(objects) + 1, "image_id": 100 + number, "category_id": category}
            objects.append(ids | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
        image.save(folder / "images" / f"{number}.png")
        size = {"width": width, "height": height}
        images.append({"id": 100 + number, "file_name": f"{number}.png", **size})
    categories = [{"id": each, "name": name} for each, name in CATEGORIES.items()]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder


def as_data(train, val=None):
    """Return the data.* flags for folders that `draw_boxed_scenes` wrote."""
    data = {"data.train": str(train / "images"), "data.labels": str(train / "boxes.json")}
    if val:
        data |= {"data.val": str(val / "images"), "data.val_labels": str(val / "boxes.json")}
    return data
