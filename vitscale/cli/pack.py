"""vitscale pack"""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser, positive


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("folder", type=Path, help="Holds a folder of images for each class.")
    parser.add_argument("dest", type=Path, help="A new folder for the shards.")
    parser.add_argument(
        "--samples_per_shard", type=positive, default=2000, metavar="N", help="Default: 2000."
    )
    parser.add_argument("--seed", type=int, default=0, help="Seed of the shuffle. Default: 0.")
    parser.add_argument("--workers", type=positive, metavar="N", help="Default: one for each CPU.")
    options = parser.parse(args)

    from vitscale.data.pack import pack

    manifest = pack(**options)
    print(
        f"Packed {sum(manifest.shards.values()):,} images of {len(manifest.classes):,} classes "
        f"into {len(manifest.shards):,} shards in {options['dest']}"
    )
