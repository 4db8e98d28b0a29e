"""vitscale evaluate"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from vitscale.cli.parser import Parser
from vitscale.cli.results import prepare_outputs, save_results
from vitscale.formats import as_json
from vitscale.launcher import placement
from vitscale.training.configuration import source_config

if TYPE_CHECKING:
    from vitscale.evaluation.accuracy import Evaluation

_WORST_SHOWN = 10


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("--predictions", type=Path, metavar="FILE", help="Write each sample's top 5, as CSV.")
    add("--json", action="store_true", help="Print one JSON object, with every class.")
    parser.usage = "%(prog)s --init SOURCE --data.val SHARDS [--predictions FILE] [--output DIR]"
    own, flags = parser.parse_with_run(args)

    with redirect_stdout(sys.stderr if own.json else sys.stdout):
        config, source = source_config(flags)
        if not config.data.val:
            parser.error("give the shards to evaluate on, as --data.val")
        prepare_outputs(config, "evaluation.json", own.predictions)

        from vitscale.engine.world import leave_world
        from vitscale.evaluation.accuracy import score

        evaluation = score(config, source, own.predictions)
        leave_world()
    if placement().rank:
        return
    metrics = evaluation.metrics
    report = as_json({**metrics, "classes": list(map(asdict, evaluation.classes))})
    save_results(config, source, "evaluation.json", report, metrics)
    print(report if own.json else _in_words(evaluation))


def _in_words(evaluation: "Evaluation") -> str:
    metrics, classes = evaluation.metrics, evaluation.classes
    lines = [
        f"top-1 {metrics['val_top1']:.2f}%  top-5 {metrics['val_top5']:.2f}%  "
        f"loss {metrics['val_loss']:.4f}  on {metrics['val_samples']:,} images",
        f"Mean of {len(classes):,} classes: {metrics['val_mean_class_top1']:.2f}%. The lowest:",
    ]
    for worst in sorted(classes, key=lambda each: each.top1)[:_WORST_SHOWN]:
        lines.append(f"  {worst.top1:6.2f}% of {worst.samples:<7,}{worst.name}")
    if undecodable := metrics.get("val_undecodable"):
        lines.append(f"{undecodable:,} images can't be decoded, and count as misses.")
    return "\n".join(lines)
