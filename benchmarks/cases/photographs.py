"""ImageNet-like shards, cut from the photographs that scikit-image ships."""

import io
import random
from pathlib import Path

import skimage.data
from PIL import Image

from vitscale.data.sets.pack import pack

_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500))
_BYTES = 110_000
_DISTINCT = 64


def pack_photographs(folder: Path, count: int) -> Path:
    """JPEGs of about 500x375 and 110 kB, a quarter of them with subsampled colour."""
    data = skimage.data
    arrays = data.astronaut(), data.coffee(), data.chelsea(), data.rocket()
    photographs = [Image.fromarray(array) for array in (*arrays, data.stereo_motorcycle()[0])]
    rng = random.Random(0)
    jpegs = [_jpeg(rng.choice(photographs), rng) for _ in range(min(count, _DISTINCT))]
    for number in range(count):
        path = folder / "images" / f"class-{number % 8}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpegs[number % len(jpegs)])
    pack(folder / "images", folder / "shards", samples_per_shard=1024, seed=0, workers=1)
    return folder / "shards"


def _jpeg(photograph: Image.Image, rng: random.Random) -> bytes:
    width, height = rng.choice(_SIZES)
    zoom = min(photograph.width / width, photograph.height / height) * rng.uniform(0.9, 1)
    left = rng.uniform(0, photograph.width - zoom * width)
    top = rng.uniform(0, photograph.height - zoom * height)
    box = left, top, left + zoom * width, top + zoom * height
    image = photograph.resize((width, height), Image.Resampling.LANCZOS, box)
    subsampling = rng.choice(["4:4:4", "4:4:4", "4:4:4", "4:2:0"])

    def encode(quality: int) -> bytes:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality, subsampling=subsampling)
        return file.getvalue()

    return min(map(encode, range(90, 101)), key=lambda jpeg: abs(len(jpeg) - _BYTES))
