"""`vitscale duplicates`: group near duplicates, within a set and between two."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from vitscale.cli.mislabelled import add_sets, take_arguments
from vitscale.cli.parser import Parser
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.store.json_files import as_json

_THRESHOLDS = {
    "cosine": "Embeddings this alike are duplicates. Lower it to find crops. Default: 0.95.",
    "correlation": "So are near embeddings whose thumbnails are this alike. Default: 0.996.",
}


def run(parser: Parser, args: Sequence[str]) -> None:
    add_sets(parser)
    for name, about in _THRESHOLDS.items():
        parser.add_argument(f"--{name}", type=float, default=argparse.SUPPRESS, help=about)
    flags = parser.parse(args)
    wants_json, folder = flags.pop("json"), flags["folder"]
    given = {name: flags.pop(name) for name in _THRESHOLDS if name in flags}

    from vitscale.evaluation.duplicates import Likeness, find_duplicates, in_words
    from vitscale.evaluation.page import REPORT

    with cleaning_up_on_term(), redirect_stdout(sys.stderr):  # stdout is kept for the results.
        counts = find_duplicates(likeness=Likeness(**given), **take_arguments(flags))
    advice = f"Look at {folder / REPORT}, and train with --data.train_list {counts['list']}"
    print(as_json(counts) if wants_json else "\n".join([*in_words(counts), advice]))
