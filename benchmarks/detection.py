"""Train each detection recipe on BCCD, whose blood cells are by cosmicad and akshaylamba."""

import re
from pathlib import Path

from benchmarks.harness import CASES, Row, Settings, as_flags, read_metrics, run
from benchmarks.speed.levers import Lever

# These cut the recipes down to what a CPU can train.
SHORT_RUN = {"init": "facebook/dinov2-small", "data.workers": 0, "eval.every": "20%"}
SHORT_RUN |= {"model.image_size": 224, "train.batch_size": 8, "train.duration": 500}
_SMALL_RCNN = {"model.head_width": 64, "model.proposals": 300, "objective.sampled_proposals": 128}
_SMALL_RCNN |= {"train.batch_size": 4, "train.duration": 300, "train.warmup": "10%"}
_SMALL_RCNN |= {"optim.head_lr_scale": 10, "eval.every": "50%"}
_BOX_BIAS = {"plugins": CASES / "box_bias_detr.py", "optim.head_lr_scale": 5, "optim.clip": 0.1}
_BOX_BIAS |= {"model.head": "box_bias_detr", "objective.name": "box_bias_detr"}
_SMALL_DETR = {"model.head_width": 128, "model.encoder_layers": 0, "model.decoder_layers": 3}
_SMALL_DETR |= {"model.image_size": 112, "train.duration": 1000, "train.warmup": "5%"}
_SMALL_DETR |= {"optim.lr": 5e-5}
RUNS: dict[str, Settings] = {
    "small": {"recipe": "detect/small"},
    "box_bias_detr": {"recipe": "detect/small"} | _BOX_BIAS,
    "vitdet": {"recipe": "detect/vitdet_b16", "model.window": 8} | _SMALL_RCNN,
    "vit_frcnn": {"recipe": "detect/vit_frcnn"} | _SMALL_RCNN,
    "detr": {"recipe": "detect/detr"} | _SMALL_DETR,
}


def bccd(work: Path, data: Path, only: str, runs: Path | None) -> Row:
    """Fine-tune DINOv2-S with each detector, in bf16 as on a GPU."""
    (work := runs or work).mkdir(parents=True, exist_ok=True)
    in_bf16 = Lever(in_json={"torch_autocast": {"enabled": True}}).all_settings(work)
    sets = {"data.labels": data / "Annotations"}
    for name in "train", "val":
        sets[f"data.{name}"] = data / "JPEGImages"
        sets[f"data.{name}_list"] = data / "ImageSets" / "Main" / f"{name}.txt"
    rows = []
    for name in filter(re.compile(only).search, RUNS):
        settings = SHORT_RUN | in_bf16 | RUNS[name] | sets | {"output": work / name}
        run("vitscale", "finetune", *as_flags(settings))
        own = {key: value for key, value in RUNS[name].items() if key != "plugins"}
        rows.append({"case": name, **own, "evaluations": read_metrics(work / name, "val_ap")})
    return {"settings": SHORT_RUN, "rows": rows}
