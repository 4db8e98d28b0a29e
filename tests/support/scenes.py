"""Small images of coloured discs, with their masks."""

import numpy as np
from PIL import Image, ImageDraw

SMALL = {"model.name": "Ti/4", "model.image_size": 16, "model.depth": 2, "model.width": 20}
SMALL |= {"model.heads": 2, "train.batch_size": 12, "data.workers": 0, "log.every": 1}


def draw_scenes(folder, count, ids=(0, 1, 2), all_ignored=()):
    """Write folder/images and folder/masks. Sizes vary, and each mask has ignored rows."""
    rng = np.random.default_rng(count)
    for name in "images", "masks":
        (folder / name).mkdir(parents=True)
    for number in range(count):
        width, height = rng.integers(20, 56, 2).tolist()
        drawing = Image.new("L", (width, height))
        for label in 1, 2:
            x, y = rng.integers(width - 12), rng.integers(height - 12)
            ImageDraw.Draw(drawing).ellipse((x, y, x + 18, y + 18), label)
        classes = np.array(drawing)
        pixels = 150 * np.eye(3)[classes] + rng.integers(90, size=(height, width, 3))
        mask = np.array(ids, np.uint8)[classes]
        mask[: height if number in all_ignored else rng.integers(height // 2)] = 255
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{number}.jpg")
        Image.fromarray(mask).save(folder / "masks" / f"{number}.png")
    return folder


def as_data(train, val=None):
    data = {"data.train": str(train / "images"), "data.labels": str(train / "masks")}
    if val:
        data |= {"data.val": str(val / "images"), "data.val_labels": str(val / "masks")}
    return data
