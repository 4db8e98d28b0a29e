"""Sets of masks in any format, and what a run would learn from them."""

import numpy as np
from PIL import Image

from tests.support.scenes import SMALL
from tests.support.shards import encode, write_files
from vitscale.config import load_config
from vitscale.data.pipeline.batches import WholeImages
from vitscale.data.sets.opening import open_data
from vitscale.objectives.spec import spec_of
from vitscale.training.classes import settle_classes


def blocks(values, seed=0, size=(16, 24)):
    """Returns an array of 8x8 blocks, in which each of up to 6 values is found."""
    cells = np.random.default_rng(seed).permutation(np.resize(values, size[0] * size[1] // 64))
    return cells.reshape(size[0] // 8, -1).repeat(8, 0).repeat(8, 1)


def photo(seed=0, size=(16, 24), format="JPEG", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    return encode(pixels, format, **options)


def grey(values):
    return encode(np.asarray(values, np.uint8))


def with_palette(values, colours):
    mask = Image.fromarray(values.astype(np.uint8))
    mask.putpalette(np.array(colours, np.uint8).tobytes())
    return encode(mask)


def write_set(folder, masks, suffix="png", seed=0):
    """Writes these masks' bytes, each with an image. Returns the flags that train on them."""
    for number, mask in enumerate(masks):
        files = {f"images/{number}.jpg": photo(seed + number), f"masks/{number}.{suffix}": mask}
        write_files(folder, files)
    return {"data.train": str(folder / "images"), "data.labels": str(folder / "masks")}


def as_val(flags):
    return {"data.val": flags["data.train"], "data.val_labels": flags["data.labels"]}


def config_with(flags):
    return load_config(["segment/setr_naive"], SMALL | {"model.head_width": 4} | flags)


def settled(flags):
    """Returns the run's config and sets. Settling that config again must change nothing."""
    config = config_with(flags)
    config, train, val = settle_classes(config, *open_data(config.data, spec_of(config).fields))
    again, other, _ = settle_classes(config, *open_data(config.data, spec_of(config).fields))
    assert (again, other.class_names) == (config, train.class_names)
    return config, train, val


def loaded(config, samples):
    """Returns each whole mask, as evaluation gets it."""
    batches = WholeImages(samples, config, 0, 1)
    return [batches[n].fields["mask"][0].numpy() for n in range(len(samples))]


def learned(flags):
    """Returns the classes' ids and the training masks."""
    config, train, _ = settled(flags)
    return config.model.class_ids, [mask.tolist() for mask in loaded(config, train)]
