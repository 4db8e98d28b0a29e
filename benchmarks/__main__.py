"""Run one of vitscale's benchmarks. Results are saved in benchmarks/results by default."""

import argparse
import os
import pkgutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import EXPERIMENTS, RESULTS, ROOT, record

Flags = dict[str, dict[str, Any]]  # the arguments of `add_argument`, by the flag's name


class Benchmark(NamedTuple):
    """A function that takes its flags as keyword arguments.

    With a `result`, the function also takes `work`, an empty temporary folder, and what it returns
    is saved as results/RESULT.json. Any other function writes its own output.
    """

    function: str  # as "module:name", since only the chosen module is imported
    summary: str
    flags: Flags = {}
    result: str | None = None


def _number(default: int, text: str) -> dict[str, Any]:
    return {"type": int, "default": default, "help": f"{text} Default: {default}."}


def _output(default: str) -> Flags:
    return {"--output": {"type": Path, "metavar": "FILE", "help": f"Default: {default}."}}


def _model(default: str) -> Flags:
    return {"--model": {"default": default, "help": f"Default: {default}."}}


_ONLY = {"--only": {"default": "", "metavar": "REGEX", "help": "Run the parts whose names match."}}
_RUNS = {"--runs": {"type": Path, "help": "Keep the runs here. The same command resumes them."}}
_FASHION_MNIST = {
    "--source": {
        "type": Path,
        "default": "/usr/share/datasets/fashion-mnist",
        "help": "The folder of Fashion-MNIST's idx files. Default: Debian's.",
    }
}
_GROUPS = "passes", "drop_path", "overhead", "layouts", "precision", "index"
_EXPERIMENTS = ", ".join(sorted(path.stem for path in EXPERIMENTS.glob("*.yaml")))

