"""`vitscale plan`: predict a run's memory, speed and cost on a cluster."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from vitscale.cli.parser import Parser, positive
from vitscale.config import Config
from vitscale.errors import UserError
from vitscale.planning.hardware import GIB, GPUS, Cluster, Gpu
from vitscale.store.json_files import as_json
from vitscale.training.configuration import run_config

if TYPE_CHECKING:
    from vitscale.planning.forecast import DataSet, Forecast, Option

_TIMES = {
    "kernels": "kernels, ms",
    "network": "network, ms",
    "exposed": "  not overlapped",
    "host": "host, ms",
    "loader": "loader, ms",
    "step": "step, ms",
}


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("--gpus", type=positive, default=8, metavar="N", help="GPUs in all. Default: 8.")
    add("--gpu", type=str.lower, choices=GPUS, default="h100", help="Default: h100.")
    add("--gpu_memory_gib", type=_amount, metavar="GIB", help="For a GPU that isn't listed.")
    add("--gpu_tflops", type=_amount, metavar="TFLOPS", help="An unlisted GPU's dense bf16 peak.")
    add("--gpus_per_node", type=positive, default=8, metavar="N", help="Default: 8.")
    add("--cpus_per_gpu", type=positive, default=10, metavar="N", help="Default: 10.")
    add("--network_gbps", type=_amount, default=3200, help="Gbit/s for each node. Default: 3200.")
    add(
        "--utilisation",
        type=_amount,
        metavar="FRACTION",
        help="Assume that kernels reach this fraction of the peak. Default: predict it.",
    )
    add("--samples", type=positive, metavar="N", help="Default: data.train's, or ImageNet-1k's.")
    add("--image_kb", type=_amount, metavar="KB", help="Mean file size. Default: as for --samples.")
    add("--json", action="store_true", help="Print one JSON object.")
    parser.usage = "%(prog)s [--recipe NAME|FILE] [--gpus N] [--gpu NAME] [the flags of pretrain]"
    options, flags = parser.parse_with_run(args)
    if (options.utilisation or 0) > 1:
        raise UserError("--utilisation is a fraction of the peak, such as 0.4.")

    listed = GPUS[options.gpu]
    peak = 1e12 * options.gpu_tflops if options.gpu_tflops else listed.bf16_peak
    gpu = listed._replace(memory_gib=options.gpu_memory_gib or listed.memory_gib, bf16_peak=peak)
    cluster = Cluster(
        gpu, options.gpus_per_node, options.cpus_per_gpu, options.network_gbps, options.utilisation
    )
    with redirect_stdout(sys.stderr):  # Keep the log out of the JSON.
        config, data = _with_data(run_config(flags, demo=False), options.samples)
        data = data._replace(mean_bytes=1e3 * options.image_kb) if options.image_kb else data

        from vitscale.planning.forecast import forecast

        result = forecast(config, options.gpus, cluster, data)
    if options.json:
        print(as_json({"gpus": options.gpus, "gpu": gpu._asdict(), **asdict(result)}))
    else:
        _show(result, config, options.gpus, gpu)


def _amount(text: str) -> float:
    try:
        if 1e-3 <= float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.001 to 1,000,000")


def _with_data(config: Config, samples: int | None) -> tuple[Config, "DataSet"]:
    """Return the config with the data's classes, and the size of the data that it trains on."""
    from vitscale.data.sets.opening import open_dataset
    from vitscale.data.sets.subsets import training_subset
    from vitscale.data.sources.spec import SetSpec
    from vitscale.objectives.spec import spec_of
    from vitscale.planning.forecast import IMAGENET, DataSet
    from vitscale.planning.speed import mean_bytes
    from vitscale.training.classes import settle_classes

    if samples or not config.data.train:
        whole, data = samples or IMAGENET.samples, config.data
        class_limit = (data.images_per_class or whole) * config.model.classes
        part = min(class_limit or whole, round(whole * (data.subset or 1)))
        return config, IMAGENET._replace(samples=part)

    train = open_dataset(SetSpec.of(config.data, fields=spec_of(config).fields))
    config, train, _ = settle_classes(config, train, None)
    train = training_subset(train, config.data)
    return config, DataSet(len(train), mean_bytes(train))


