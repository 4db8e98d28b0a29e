"""`vitscale mislabelled`: rank a set's labels by their chance of being wrong."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vitscale.cli.parser import Parser
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.store.json_files import as_json
from vitscale.training.configuration import run_config_and_source


def add_sets(parser: Parser) -> None:
    """Add the flags of a command that looks through a training set and a validation set."""
    about = "Folders or shards, which --init embeds, or a file from `vitscale embed`."
    parser.add_argument("data.train", nargs="+", metavar="DATA", help=about)
    of_sets = "data.val", "data.val_labels", "data.train_list"
    parser.add_model_flags(True, "init", "init_ema", "ds_config", "eval.block", *of_sets)
    add = parser.add_argument
    add("--output", dest="folder", type=Path, required=True, metavar="DIR", help="A new folder.")
    add("--without_images", action="store_true", help="Use only the embeddings.")
    add("--json", action="store_true", help="Print the counts as one JSON object.")
    parser.add_overwrite()


def take_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags of `add_sets`, without --json, into a finder's arguments."""
    own = {"output": flags.pop("folder"), "overwrite": flags.pop("overwrite")}
    own["with_images"] = not flags.pop("without_images")
    config, source = run_config_and_source(flags, demo=False, may_resume=False)
    return own | {"config": config, "source": source}


def run(parser: Parser, args: Sequence[str]) -> None:
    add_sets(parser)
    flags = parser.parse(args)
    wants_json, folder = flags.pop("json"), flags["folder"]

    from vitscale.evaluation.mislabelled import find_mislabelled, in_words
    from vitscale.evaluation.page import REPORT

    with cleaning_up_on_term(), redirect_stdout(sys.stderr):  # stdout is kept for the results.
        found = find_mislabelled(**take_arguments(flags))
    if wants_json:
        print(as_json(found))
        return
    for role, counts in found.items():
        flag = "--data.labels" if role == "train" else "--data.val_labels"
        print(f"{role}: {in_words(counts)}")
        names = f" --data.classes {counts['classes']}" if "classes" in counts else ""
        print(f"  Correct the column label, and train with {flag} {counts['table']}{names}")
    print(f"The pictures are in {folder / REPORT}")