BENCHMARKS = {
    "speed": Benchmark(
        "speed.suite:speed",
        "Speed and memory beside timm, one factor at a time.",
        {
            "--size": {"choices": ["gpu", "cpu", "toy"], "help": "Default: by the device."},
            "--only": {"nargs": "+", "choices": _GROUPS, "default": _GROUPS},
            "--models": {"nargs": "+", "choices": ["B/16", "L/16", "H/14"]},
            **_output("results/speed-DEVICE.json"),
        },
    ),
    "gpu-report": Benchmark(
        "speed.gpu_report:gpu_report",
        "The GPU tests, then training speed beside timm.",
        {
            "--minutes": {"type": float, "default": 15, "help": "The time limit. Default: 15."},
            **_ONLY,
            **_output("results/speed-DEVICE.json"),
        },
    ),
    "gpu-step": Benchmark(
        "speed.predicted:gpu_step",
        "A step on H100s beside timm, predicted by the null GPU.",
        {
            "--rounds": _number(3, "How often the first group's host time is measured."),
            **_ONLY,
            **_output("results/null-gpu.json"),
        },
    ),
    "methods-null-gpu": Benchmark(
        "speed.predicted:methods",
        "The same prediction for Muon, distillation and DINO.",
        result="methods-null-gpu",
    ),
    "backbones-null-gpu": Benchmark(
        "speed.predicted:backbones",
        "The same prediction for DINOv3's H+, beside timm.",
        result="backbones-null-gpu",
    ),
    "segment-null-gpu": Benchmark(
        "speed.predicted:segmentation",
        "The same prediction for segmentation, beside plain torch.",
        result="segment-null-gpu",
    ),
    "detect-null-gpu": Benchmark(
        "speed.predicted:detection",
        "The same prediction for detection, beside plain torch.",
        _ONLY,
        "detect-null-gpu",
    ),
    "captions-null-gpu": Benchmark(
        "speed.predicted:captions",
        "The same prediction for CLIP's H/14, beside open_clip.",
        result="captions-null-gpu",
    ),
    "lora-null-gpu": Benchmark(
        "speed.predicted:lora",
        "The same prediction for LoRA, beside peft on timm.",
        result="lora-null-gpu",
    ),
    "patterns-null-gpu": Benchmark(
        "speed.predicted:patterns",
        "The same prediction for attention patterns, ViTDet and iGPT.",
        result="patterns-null-gpu",
    ),
    "scaling": Benchmark(
        "speed.runs:scaling",
        "Weak scaling under Slurm. It takes `submit`'s flags too.",
        {
            "--runs": {"type": Path, "required": True, "help": "A new folder on shared storage."},
            "--nodes": {"type": int, "nargs": "+", "default": [1, 2, 4, 8]},
            "--gpus_per_node": _number(8, "Use 0 for one CPU rank on each node."),
            "--samples_per_rank": _number(64, "Each rank's share of the batch."),
            "--steps": _number(20, "The steps in one repeat."),
            "--repeats": _number(5, "The timed repeats of each job."),
            **_output("scaling.json in --runs"),
        },
    ),
    "mae": Benchmark(
        "speed.passes:mae",
        "A step of MAE beside transformers' ViTMAE.",
        {"--batch_size": {"type": int, "help": "Default: 256 on a GPU, 8 on a CPU."}},
        "mae",
    ),
    "large-model": Benchmark(
        "speed.runs:large_model",
        "Time and memory of a large model in ZeRO-2 and ZeRO-3.",
        {
            **_model("H/14"),
            "--ranks": _number(2, "The number of processes."),
            "--micro_batch_size": _number(1, "Each rank's share of the batch."),
        },
        "large_model",
    ),
    "loader": Benchmark(
        "loader:loader",
        "A loader worker's CPU time beside timm's transforms.",
        {
            "--shards": {"type": Path, "help": "A few of your own. Default: ImageNet-like ones."},
            "--rounds": _number(9, "The timed rounds of each case."),
            "--batches": _number(10, "The batches in one round."),
        },
        "loader",
    ),
    "segment-loader": Benchmark(
        "loader:with_masks",
        "The same for images with masks, beside torchvision's.",
        {
            "--rounds": _number(5, "The timed rounds of each case."),
            "--batches": _number(3, "The batches in one round."),
        },
        "segment-loader",
    ),
    "detect-loader": Benchmark(
        "loader:with_boxes",
        "The same for images with boxes, beside torchvision's.",
        {
            "--rounds": _number(7, "The timed rounds of each case."),
            "--batches": _number(12, "The batches in one round."),
        },
        "detect-loader",
    ),
    "remote": Benchmark(
        "loader:remote",
        "The loader's rate from slow HTTP and S3 servers.",
        {"--rounds": _number(5, "The timed rounds of each case.")},
        "remote",
    ),
    "indexing": Benchmark(
        "data:indexing", "Time and memory of indexing shards. It needs 5 GB.", result="indexing"
    ),
    "coco-reading": Benchmark(
        "data:coco_reading",
        "Opening boxes as many as COCO's, beside pycocotools.",
        result="coco-reading",
    ),
    "own-data-scale": Benchmark(
        "data:commands_at_scale",
        "pack, embed and knn beside plain tools. It needs 10 GB.",
        result="own-data-scale",
    ),
    "checkpoint-cost": Benchmark(
        "checkpoints:checkpoint_cost",
        "The time to save, stop and resume a run.",
        _model("L/16"),
        "checkpoint_cost",
    ),
    "checksum-cost": Benchmark(
        "checkpoints:checksum_cost",
        "Saving and loading beside safetensors alone.",
        {**_model("L/16"), "--rounds": _number(5, "The timed rounds of each case.")},
        "checksum_cost",
    ),
    "survival": Benchmark(
        "checkpoints:survival",
        "A run killed at random moments, beside an unbroken one.",
        {
            "--kills": _number(200, "The kills that are each followed by another layout."),
            "--kills_in_one_layout": _number(20, "The kills of a run that keeps its layout."),
            "--seed": _number(0, "The seed of the moments and layouts."),
        },
        "survival",
    ),
    "accuracy": Benchmark(
        "accuracy:accuracy",
        "A training experiment on Fashion-MNIST.",
        {
            "experiment": {"help": f"A YAML file, or one of: {_EXPERIMENTS}."},
            **_RUNS,
            **_FASHION_MNIST,
            **_output("results/EXPERIMENT.json, unless the experiment names another"),
        },
    ),
    "segment-camvid": Benchmark(
        "segmentation:camvid",
        "Each segmentation head on CamVid, and a plain torch script.",
        {
            "data": {"type": Path, "help": "SegNet's CamVid, as the folders images/ and masks/."},
            **_RUNS,
            **_ONLY,
        },
        "segment-camvid",
    ),
    "segment-large": Benchmark(
        "segmentation:large_image",
        "The memory that segmenting a 10,000 px image takes.",
        result="segment-large",
    ),
    "detect-bccd": Benchmark(
        "detection:bccd",
        "Each detector on BCCD's blood cells.",
        {
            "data": {"type": Path, "help": "BCCD, in VOC's layout."},
            **_RUNS,
            **_ONLY,
        },
        "detect-bccd",
    ),
    "finders": Benchmark(
        "cleaning:finders",
        "Precision and recall of `mislabelled` and `duplicates`, on planted faults.",
        {**_FASHION_MNIST, "--images": _number(4000, "Images before the copies.")},
        "finders",
    ),
    "duplicates-scale": Benchmark(
        "cleaning:duplicates_at_scale",
        "`duplicates` on up to a million embeddings. It needs 2 GB.",
        result="duplicates-scale",
    ),
    "captions-coco": Benchmark(
        "captions:coco",
        "SigLIP's zero-shot top-1 and recall, beside transformers'.",
        {"data": {"type": Path, "help": "Some of COCO, as val2017/ and annotations/."}},
        "captions-coco",
    ),
    "captions-scale": Benchmark(
        "web_scale:start_up",
        "Opening 10 and 100 million captioned samples. It needs 5 GB.",
        result="captions-scale",
    ),
    "backbones-parity": Benchmark(
        "backbones:parity",
        "Open backbones' outputs beside transformers'.",
        result="backbones-parity",
    ),
    "backbones-finetune": Benchmark(
        "backbones:finetune",
        "A fine-tuned DINOv2 in timm and transformers.",
        _FASHION_MNIST,
        "backbones-finetune",
    ),
    "report": Benchmark(
        "report:report",
        "Write Markdown pages and plots from saved results.",
        {"files": {"nargs": "*", "type": Path, "help": "Default: those in benchmarks/results."}},
    ),
    "planned": Benchmark("report:planned", "Print the planner's table of large models on H100s."),
}


