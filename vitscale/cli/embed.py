"""`vitscale embed`: save the features of images to a file."""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import prepare_outputs
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.training.configuration import run_config_and_source


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_source_flags(True, "ds_config", "model.projection", "eval.block")
    parser.add_overwrite()
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="Folders of images, or shards.")
    add("--output", type=Path, required=True, metavar="FILE", help="The safetensors file to write.")
    flags = parser.parse(args)
    paths, output, overwrite = (flags.pop(name) for name in ("data", "output", "overwrite"))
    config, source = run_config_and_source(flags, demo=False, may_resume=False)
    if source is None:
        parser.error("give the model, as SOURCE")
    prepare_outputs(config, overwrite, output, given=paths)

    from vitscale.evaluation.embeddings import embed
    from vitscale.evaluation.inference import launched_world

    with cleaning_up_on_term(), launched_world() as world:
        embed(config, source, paths, output, world)
