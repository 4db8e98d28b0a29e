"""`vitscale inspect`: draw a model's filters, positions and attention."""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import make_folder
from vitscale.training.configuration import source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_source_flags()
    add = parser.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGE", help="Image files, or folders of them.")
    add("--output", type=Path, required=True, metavar="DIR", help="The folder for the figures.")
    parser.add_overwrite()
    flags = parser.parse(args)
    paths, folder, overwrite = (flags.pop(name) for name in ("images", "output", "overwrite"))

    from vitscale.evaluation.inspection import find_images, inspect

    images, (config, source) = find_images(paths), source_config(flags)
    make_folder(folder)
    for path in inspect(config, source, images, folder, overwrite):
        print(f"Wrote {path}")
