"""vitscale export"""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.sources import add_source_flags, source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    add_source_flags(parser)
    parser.add_argument("folder", type=Path, metavar="DIR", help="A new folder for the model.")
    parser.add_argument("--format", required=True, choices=["timm", "transformers"])
    parser.add_argument("--headless", action="store_true", help="Leave the classifier out.")
    flags = parser.parse(args)
    folder, library, headless = (flags.pop(name) for name in ("folder", "format", "headless"))
    config, source = source_config(flags)

    from vitscale.weights.exporting import export

    export(source, config, folder, library, headless)
    print(f"Exported {source.name} for {library} to {folder}")
