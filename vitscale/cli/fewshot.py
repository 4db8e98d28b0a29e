"""`vitscale fewshot`: measure a model's few-shot accuracy."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import prepare_outputs, save_results
from vitscale.runtime.launcher import placement
from vitscale.store.json_files import as_json
from vitscale.training.configuration import refuse_unmeant_demo, run_config_and_source


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("--features", type=Path, metavar="FILE", help="Save the features, as safetensors.")
    add("--json", action="store_true", help="Print one JSON object, with every draw.")
    parser.add_overwrite()
    parser.usage = "%(prog)s --init SOURCE --data.train SHARDS --data.val SHARDS [--output DIR]"
    options, flags = parser.parse_with_run(args)

    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        config, source = run_config_and_source(flags, demo=False, may_resume=False)
        if not (config.data.train or config.fewshot.train):
            config, source = run_config_and_source(flags, demo=True, may_resume=False)
            refuse_unmeant_demo(flags, config, source)
        prepare_outputs(config, options.overwrite, options.features, report="fewshot.json")

        from vitscale.engine.world import leave_world
        from vitscale.evaluation.evaluators.fewshot import as_metrics
        from vitscale.evaluation.fewshot import probe_source

        accuracies = probe_source(config, source, options.features)
        leave_world()
    if placement().rank:
        return
    metrics = as_metrics(accuracies)
    report = as_json({**metrics, "draws": accuracies})
    save_results(config, source, "fewshot.json", report, metrics)
    lines = (
        f"{shots:>4}-shot  top-1 {statistics.mean(draws):.2f}%  "
        f"({min(draws):.2f} to {max(draws):.2f} in {len(draws)} draws)"
        for shots, draws in accuracies.items()
    )
    print(report if options.json else "\n".join(lines))
