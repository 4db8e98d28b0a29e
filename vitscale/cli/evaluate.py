"""`vitscale evaluate`: score a model on a validation set."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from vitscale.cli.parser import Parser
from vitscale.cli.results import prepare_outputs, save_results
from vitscale.runtime.launcher import placement
from vitscale.store.json_files import as_json
from vitscale.store.metrics_file import named_sets
from vitscale.training.configuration import source_config

if TYPE_CHECKING:
    from vitscale.evaluation.evaluators.base import Evaluation

_WORST_SHOWN = 10
_NO_SCORES = "val_loss", "val_samples", "val_undecodable"
_SUMMARIES = {
    "val_top1": "top-1 {val_top1:.2f}%  top-5 {val_top5:.2f}%",
    "val_map": "mAP {val_map:.2f}%  F1 {val_micro_f1:.2f}%",
    "val_mean_recall": (
        "recall at 1, 5 and 10: image to text {val_image_to_text_r1:.2f}% "
        "{val_image_to_text_r5:.2f}% {val_image_to_text_r10:.2f}%, text to image "
        "{val_text_to_image_r1:.2f}% {val_text_to_image_r5:.2f}% {val_text_to_image_r10:.2f}%"
    ),
    "val_miou": "mIoU {val_miou:.2f}%  pixel accuracy {val_pixel_accuracy:.2f}%",
    "val_ap75": "AP {val_ap:.2f}%  AP50 {val_ap50:.2f}%  AP75 {val_ap75:.2f}%",
    "val_mean_error": "mean error {val_mean_error:.4g}  RMS {val_rms_error:.4g}  R2 {val_r2:.3f}",
}
_MISTAKES = "From a score of {min_score:.3g}: {misses:,} misses and {false_alarms:,} false alarms."
_BY_CLASS = {  # For each mean over the classes, these are a class's score and its size.
    "val_mean_class_top1": ("top1", "samples"),
    "val_map": ("average_precision", "samples"),
    "val_miou": ("iou", "pixels"),
    "val_ap": ("ap", "boxes"),
}


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    about = "Write a CSV row for each image or, for a detector, a .json file of COCO's results."
    add("--predictions", type=Path, metavar="FILE", help=about)
    add("--report", type=Path, metavar="FILE", help="Write an HTML page, with the worst mistakes.")
    add("--json", action="store_true", help="Print one JSON object, with every class.")
    parser.add_overwrite()
    parser.usage = "%(prog)s --init SOURCE --data.val SHARDS [--report FILE] [--predictions FILE]"
    options, flags = parser.parse_with_run(args)

    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        config, source = source_config(flags)
        if not config.data.val:
            parser.error("give the shards to evaluate on, as --data.val")
        files = options.predictions, options.report
        prepare_outputs(config, options.overwrite, *files, report="evaluation.json")

        from vitscale.engine.world import leave_world
        from vitscale.evaluation.scoring import score

        evaluation = score(config, source, options.predictions, options.report)
        leave_world()
    if placement().rank:
        return
    metrics = evaluation.metrics
    report = as_json(evaluation.as_dict())
    save_results(config, source, "evaluation.json", report, metrics)
    print(report if options.json else _in_words(evaluation))


def _in_words(evaluation: "Evaluation") -> str:
    metrics, classes = evaluation.metrics, evaluation.classes
    lines = [_summary(metrics)]
    for mean, (score, count) in _BY_CLASS.items():
        if mean in metrics and classes:
            lines.append(f"Mean of {len(classes):,} classes: {metrics[mean]:.2f}%. The lowest:")
            width = max(6, *(len(f"{row[count]:,}") for row in classes))
            for worst in sorted(classes, key=itemgetter(score))[:_WORST_SHOWN]:
                lines.append(f"  {worst[score]:6.2f}% of {worst[count]:<{width},} {worst['name']}")
    if "false_alarms" in (details := evaluation.details):
        sizes = (name for name in metrics if name.startswith("val_ap_") and "/" not in name)
        by_size = (f"{name.removeprefix('val_ap_')} {metrics[name]:.2f}%" for name in sizes)
        lines.append(f"AP by size: {'  '.join(by_size)}")
        lines.append(_MISTAKES.format(**details))
    probed = (name for name in metrics if name.startswith(("val_knn_", "val_linear_", "fewshot_")))
    lines += [f"{name.removeprefix('val_')} {metrics[name]:.2f}%" for name in probed]
    if undecodable := metrics.get("val_undecodable"):
        outcome = "count as misses" if "val_macro_f1" in metrics else "are left out"
        lines.append(f"{undecodable:,} images can't be decoded, and {outcome}.")
    lines += [f"{name}: {_summary(scores)}" for name, scores in named_sets(metrics).items()]
    return "\n".join(lines)


def _summary(metrics: dict[str, float]) -> str:
    known = (text.format(**metrics) for name, text in _SUMMARIES.items() if name in metrics)
    others = (name for name in metrics if name not in _NO_SCORES and "/" not in name)
    scores = next(known, None) or "  ".join(
        f"{n.removeprefix('val_')} {metrics[n]:.4g}" for n in others
    )
    return scores + "  loss {val_loss:.4f}  on {val_samples:,} images".format(**metrics)
