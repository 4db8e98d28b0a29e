"""`vitscale probe`: fit and score a linear probe on stored features."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from vitscale.cli.knn import add_files, in_words, max_undecodable
from vitscale.cli.parser import Parser, positive
from vitscale.store.json_files import as_json


def run(parser: Parser, args: Sequence[str]) -> None:
    add_files(parser)
    add = parser.add_argument
    add("--penalty", type=float, default=1.0, help="L2 weight, sklearn's 1 / C. Default: 1.")
    add("--iterations", type=positive, default=300, help="Limit on L-BFGS steps. Default: 300.")
    options = parser.parse(args)
    wants_json, fraction = options.pop("json"), max_undecodable(options)

    from vitscale.evaluation.stored import linear_probe

    with redirect_stdout(sys.stderr):  # stdout is kept for the results.
        scores = linear_probe(**options, max_undecodable=fraction)
    print(as_json(scores) if wants_json else in_words(scores))
