"""`vitscale predict`: print or save a model's predictions for images."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vitscale.cli.parser import Parser, positive
from vitscale.cli.results import prepare_outputs
from vitscale.errors import UserError
from vitscale.runtime.launcher import placement
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.store.json_files import as_json
from vitscale.training.configuration import source_config

if TYPE_CHECKING:
    from vitscale.evaluation.predicting import Prediction


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    parser.add_source_flags(reads_data=True)
    add("images", nargs="+", metavar="IMAGE", help="Files, folders or shards.")
    add("--top", type=positive, default=5, metavar="K", help="Classes to show. Default: 5.")
    add("--json", action="store_true", help="Print a JSON line for each image.")
    add("--output", "--csv", type=Path, metavar="FILE", help="Write a CSV file instead.")
    parser.add_overwrite()
    flags = parser.parse(args)
    overwrite = flags.pop("overwrite")
    paths, top, wants_json, output = (flags.pop(n) for n in ("images", "top", "json", "output"))

    from vitscale.evaluation.inference import launched_world
    from vitscale.evaluation.predicting import predict, prediction_rows

    failures, out = [], sys.stdout
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # stdout is kept for the results.
        config, source = source_config(flags)
        prepare_outputs(config, overwrite, output, given=paths)
        sinks: list[Callable[[Prediction], None]] = []
        if wants_json or not output:
            sinks.append(partial(_show, wants_json, partial(print, file=out)))
        world = stack.enter_context(launched_world())
        if output and not placement().rank:
            stack.enter_context(cleaning_up_on_term())
            sinks.append(stack.enter_context(prediction_rows(output, config, source, top)))
        for prediction in predict(config, source, paths, top, world):
            if prediction.error:
                failures.append(f"Can't decode {prediction.path}: {prediction.error}.")
            for sink in sinks:
                sink(prediction)
    if failures:
        raise UserError("\n".join(failures))


def _show(wants_json: bool, show: Callable[[str], None], prediction: "Prediction") -> None:
    if wants_json:
        show(as_json(asdict(prediction, dict_factory=_without_none)))
    elif prediction.result is not None:
        show(f"{prediction.path}: {as_json(prediction.result)}")
    elif prediction.top:
        guesses = "; ".join(
            f"{g.label} {g.value:.6g}"
            if g.probability is None
            else f"{g.label} {g.probability:.1%}"
            for g in prediction.top
        )
        show(f"{prediction.path}: {guesses}")


def _without_none(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value is not None}
