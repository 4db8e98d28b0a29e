"""vitscale inspect"""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import make_folder
from vitscale.cli.sources import add_source_flags, source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    add_source_flags(parser)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="Files or folders.")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="For the figures."
    )
    flags = parser.parse(args)
    paths, folder = flags.pop("images"), flags.pop("output")

    from vitscale.data.loose_images import find_images
    from vitscale.inspection.report import inspect

    images, (config, source) = find_images(paths), source_config(flags)
    make_folder(folder)
    for path in inspect(config, source, images, folder):
        print(f"Wrote {path}")