def _parser() -> argparse.ArgumentParser:
    lines = (f"  {name:20}{benchmark.summary}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = parser.add_subparsers(
        dest="name", metavar="NAME", required=True, help="`NAME --help` lists its flags."
    )
    for name, (_, summary, flags, result) in BENCHMARKS.items():
        command = names.add_parser(name, description=summary, allow_abbrev=False)
        if result:
            scratch = {"metavar": "DIR", "help": "Put the temporary files on this storage."}
            flags = {**flags, "--scratch": scratch, **_output(f"results/{result}.json")}
        for flag, options in flags.items():
            command.add_argument(flag, **options)
    return parser


def main() -> None:
    parser = _parser()
    known, unknown = parser.parse_known_args()
    options = vars(known)
    name = options.pop("name")
    if name == "scaling":
        options["submit_flags"] = unknown
    elif unknown:
        parser.error(f"{name} doesn't take {unknown[0]}. See `{parser.prog} {name} --help`.")

    # Child processes must measure this checkout too, even if another vitscale is installed.
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    benchmark = BENCHMARKS[name]
    function = pkgutil.resolve_name(f"benchmarks.{benchmark.function}")
    if not benchmark.result:
        function(**options)
        return
    output = options.pop("output") or RESULTS / f"{benchmark.result}.json"
    with tempfile.TemporaryDirectory(dir=options.pop("scratch")) as work:
        results = function(work=Path(work).absolute(), **options)
    failure = results.pop("failure", None) if isinstance(results, dict) else None
    record(output, results)
    if failure:
        raise SystemExit(failure)


if __name__ == "__main__":
    main()
