"""`vitscale search`: find the stored images that fit a sentence."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from vitscale.cli.parser import Parser, positive
from vitscale.data.problems import printable
from vitscale.store.json_files import as_json
from vitscale.training.configuration import source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    parser.add_source_flags(False, "text.tokenizer")
    add("file", type=Path, metavar="FILE", help="What `vitscale embed` wrote with that model.")
    add("sentences", nargs="+", metavar="SENTENCE", help="Put each in quotes.")
    add("--top", type=positive, default=10, metavar="K", help="Images to show. Default: 10.")
    add("--json", action="store_true", help="Print a JSON line for each sentence.")
    flags = parser.parse(args)
    path, sentences, top, wants_json = map(flags.pop, ("file", "sentences", "top", "json"))

    from vitscale.evaluation.search import search

    with redirect_stdout(sys.stderr):  # stdout is kept for the results.
        found = search(*source_config(flags), path, sentences, top)
    for sentence, hits in zip(sentences, found, strict=True):
        if wants_json:
            print(as_json({"text": sentence, "hits": [hit._asdict() for hit in hits]}))
        else:
            lines = (f"  {h.cosine:6.3f}  {printable(h.key)}  in {printable(h.file)}" for h in hits)
            print(printable(sentence), *lines, sep="\n")
