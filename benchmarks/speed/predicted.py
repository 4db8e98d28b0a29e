"""Predict training steps on H100s with the null GPU, and set the planner's figures beside them."""

import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import vitscale
from benchmarks.harness import RESULTS, Row, Settings, as_flags, environment
from benchmarks.null_gpu.measure import measure
from benchmarks.peers import DINOV3
from benchmarks.report import PREDICTED_FORMAT_VERSION, write_report
from benchmarks.sample_data import pack_photographs
from benchmarks.speed.engine_step import configure, workload_of
from benchmarks.speed.levers import LEVERS, NULL_GPU_WORKS, Work
from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import engine_host_ms, roofline_seconds

Case = Callable[[], Row]

_HOST_MATTERS_UP_TO = 64  # With a larger micro-batch, the kernels take longer in every case.
_FIGURES = "roofline_ms", "launches", "syncs", "peak_bytes", "kinds_ms"
_STEP_FIGURES = *_FIGURES, "replays", "sent", "parameters", "planner"
_BARE = {"model.image_size": 512, "model.pool": "mean", "model.drop_path": 0.0}
_BARE |= {"train.batch_size": 16}

PATTERN_BATCHES = {224: 64, 512: 16, 1024: 4}
WITH_PATTERNS = {"model.name": "L/16", "model.pool": "mean", "model.drop_path": 0.0}
WITH_PATTERNS |= {"train.cuda_graphs": False}  # Their buffers would blur the memory's comparison.
_WINDOWS = {"model.block_attention": "window", "model.window": 14}
PATTERNS: dict[str, Settings] = {
    "global": {},
    "window": {"model.block_attention": "window", "model.window": 7},
    "strided": {"model.block_attention": "strided", "model.window": 4},
    "neighbourhood": {"model.block_attention": "neighbourhood", "model.window": 7},
    "axial": {"model.block_attention": "axial"},
    "vitdet's layout": _WINDOWS | {"model.global_blocks": "5,11,17,23"},
}
PATTERNS["vitdet"] = PATTERNS["vitdet's layout"] | {"model.pad_windows": True}
PATTERNS["vitdet"] |= {"model.decomposed_positions": True}

DETECTORS: dict[str, Settings] = {
    "detect/small": {"model.name": "S/14", "train.batch_size": 16},
    "detect/detr": {"model.name": "B/16", "train.batch_size": 16},
    "detect/vit_frcnn": {"model.name": "B/16", "train.batch_size": 8},
    "detect/vitdet_b16": {"train.batch_size": 8},
}


def gpu_step(rounds: int, only: str, output: Path | None) -> None:
    """Count each work's step with each of its levers, beside compiled timm under DDP."""
    output = output or RESULTS / "null-gpu.json"
    results = {"format_version": PREDICTED_FORMAT_VERSION, **environment(), "groups": {}}
    if only and output.exists():  # The other groups are kept.
        results["groups"] = json.loads(output.read_bytes())["groups"]
    with tempfile.TemporaryDirectory() as scratch:
        for name, (cases, timed_rounds) in _groups(rounds, Path(scratch)).items():
            if re.search(only, name):
                print(name, flush=True)
                results["groups"][name] = _in_turns(cases, timed_rounds)
                output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {write_report(output)}")


def _groups(rounds: int, scratch: Path) -> dict[str, tuple[dict[str, Case], int]]:
    """Return each group's cases, and the number of rounds in which the host is timed."""
    groups = {}
    for number, (name, work) in enumerate(NULL_GPU_WORKS.items()):
        cases = {lever: partial(_step, work, lever, scratch) for lever in work.cases}
        if number == 0:  # The host limits this one, so it gets more rounds, and a whole run.
            groups[name] = cases, rounds
            run_name = f"{work.title}, whole run, {work.ranks} x {work.micro_batch_size}"
            groups[run_name] = {"defaults": partial(_whole_run, work, scratch)}, 1
        else:
            groups[name] = cases, 1 if work.micro_batch_size <= _HOST_MATTERS_UP_TO else 0
    return groups


def _step(work: Work, lever_name: str, scratch: Path) -> Row:
    lever = LEVERS[lever_name]
    settings = work.settings | lever.all_settings(scratch)
    row = measure(
        "engine", work.ranks, recipe=work.recipe, settings=settings, library=lever.library
    )
    if lever.library == "vitscale":
        row["planner"] = _planned(work.recipe, settings, work.ranks, with_host=True)
    return row


def _whole_run(work: Work, scratch: Path) -> Row:
    settings = {
        "recipe": work.recipe,
        "data.train": pack_photographs(scratch, 4096),
        "output": scratch / "run",
        "model.num_classes": 1000,
        "log.every": 20,
    }
    return measure("run", work.ranks, flags=as_flags(settings))