def _show(result: "Forecast", config: Config, gpus: int, gpu: Gpu) -> None:
    model, best = config.model, result.recommended
    text = f" with a text tower of {config.text.shape}" if config.text_tower else ""
    print(
        f"{model.name} at {model.pixels}{text}: {result.parameters:,} parameters, "
        f"{result.flops_per_image / 1e9:,.1f} GFLOP executed for an image.\n"
        f"Batch {config.train.batch_size:,} on {gpus:,} GPUs of {gpu.memory_gib:g} GiB, of which "
        f"tensors may fill {result.usable_bytes / GIB:.1f}. All that follows is predicted.\n"
    )
    Console(markup=False, highlight=False, width=200).print(_table(result.options))
    print(f"\nRecommended: {_flags(best)}" if best else "\nNothing fits. Use more or larger GPUs.")
    if best and len(best.phases) > 1:
        for phase in best.phases:
            print(
                f"  {phase.steps:,} steps at {phase.inputs}: {phase.images_per_s:,.0f} images/s, "
                f"limited by the {phase.limit}."
            )
    print(
        f"{result.images_per_s:,.0f} images/s, limited by the {result.limit}. Kernels run at "
        f"{result.utilisation:.0%} of {gpu.bf16_peak / 1e12:g} TFLOP/s.\n"
        f"  {result.steps:,} steps over {result.samples:,} samples take {result.hours:,.1f} hours, "
        f"or {result.gpu_hours:,.0f} GPU-hours.\n"
        f"  Loader cores for each GPU: {result.loader_cores_per_gpu}.\n"
        f"  Storage must deliver {result.storage_bytes_per_s / 1e6:,.0f} MB/s in all.\n"
        f"{result.advice}"
    )
    for way in result.alternatives:
        print(
            f"  {way.flags}: {way.images_per_s:,.0f} images/s, {way.hours:,.1f} hours, "
            f"{way.gpu_hours:,.0f} GPU-hours, limited by the {way.limit}."
        )
    if any(option.precision == "fp32" for option in result.options):
        print(f"The times are for bf16. {config.ds_config} trains in fp32, many times slower.")
    if best and best.micro_batch_size < (efficient := result.efficient_micro_batch):
        print(f"Expect a lower utilisation: a micro-batch under {efficient} won't fill a GPU.")


def _table(options: list["Option"]) -> Table:
    rows = {
        "micro-batch x steps": [f"{o.micro_batch_size} x {o.accumulation}" for o in options],
        "recompute": [o.recompute for o in options],
    }
    if any(o.recompute_blocks for o in options):
        rows["  in blocks"] = [str(o.recompute_blocks or "all") for o in options]
    rows["CUDA graphs"] = ["yes" if o.cuda_graphs else "no" for o in options]
    for part in options[0].memory_bytes:
        rows[f"{part}, GiB"] = [f"{o.memory_bytes[part] / GIB:.1f}" for o in options]
    rows["fits"] = ["yes" if o.fits else "no" for o in options]
    rows["sent a step, GiB"] = [f"{o.exchanged_bytes / GIB:.1f}" for o in options]
    for part, title in _TIMES.items():
        rows[title] = [f"{o.milliseconds[part]:,.0f}" for o in options]
    rows["limited by"] = [o.limit for o in options]

    table = Table("For each GPU", box=None, pad_edge=False)
    for option in options:
        table.add_column(option.ds_config, justify="right")
    for name, cells in rows.items():
        table.add_row(name, *cells)
    return table


def _flags(option: "Option") -> str:
    words = ["--ds_config", option.ds_config, "--train.micro_batch_size", option.micro_batch_size]
    words += ["--model.recompute", option.recompute]
    if option.recompute_blocks is not None:
        words += ["--model.recompute_blocks", option.recompute_blocks]
    return shlex.join(map(str, words))
