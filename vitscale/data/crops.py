"""Random boxes: the Inception crop, as torchvision and as TensorFlow draw it."""

import math
import random

from vitscale.data.decoding import Box

Range = tuple[float, float]


def random_box(
    width: int, height: int, scale: Range, ratio: Range, rng: random.Random
) -> Box | None:
    """A uniform fraction of the area and a log-uniform aspect, given ten tries to fit."""
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return _placed(w, h, width, height, rng)
    return None


def random_box_by_height(
    width: int, height: int, scale: Range, ratio: Range, rng: random.Random
) -> Box | None:
    """A uniform aspect, then a uniform height among those that fit. It favours small crops."""
    for _ in range(10):
        aspect = rng.uniform(*ratio)
        least, most = (round(math.sqrt(width * height * each / aspect)) for each in scale)
        most = min(most, height, int(width / aspect))
        if max(1, least) <= most:
            h = rng.randint(max(1, least), most)
            return _placed(max(1, round(h * aspect)), h, width, height, rng)
    return None


def widest_box(width: int, height: int, ratio: Range) -> Box:
    w = max(1, min(width, round(height * ratio[1])))
    h = max(1, min(height, round(width / ratio[0])))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _placed(w: int, h: int, width: int, height: int, rng: random.Random) -> Box:
    left, top = rng.randint(0, width - w), rng.randint(0, height - h)
    return left, top, left + w, top + h
