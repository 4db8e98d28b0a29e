"""pack, embed and k-NN at a usual size and ten times it; DINOv2-S on a small, imbalanced set."""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from cases import fashion_mnist
from harness import ROOT, TOOLS, record
from PIL import Image
from safetensors.numpy import save_file

import vitscale

IMAGES, BANKS = (10_000, 100_000), (130_000, 1_300_000)
CLASSES, WIDTH, QUERIES = 1000, 768, 2000
VITSCALE = (TOOLS / "vitscale",)
PEER = sys.executable, ROOT / "benchmarks" / "cases" / "plain_tools.py"


def measured(*words: object) -> dict[str, Any]:
    """A command's seconds, the peak of its processes' proportional memory, and its last line."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                members = process, *process.children(recursive=True)
                peak = max(peak, sum(member.memory_full_info().pss for member in members))
            time.sleep(0.25)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        said = output.read().strip().rpartition("\n")[2]
    return {"seconds": round(time.perf_counter() - start, 1), "mib": peak >> 20, "said": said}


def write_images(work: Path, count: int) -> None:
    """JPEGs of 160 x 120, in class folders and as one Parquet file."""
    rng, jpegs = np.random.default_rng(0), []
    for _ in range(100):
        coarse = Image.fromarray(rng.integers(0, 256, (30, 40, 3), dtype=np.uint8))
        coarse.resize((160, 120)).save(file := io.BytesIO(), "JPEG", quality=90)
        jpegs.append(file.getvalue())
    rows = [
        {"image": {"bytes": jpegs[n % 100], "path": f"{n % 50}/{n}.jpg"}, "label": n % 50}
        for n in range(count)
    ]
    for row in rows:
        (path := work / "folder" / row["image"]["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row["image"]["bytes"])
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, work / "set.parquet", row_group_size=1000, use_dictionary=False)


def write_features(path: Path, count: int) -> None:
    rng = np.random.default_rng(count)
    centres = 0.15 * np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    labels, features = np.arange(count) % CLASSES, rng.standard_normal((count, WIDTH), np.float32)
    features.reshape(-1, CLASSES, WIDTH)[:] += centres
    save_file({"features": features, "labels": labels}, path)


def scale(work: Path, _: argparse.Namespace) -> dict[str, Any]:
    """The model is one block, so that the command's own costs show."""
    model = vitscale.create_model("B/16", depth=1, image_size=32, num_classes=0)
    vitscale.export(model, work / "model", "timm")
    rows = []

    def compare(job: str, size: int, ours: tuple[object, ...], peer: tuple[object, ...]) -> None:
        both = {"vitscale": measured(*VITSCALE, *ours), "peer": measured(*PEER, *peer)}
        rows.append({"job": job, "size": size} | both)
        print(json.dumps(rows[-1]), flush=True)

    for count in IMAGES:
        write_images(own := work / str(count), count)
        for job, source in ("pack_folder", own / "folder"), ("pack_parquet", own / "set.parquet"):
            compare(job, count, ("pack", source, own / job), (job, source, own / f"{job}-peer"))
        inputs = work / "model", own / "folder"
        ours = "embed", *inputs, "--output", own / "ours", "--data.workers", 1
        compare("embed", count, ours, ("embed", *inputs, own / "theirs"))
        shutil.rmtree(own)
    write_features(work / "val", QUERIES)
    for count in BANKS:
        write_features(work / "bank", count)
        files = work / "bank", work / "val"
        compare("knn", count, ("knn", *files, "--k", 20), ("knn", *files))
    for row in rows:  # the others' lines name temporary files
        for each in (row["vitscale"], row["peer"]) if row["job"] != "knn" else ():
            del each["said"]
    return {"queries": QUERIES, "rows": rows}


SIZES = 128, 96, 64, 48, 32, 16, 12, 8, 6, 6  # of each class, for training
SMALL = {"model.image_size": 112, "data.workers": 0, "train.duration": "10ep", "eval.every": None}


def small_set(work: Path, options: argparse.Namespace) -> dict[str, Any]:
    """The last step's weights, on 50 test images of each class. Nothing is chosen by them."""
    fashion_mnist.write_folders(options.source, "train", work / "train", SIZES)
    fashion_mnist.write_folders(options.source, "t10k", work / "val", [50] * 10)
    init, files = "facebook/dinov2-small", (work / "train.safetensors", work / "val.safetensors")
    for file in files:
        vitscale.embed(init, work / file.stem, file, {"model.image_size": 112})
    scores = {"k-NN": vitscale.knn(*files), "linear probe": vitscale.linear_probe(*files)}
    settings = SMALL | {"data.train": work / "train", "data.val": work / "val"}
    run = vitscale.train("finetune_small", settings, init=init, output=work / "finetune_small")
    scores["finetune_small"] = {n: run.metrics[n] for n in ("val_top1", "ema_top1")}
    return {"sizes": SIZES, "settings": SMALL, "scores": scores}


PARTS = {"scale": scale, "small-set": small_set}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--scratch", help="A folder with 10 GB free.")
    if "small-set" in sys.argv:
        fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as work:
        record(f"own-data-{options.part}", PARTS[options.part](Path(work), options))


if __name__ == "__main__":
    main()
