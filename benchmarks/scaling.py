"""Weak scaling over Slurm nodes: one short job for each node count, one after another.

Flags that are not listed here go to `vitscale submit pretrain`, such as --slurm.partition,
--model.name and --data.train.
"""

import argparse
import time
from pathlib import Path

from harness import as_flags, read_metrics, run
from report import write_report
from results_file import ResultsFile

from vitscale.cluster.status import read_status
from vitscale.cluster.submission import Submission
from vitscale.store.run_folder import RunFolder
from vitscale.weights.checkpoint import Checkpoint, list_checkpoints


def measure(options: argparse.Namespace, nodes: int, flags: list[str]) -> dict:
    ranks, folder = nodes * max(1, options.gpus_per_node), options.runs / f"nodes-{nodes}"
    settings = {
        "slurm.nodes": nodes,
        "slurm.gpus_per_node": options.gpus_per_node,
        "train.batch_size": ranks * options.samples_per_rank,
        "train.duration": (1 + options.repeats) * options.steps,
        "log.every": options.steps,
        "output": folder,
    }
    run("vitscale", "submit", "pretrain", *flags, *as_flags(settings))
    submission = Submission.latest_queued(RunFolder(folder))
    while submission.state_in_queue():
        time.sleep(2)

    row, status = {"nodes": nodes, "ranks": ranks}, read_status(folder)
    if status.state != "FINISHED":
        return row | {"failure": (status.message or status.state).splitlines()[0]}
    lines = read_metrics(folder, "images_per_s")[1:]  # the first has the warm-up
    header = Checkpoint.open(list_checkpoints(RunFolder(folder).checkpoints)[-1]).header
    return row | {
        "model": header.settings["model.name"],
        "devices": ", ".join(header.fit.chosen_for.split(", ")[:4]),
        "images_per_s": [line["images_per_s"] for line in lines],
        "data_wait": max(line["data_wait"] for line in lines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=Path, required=True, help="A new folder on shared storage.")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--gpus_per_node", type=int, default=8)
    parser.add_argument("--samples_per_rank", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20, help="In each repeat.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, help="Default: scaling.json in --runs.")
    options, flags = parser.parse_known_args()

    results, rows = ResultsFile(options.output or options.runs / "scaling.json"), []
    for nodes in options.nodes:
        rows.append(measure(options, nodes, flags))
        results.add("scaling", f"{options.samples_per_rank} images", rows)
    print(f"Wrote {write_report(results.path)}")


if __name__ == "__main__":
    main()
