"""`vitscale export` writes a model as a folder that another library loads."""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.training.configuration import source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_source_flags()
    parser.add_argument("folder", type=Path, metavar="DIR", help="A new folder for the model.")
    parser.add_argument(
        "--format", required=True, help="timm, transformers, onnx, peft, or a plug-in's."
    )
    parser.add_argument(
        "--headless",
        action="store_true",
        help="Leave the head, or the text tower and projection, out.",
    )
    parser.add_overwrite()
    flags = parser.parse(args)
    overwrite = flags.pop("overwrite")
    folder, library, headless = (flags.pop(name) for name in ("folder", "format", "headless"))
    config, source = source_config(flags)

    from vitscale.weights.exporting import export

    with cleaning_up_on_term():
        export(source, config, folder, library, headless, overwrite)
    print(f"Exported {source.name} for {library} to {folder}")
