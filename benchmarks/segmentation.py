"""Train each segmentation recipe on CamVid, and segment a very large image.

CamVid is by Brostow, Fauqueur and Cipolla (University of Cambridge).
"""

import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from PIL import Image

import vitscale
from benchmarks.data import measure_command
from benchmarks.harness import CASES, TOOLS, Row, Settings, as_flags, read_metrics, run

BACKBONE = "facebook/dinov2-small"
SIZE, BATCH, STEPS = 224, 4, 300
# These cut the recipes down to what two CPU cores can train.
SHORT_RUN = {"init": BACKBONE, "data.ignore_index": 11, "data.workers": 0, "eval.every": "50%"}
SHORT_RUN |= {"model.image_size": SIZE, "train.batch_size": BATCH, "train.duration": STEPS}
RECIPES: dict[str, Settings] = {
    "linear": {},
    "setr_naive": {},
    "setr_pup": {"model.head_width": 64},
    "setr_mla": {"model.head_width": 64},
    "eomt": {"model.image_size": 112, "model.queries": 20, "objective.points_across": 48},
}


def camvid(work: Path, data: Path, only: str, runs: Path | None) -> Row:
    """Fine-tune DINOv2-S with each head, and the linear one with a plain script too."""
    work = runs or work
    train, val = split_by_drive(data, work)
    sets = {"data.train": train / "images", "data.labels": train / "masks"}
    sets |= {"data.val": val / "images", "data.val_labels": val / "masks"}
    rows = []
    for name in filter(re.compile(only).search, RECIPES):
        settings = {"recipe": f"segment/{name}", "output": work / name} | SHORT_RUN | RECIPES[name]
        run("vitscale", "finetune", *as_flags(settings | sets))
        rows.append({"case": name, **RECIPES[name], **read_metrics(work / name, "val_miou")[-1]})
    if re.search(only, "plain"):
        words = sys.executable, CASES / "plain_segment.py", train, val, BACKBONE, SIZE, BATCH, STEPS
        printed = subprocess.check_output([*map(str, words), "0"])
        rows.append({"case": "linear, in plain torch", "val_miou": float(printed)})
    images = {each.name: len(list((each / "images").iterdir())) for each in (train, val)}
    return {"settings": SHORT_RUN, "images": images, "rows": rows}


def split_by_drive(data: Path, work: Path) -> tuple[Path, Path]:
    """Validate on the last third of each drive, since neighbouring frames are alike."""
    names = sorted(path.name for path in (data / "images").iterdir())
    for _, frames in groupby(names, lambda name: name.partition("_")[0]):
        drive = list(frames)
        for number, name in enumerate(drive):
            for kind in "images", "masks":
                folder = work / ("train" if number < 2 * len(drive) / 3 else "val") / kind
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy2(data / kind / name, folder)
    return work / "train", work / "val"


def large_image(work: Path) -> Row:
    """Measure `predict`'s peak memory on square images, which it segments at their own size."""
    from skimage.data import astronaut

    classes, rows = 5, []
    small = {"depth": 1, "width": 32, "heads": 1, "image_size": 512}
    model = vitscale.create_model("Ti/16", **small, num_classes=classes, head="segment_linear")
    vitscale.save_model(model, work / "model")
    for side in 1000, 10_000:
        Image.fromarray(astronaut()).resize((side, side)).save(path := work / f"{side}.jpg")
        words = "predict", work / "model", path, "--output", work / f"{side}-masks"
        cost = measure_command(TOOLS / "vitscale", *words, "--data.short_side", "native")
        assert Image.open(work / f"{side}-masks" / f"{side}.png").size == (side, side)
        whole = {"mib_of_whole_logits": 4 * classes * side**2 >> 20}
        rows.append({"side": side, "peak_mib": cost["mib"], **whole})
    return {"classes": classes, "rows": rows}