def _in_turns(cases: dict[str, Case], timed_rounds: int) -> list[Row]:
    """Run each case at least once. Only the host's time varies, so only it is kept by round."""
    rows: dict[str, list[Row]] = {name: [] for name in cases}
    for number in range(max(1, timed_rounds)):
        for name in reversed(cases) if number % 2 else cases:
            print(f"  {name}", flush=True)
            rows[name].append(cases[name]())
    return [
        {"case": name, "host_ms": [round(row["host_ms"], 1) for row in measured[:timed_rounds]]}
        | {key: measured[0][key] for key in _STEP_FIGURES if key in measured[0]}
        for name, measured in rows.items()
    ]


def methods(work: Path) -> Row:
    """Count a step on 32 ranks of 64 samples. The host's time is the least of three rounds."""
    vitscale.save_model(vitscale.create_model("H/14"), work / "h14")
    teacher = {"objective.teacher": str(work / "h14")}
    cases = {
        "deit3/l16 with AdamW": ("deit3/l16", {"optim.name": "adamw"}),
        "deit3/l16 with Muon": ("deit3/l16", {"optim.name": "muon"}),
        "distill/b16 from H/14": ("distill/b16", teacher),
        "The same in stage 3": ("distill/b16", teacher | {"ds_config": "zero3"}),
        "dino/b16": ("dino/b16", {}),
        "dinov2/l16": ("dinov2/l16", {}),
        "dinov2/l14_21k": ("dinov2/l14_21k", {}),
    }
    batch = {"train.batch_size": 32 * 64}
    by_round: dict[str, list[Row]] = {name: [] for name in cases}
    for _ in range(3):
        for name, (recipe, settings) in cases.items():
            by_round[name].append(_counted(recipe, settings | batch, 32, steps=10))
    rows = []
    for name, (recipe, settings) in cases.items():
        fastest = min(by_round[name], key=lambda row: row["host_ms"])
        rows.append({"case": name, **fastest, "planner": _planned(recipe, settings | batch, 32)})
    return {"rows": rows}


def backbones(work: Path) -> Row:
    """Count a step of DINOv3's H+ at 256 px on 8 ranks of 64 samples, beside timm's."""
    rows = []
    for drop_path in 0.0, 0.3:
        settings = {
            "model.name": DINOV3,
            "model.drop_path": drop_path,
            "model.drop_path_by_depth": "constant",
            "train.batch_size": 8 * 64,
        }
        for library in "timm", "vitscale":
            counted = _counted("dinov3/finetune", settings, 8, library=library)
            rows.append({"library": library, "drop_path": drop_path, **counted})
        rows[-1]["planner"] = _planned("dinov3/finetune", settings, 8)
    return {"model": DINOV3, "rows": rows}


def segmentation(work: Path) -> Row:
    """Count a step of L/16 at 512 px with 150 classes on 2 ranks of 8, and its head's part."""
    settings, rows = {"model.name": "L/16", "model.num_classes": 150}, []
    settings["train.cuda_graphs"] = False  # Their buffers would blur the comparison of memory.
    for name in "linear", "setr_naive", "setr_pup", "setr_mla", "eomt":
        recipe = f"segment/{name}"
        for library in "timm", "vitscale":
            print(recipe, library, flush=True)
            step = _counted(recipe, settings, 2, library=library, steps=3)
            del step["host_ms"]  # Three steps are too few to time.
            if name == "eomt":  # Its head runs inside the backbone, so that is subtracted.
                bare = _counted("finetune", settings | _BARE, 2, library=library, steps=1)
                head = {key: step[key] - bare[key] for key in ("roofline_ms", "peak_bytes")}
            else:
                one_rank = settings | {"train.batch_size": 8}
                head = measure("head", 1, recipe=recipe, settings=one_rank, library=library)
            alone = {key: head[key] for key in ("roofline_ms", "peak_bytes")}
            rows.append({"recipe": recipe, "library": library, **step, "head_and_loss": alone})
        rows[-1]["planner"] = _planned(recipe, settings, 2)
    return {"settings": settings, "rows": rows}


def detection(work: Path, only: str) -> Row:
    """Count a step of each detector with 80 classes on 2 ranks, beside its peer's."""
    # The peers have no drop path, and the buffers of CUDA graphs would blur the memory.
    shared = {"model.num_classes": 80, "model.drop_path": 0.0, "train.cuda_graphs": False}
    rows = []
    for recipe in filter(re.compile(only).search, DETECTORS):
        settings = shared | DETECTORS[recipe]
        for library, shown in ("timm", "peer"), ("vitscale", "vitscale"):
            print(recipe, shown, flush=True)
            step = _counted(recipe, settings, 2, library=library, steps=2)
            del step["host_ms"]  # Two steps are too few to time.
            rows.append({"recipe": recipe, "library": shown, **step})
        rows[-1]["planner"] = _planned(recipe, settings, 2)
    return {"settings": shared, "detectors": DETECTORS, "rows": rows}


