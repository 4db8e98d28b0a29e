"""`vitscale pack`: write images as shuffled WebDataset shards."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vitscale.cli.parser import Parser, positive, take_section
from vitscale.config import DataConfig
from vitscale.runtime.processes import cleaning_up_on_term

_DATA_SETTINGS = (
    "labels",
    "key_column",
    "label_column",
    "label_field",
    "image_field",
    "classes",
    "task",
    "ignore_index",
    "mask_format",
    "masks_drawn_on",
    "boxes_drawn_on",
    "wrong_sizes",
    "check_manifest",
)


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("source", help="A folder of images or Parquet files, hf://datasets/ORG/NAME, or tars.")
    add("dest", type=Path, help="A new folder for the shards.")
    add(
        "--val_fraction",
        type=_fraction,
        default=0,
        metavar="FRACTION",
        help="Hold out this fraction of each class, in DEST/val.",
    )
    add("--max_side", type=positive, metavar="PIXELS", help="Reduce images with a longer side.")
    add("--short_side", type=positive, metavar="PIXELS", help="Reduce to this short side.")
    add("--list", metavar="FILE", help="Take only the images that this list or table names.")
    add("--white_level", type=positive, metavar="VALUE", help="Write 8-bit PNGs with this white.")
    add("--unlabelled", action="store_true", help="Pack the images alone.")
    parser.add_only()
    add("--skip_unreadable", action="store_true", help="Decode all, and leave out those that fail.")
    add("--samples_per_shard", type=positive, default=2000, metavar="N", help="Default: 2000.")
    add("--seed", type=int, default=0, help="Seed of the shuffle. Default: 0.")
    add("--workers", type=positive, metavar="N", help="Default: one for each CPU.")
    parser.add_overwrite()
    parser.add_settings((f"data.{name}", DataConfig.model_fields[name]) for name in _DATA_SETTINGS)
    options = parser.parse(args)
    data = DataConfig.parse(
        take_section(options, "data") | {"train_list": options.pop("list")}, section="data"
    )

    from vitscale.data.sets.pack import pack

    with cleaning_up_on_term():
        packed = pack(**options, data=data)
    for folder, manifest in packed.items():
        images, shards = sum(manifest.shards.values()), len(manifest.shards)
        packed_what = _counted(images, "image", "images")
        if stores := manifest.packed.items():
            kinds = (f"{n} of {_counted(len(each.ids), 'class', 'classes')}" for n, each in stores)
            packed_what += f" with {' and '.join(kinds)}"
        elif manifest.classes and manifest.task != "regression":
            packed_what += f" of {_counted(len(manifest.classes), 'class', 'classes')}"
        print(f"Packed {packed_what} into {_counted(shards, 'shard', 'shards')} in {folder}")


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a fraction below 1, such as 0.05")
