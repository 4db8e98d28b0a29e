"""`vitscale predict`: print or save a model's predictions for images."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vitscale.cli.parser import Parser, positive
from vitscale.cli.results import prepare_outputs
from vitscale.config import Config
from vitscale.config.run import WINDOW_SETTINGS
from vitscale.errors import UserError
from vitscale.runtime.launcher import placement
from vitscale.runtime.processes import cleaning_up_on_term
from vitscale.store.atomic import new_folder
from vitscale.store.json_files import as_json
from vitscale.training.configuration import source_config

if TYPE_CHECKING:
    from vitscale.evaluation.image_files import Destinations
    from vitscale.evaluation.predicting import Prediction

_DETECTOR_SETTINGS = "model.max_detections", "model.nms_iou", "model.proposals"
_OUTPUT_HELP = (
    "Write a CSV file instead. For segmentation, it may be a folder with a PNG for each image, and "
    "for detection a .json file of COCO's results."
)
_MIN_SCORE_HELP = "A detector's least score. Default: 0.3, but COCO's results get every box."


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    parser.add_source_flags(
        True, *WINDOW_SETTINGS, *_DETECTOR_SETTINGS, "eval.prompts", "text.tokenizer"
    )
    add("images", nargs="+", metavar="IMAGE", help="Files, folders or shards.")
    add("--classes", nargs="+", metavar="NAME", help="For an image-text model, the classes.")
    add("--top", type=positive, default=5, metavar="K", help="Classes to show. Default: 5.")
    add("--json", action="store_true", help="Print a JSON line for each image.")
    add("--output", "--csv", type=Path, metavar="PATH", help=_OUTPUT_HELP)
    add("--overlays", type=Path, metavar="DIR", help="Draw masks or boxes over each image.")
    add("--min_score", type=float, metavar="SCORE", help=_MIN_SCORE_HELP)
    parser.add_overwrite()
    flags = parser.parse(args)
    overwrite, overlays, min_score = map(flags.pop, ("overwrite", "overlays", "min_score"))
    classes = flags.pop("classes")
    paths, top, wants_json, output = (flags.pop(n) for n in ("images", "top", "json", "output"))

    from vitscale.evaluation.inference import launched_world
    from vitscale.evaluation.predicted_boxes import gives_boxes
    from vitscale.evaluation.predicting import predict, prediction_rows, with_classes

    failures, out = [], sys.stdout
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # stdout is kept for the results.
        config, source = with_classes(*source_config(flags), classes)
        prepare_outputs(config, overwrite, output, overlays, given=paths)
        sinks: list[Callable[[Prediction], None]] = []
        if wants_json or not (output or overlays):
            sinks.append(partial(_show, wants_json, partial(print, file=out)))
        table, folders = _table_and_folders(config, output, overlays, overwrite)
        world = stack.enter_context(launched_world())
        if placement().rank:
            table = folders = None
        if table or folders:
            stack.enter_context(cleaning_up_on_term())
        if table:
            sinks.append(stack.enter_context(prediction_rows(table, config, source, top)))
        predictions = predict(config, source, paths, top, world, folders, min_score)
        for prediction in stack.enter_context(closing(predictions)):
            if prediction.error:
                failures.append(f"Can't decode {prediction.path}: {prediction.error}.")
            for sink in sinks:
                sink(prediction)
    kinds = "results" if gives_boxes(config.model) else "masks", "overlays"
    for kind, folder in zip(kinds, folders or (), strict=False):
        if folder:
            print(f"Wrote the {kind} to {folder}.", file=sys.stderr)
    if failures:
        raise UserError("\n".join(failures))


def _table_and_folders(
    config: Config, output: Path | None, overlays: Path | None, overwrite: bool
) -> tuple[Path | None, "Destinations | None"]:
    """Return the CSV file to write, and where masks, results and overlays go."""
    from vitscale.data.io.images import has_image_suffix
    from vitscale.evaluation.image_files import Destinations
    from vitscale.evaluation.predicted_boxes import gives_boxes
    from vitscale.evaluation.predicted_masks import gives_masks

    if not ((detects := gives_boxes(config.model)) or gives_masks(config.model)):
        if overlays:
            raise UserError(
                f"--overlays needs a segmentation model or a detector, not {config.init}."
            )
        return output, None
    table, folder = (output, None) if output and output.suffix.lower() == ".csv" else (None, output)
    if detects and folder and folder.suffix.lower() != ".json":
        raise UserError("Give --output a .json file for COCO's results, or a .csv file.")
    if picture := next((p for p in (folder, overlays) if p and has_image_suffix(p.name)), None):
        raise UserError(f"{picture} is an image's name. Give a folder, which gets a file for each.")
    masks = folder and (folder.resolve() if detects else new_folder(folder, overwrite))
    overlays = overlays and new_folder(overlays, overwrite)
    if masks and overlays and (masks.is_relative_to(overlays) or overlays.is_relative_to(masks)):
        raise UserError("Give --output and --overlays two places, neither inside the other.")
    return table, Destinations(masks, overlays, overwrite) if masks or overlays else None


def _show(wants_json: bool, show: Callable[[str], None], prediction: "Prediction") -> None:
    if wants_json:
        row = asdict(replace(prediction, mask=None), dict_factory=_without_none)
        show(as_json({n: value for n, value in row.items() if n != "top" or "boxes" not in row}))
    elif prediction.boxes is not None:
        boxes = (f"{b.label} {b.score:.1%} at {list(map(round, b.box))}" for b in prediction.boxes)
        show(f"{prediction.path}: {'; '.join(boxes) or 'nothing'}")
    elif prediction.result is not None:
        show(f"{prediction.path}: {as_json(prediction.result)}")
    elif prediction.top:
        guesses = "; ".join(
            f"{g.label} {g.value:.6g}"
            if g.probability is None
            else f"{g.label} {_percent(g.probability)}"
            for g in prediction.top
        )
        show(f"{prediction.path}: {guesses}")


def _without_none(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if value is not None}


def _percent(probability: float | None) -> str:
    """Keep two digits of a small probability, since all of SigLIP's may be under 0.1%."""
    percent = 100 * (probability or 0)
    return f"{percent:.1f}%" if percent >= 0.1 or percent < 1e-4 else f"{percent:.2g}%"