def captions(work: Path) -> Row:
    """Count a step of clip/h14 on 256 ranks beside open_clip's, and with cached gradients."""
    ranks, size, recipe = 256, 64, "clip/h14"
    shared = {"train.micro_batch_size": size, "train.cuda_graphs": False}
    cases = {
        "open_clip": ("timm", 1, {}),
        "vitscale": ("vitscale", 1, {}),
        "vitscale in stage 0": ("vitscale", 1, {"ds_config": "zero0"}),
        "vitscale, 5 micro-steps": ("vitscale", 5, {}),
    }
    rows = []
    for name, (library, micro_steps, own) in cases.items():
        print(name, flush=True)
        settings = shared | own | {"train.batch_size": ranks * size * micro_steps}
        step = _counted(recipe, settings, ranks, library=library, steps=2)
        del step["host_ms"]  # Two steps are too few to time.
        rows.append({"case": name, "micro_steps": micro_steps, **step})
        if library == "vitscale":
            rows[-1]["planner"] = _planned(recipe, settings, ranks)
    return {"recipe": recipe, "ranks": ranks, "settings": shared, "rows": rows}


def lora(work: Path) -> Row:
    """Count a step of LoRA on one GPU: beside peft on timm, and of the largest backbones."""
    shared = {"model.lora_rank": 4, "model.num_classes": 100, "model.drop_path": 0.0}
    shared |= {"train.batch_size": 32, "train.cuda_graphs": False, "optim.ema": None}
    large = {"model.recompute": "full"}
    cases = [
        *((name, library, {}) for name in ("B/16", "H/14") for library in ("timm", "vitscale")),
        ("H/14", "vitscale", {"model.lora_rank": None}),
        ("g/14", "vitscale", {}),
        ("7B/16", "timm", large),
        ("7B/16", "vitscale", large),
    ]
    rows = []
    for name, library, own in cases:
        print(name, library, own, flush=True)
        settings = shared | own | {"model.name": name}
        step = _counted("finetune", settings, 1, library=library, steps=2)
        del step["host_ms"]  # Two steps are too few to time.
        shown = "peft" if library == "timm" else library
        rows.append({"model": name, "library": shown, "settings": own, **step})
        if library == "vitscale":
            rows[-1]["planner"] = _planned("finetune", settings, 1)
    return {"settings": shared, "rows": rows}


def patterns(work: Path) -> Row:
    """Count a step of L/16 in each attention pattern, and of transformers' ViTDet, on one rank."""
    rows = []
    for size, batch in PATTERN_BATCHES.items():
        for name, own in PATTERNS.items():
            settings = WITH_PATTERNS | own | {"model.image_size": size, "train.batch_size": batch}
            has_peer = (name, size) == ("vitdet", 1024)
            for library in ("timm", "vitscale") if has_peer else ("vitscale",):
                print(name, size, library, flush=True)
                step = _counted("finetune", settings, 1, library=library, steps=2)
                del step["host_ms"]  # Two steps are too few to time.
                shown = "transformers" if library == "timm" else library
                rows.append({"pattern": name, "size": size, "library": shown, **step})
            rows[-1]["planner"] = _planned("finetune", settings, 1)
    igpt = {"train.batch_size": 8 * 16, "train.cuda_graphs": False}
    of_igpt = []
    for recipe in "igpt/s", "igpt/l":
        step = _counted(recipe, igpt, 8, steps=2)
        del step["host_ms"]
        of_igpt.append({"recipe": recipe, **step, "planner": _planned(recipe, igpt, 8)})
    shared = {"settings": WITH_PATTERNS, "batches": PATTERN_BATCHES, "patterns": PATTERNS}
    return shared | {"rows": rows, "igpt": of_igpt}


def _counted(recipe: str, settings: Settings, ranks: int, **options: object) -> Row:
    row = measure("engine", ranks, recipe=recipe, settings=settings, **options)
    return {key: row[key] for key in ("host_ms", *_FIGURES, "compiled_graphs")}


def _planned(recipe: str, settings: Settings, ranks: int, with_host: bool = False) -> Row:
    """Return the planner's predictions of the null GPU's figures."""
    workload = workload_of(configure(recipe, settings), ranks)
    host = {"host_ms": engine_host_ms(workload)} if with_host else {}
    return host | {
        "roofline_ms": 1e3 * roofline_seconds(workload, GPUS["h100"]),
        "peak_bytes": predict_memory(workload).total,
    }
