"""The `vitscale` command. Each command's module imports its heavy parts only when it runs."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from vitscale import __version__
from vitscale.cli.parser import Parser
from vitscale.errors import Failure, explaining_failures
from vitscale.runtime.console import exit_with, show_log
from vitscale.runtime.processes import one_command

COMMANDS = {
    "pretrain": "Train a ViT from scratch. With no data, run the demo.",
    "finetune": "Train from pre-trained weights, at any size and on any classes.",
    "evaluate": "Score a model exactly, by class too, and report its mistakes.",
    "embed": "Write a model's features of images or texts to a safetensors file.",
    "search": "Find the stored images that fit a sentence.",
    "knn": "Score stored features by their nearest neighbours.",
    "probe": "Score stored features by a linear probe.",
    "mislabelled": "Rank a set's labels by their chance of being wrong.",
    "duplicates": "Group near duplicates, within a set and between training and validation.",
    "fewshot": "Judge a model by a linear probe on a few images of each class.",
    "submit": "Queue a run on Slurm. It survives pre-emption, time limits and crashes.",
    "status": "Show a run's state, step, speed and time left.",
    "doctor": "Report on this machine, or a job's, and name what would stop or slow a run.",
    "plan": "Predict what fits a cluster, and what a run costs. It needs no GPU.",
    "pack": "Turn folders, archives or Parquet files of images into shuffled shards.",
    "check": "Report what the data holds, and whether a run on it would start.",
    "recipes": "List the shipped recipes, or print one.",
    "export": "Write a model as a folder for timm, transformers, ONNX or peft.",
    "predict": "Give the classes, masks or boxes of image files, folders and shards.",
    "inspect": "Draw a model's filters, positions and attention.",
    "compare": "Tabulate and plot runs against each other.",
}
_EXAMPLES = {
    "pretrain": (
        "--output runs/demo",
        "--recipe deit3/b16 --data.train shards/train --data.val shards/val --output runs/b16",
        "--recipe mae/b16 --data.train shards/train --train.duration 400ep --output runs/mae",
    ),
    "finetune": (
        "--init runs/b16 --data.train pets/train --data.val pets/val --output runs/pets",
        "--init timm/vit_base_patch16_224.augreg_in21k --model.image_size 384 --data.train pets",
    ),
    "evaluate": ("--init runs/b16:best --data.val shards/val --report report.html",),
    "embed": ("facebook/dinov2-small photos/train --output train.safetensors",),
    "search": ('google/siglip-base-patch16-224 photos.safetensors "a dog on a beach"',),
    "knn": ("train.safetensors val.safetensors",),
    "probe": ("train.safetensors val.safetensors",),
    "mislabelled": ("photos/train --init facebook/dinov2-small --output labels",),
    "duplicates": ("train.safetensors --data.val val.safetensors --output copies",),
    "submit": (
        "pretrain --slurm.nodes 8 --recipe deit3/h14 --data.train shards --output runs/h14",
    ),
    "plan": ("--recipe deit3/h14 --gpus 64",),
    "export": ("runs/b16 exported --format timm",),
    "predict": ("runs/b16 photos/", "runs/b16 shards/test --output predictions.csv"),
}
_PIPED_COMMANDS = ("predict", "search", "check", "compare", "recipes")  # `head` may stop early.


def main(argv: Sequence[str] | None = None) -> None:
    # The deepspeed launcher puts --local_rank=N first. The environment says the same.
    argv = sys.argv[1:] if argv is None else argv
    args = [arg for arg in argv if not arg.startswith("--local_rank=")]
    show_log()
    command = None
    try:
        command = _parser().parse_args(args[:1]).command
        description = COMMANDS[command]
        if command in _EXAMPLES:
            examples = (f"\n  vitscale {command} {example}" for example in _EXAMPLES[command])
            description += "\n\nexamples:" + "".join(examples)
        parser = Parser(args[1:], prog=f"vitscale {command}", description=description)
        with explaining_failures(), one_command():
            import_module(f"vitscale.cli.{command}").run(parser, args[1:])
    except Failure as failure:
        if isinstance(failure.__cause__, BrokenPipeError) and command in _PIPED_COMMANDS:
            os._exit(128 + signal.SIGPIPE)  # An ordinary exit would flush into the pipe again.
        exit_with(failure)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> Parser:
    listing = "\n".join(f"  {name:13}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="vitscale",
        description=f"Train Vision Transformers at scale.\n\ncommands:\n{listing}",
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    parser.add_argument("--version", action="version", version=__version__)
    return parser
