"""`vitscale embed`: save the features of images, or of texts, to a file."""

from collections.abc import Sequence
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import prepare_outputs
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.training.configuration import run_config_and_source, source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_source_flags(True, "ds_config", "model.projection", "eval.block", "text.tokenizer")
    parser.add_overwrite()
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="Folders of images, or shards.")
    add("--text", action="store_true", help="DATA is text files. Embed each of their lines.")
    add("--output", type=Path, required=True, metavar="FILE", help="The safetensors file to write.")
    flags = parser.parse(args)
    paths, output, overwrite = (flags.pop(name) for name in ("data", "output", "overwrite"))
    is_text = flags.pop("text")
    if is_text:
        config, source = source_config(flags)
    else:
        config, found = run_config_and_source(flags, demo=False, may_resume=False)
        source = found or parser.error("give the model, as SOURCE")
    prepare_outputs(config, overwrite, output, given=paths)

    from vitscale.evaluation.embeddings import embed, embed_texts
    from vitscale.evaluation.inference import launched_world

    with cleaning_up_on_term(), launched_world() as world:
        (embed_texts if is_text else embed)(config, source, paths, output, world)
