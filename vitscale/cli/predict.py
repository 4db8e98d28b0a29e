"""vitscale predict"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from vitscale.cli.parser import Parser, positive
from vitscale.errors import UserError
from vitscale.formats import as_json
from vitscale.training.configuration import source_config


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_source_flags()
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="Files or folders.")
    parser.add_argument("--top", type=positive, default=5, metavar="K", help="Default: 5.")
    parser.add_argument("--json", action="store_true", help="Print a JSON line for each image.")
    flags = parser.parse(args)
    paths, top, wants_json = (flags.pop(name) for name in ("images", "top", "json"))

    from vitscale.evaluation.predicting import find_images, predict

    images, failures, out = find_images(paths), [], sys.stdout
    with redirect_stdout(sys.stderr):  # the log is no part of the results
        for prediction in predict(*source_config(flags), images, top):
            if prediction.error:
                failures.append(f"Can't decode {prediction.path}: {prediction.error}.")
            if wants_json:
                print(as_json(asdict(prediction, dict_factory=_without_none)), file=out)
            elif prediction.top:
                guesses = "; ".join(
                    f"{g.label} {g.value:.6g}"
                    if g.probability is None
                    else f"{g.label} {g.probability:.1%}"
                    for g in prediction.top
                )
                print(f"{prediction.path}: {guesses}", file=out)
    if failures:
        raise UserError("\n".join(failures))


def _without_none(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value is not None}
