"""`vitscale knn`: measure the k-NN accuracy of stored features."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vitscale.cli.parser import Parser, positive, take_section
from vitscale.config import DataConfig
from vitscale.store.json_files import as_json

_IN_WORDS = "top-1 {top1:.2f}%  mean of classes {mean_class_top1:.2f}%  on {samples:,} images"


def add_files(parser: Parser) -> None:
    parser.add_argument("train", type=Path, help="Labelled features, from `vitscale embed`.")
    parser.add_argument("val", type=Path, help="The labelled features to score.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_settings([("data.max_undecodable", DataConfig.model_fields["max_undecodable"])])


def max_undecodable(options: dict[str, Any]) -> float | None:
    """Take --data.max_undecodable out of `options`, and return its value."""
    return DataConfig.parse(take_section(options, "data"), section="data").max_undecodable


def in_words(scores: dict[str, float]) -> str:
    suffix = ", of which {undecodable:,} can't be decoded" if "undecodable" in scores else ""
    return (_IN_WORDS + suffix).format(**scores)


def run(parser: Parser, args: Sequence[str]) -> None:
    add_files(parser)
    usual = [10, 20, 100, 200]
    text = f"Numbers of neighbours. Default: {usual}."
    parser.add_argument("--k", type=positive, nargs="+", default=usual, help=text)
    options = parser.parse(args)

    from vitscale.evaluation.stored import knn

    with redirect_stdout(sys.stderr):  # stdout is kept for the results.
        scores = knn(options["train"], options["val"], options["k"], max_undecodable(options))
    lines = (f"k {k:<5}{in_words(of_k)}" for k, of_k in scores.items())
    print(as_json(scores) if options["json"] else "\n".join(lines))
