"""Measure the finders of wrong labels and of near duplicates, on faults that are planted."""

import csv
import json
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from safetensors.numpy import save_file

from benchmarks.harness import TOOLS, Row, run
from benchmarks.sample_data import FASHION_CLASSES, read_fashion_mnist

MODEL, SWAPPED, COPIES = "facebook/dinov2-small", 0.05, 200
_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS


def plant(source: Path, split: str, count: int, folder: Path) -> tuple[set[str], dict[str, str]]:
    """Write class folders. Return the images with a swapped label, and each copy's original."""
    images, labels = (each[:count] for each in read_fashion_mnist(source, split))
    rng, classes = np.random.default_rng(0), len(FASHION_CLASSES)
    swapped, copied = np.split(rng.permutation(count)[: (n := int(SWAPPED * count)) + COPIES], [n])
    labels = labels.astype(int)
    labels[swapped] = (labels[swapped] + rng.integers(1, classes, n)) % classes
    keys = [f"{FASHION_CLASSES[label]}/{number}.png" for number, label in enumerate(labels)]
    for key, pixels in zip(keys, images, strict=True):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / key)
    originals = {}
    for turn, number in enumerate(
        copied
    ):  # A third is resized, a third recompressed, a third both.
        image, side = Image.fromarray(images[number]), round(28 * 2 ** rng.uniform(-0.5, 2))
        image = image if turn % 3 == 1 else image.resize((side, side), rng.choice(_FILTERS))
        key = keys[number].replace(".png", "-copy.jpg" if turn % 3 else "-copy.png")
        image.save(folder / key, quality=int(rng.integers(50, 96)))
        originals[key] = keys[number]
    return {keys[number] for number in swapped}, originals


def finders(work: Path, source: Path, images: int) -> Row:
    """Run both commands with their defaults, and score them against what was planted."""
    swapped, originals = plant(source, "train", images, folder := work / "images")
    model = "--init", MODEL, "--ds_config", "zero2_bf16"  # A GPU embeds in bf16 too.
    run("vitscale", "mislabelled", folder, *model, "--output", work / "labels")
    features = work / "labels" / "train.safetensors"
    run("vitscale", "duplicates", features, "--output", work / "copies")

    def read(file: Path) -> list[dict[str, str]]:
        with file.open(encoding="utf-8") as lines:
            rows = list(csv.DictReader(lines))
        return [row | {"image": row["image"].removeprefix("images/")} for row in rows]

    suspects = [row["image"] for row in read(work / "labels" / "labels.csv") if row["suggested"]]
    group_of = {row["image"]: row["group"] for row in read(work / "copies" / "groups.csv")}
    found = sum(c in group_of and group_of[c] == group_of.get(o) for c, o in originals.items())
    dropped = len(group_of) - len(set(group_of.values()))
    return {
        "model": MODEL,
        "images": images + COPIES,
        "wrong labels": _scores(len(swapped & set(suspects)), len(suspects), len(swapped)),
        "duplicates": _scores(found, dropped, COPIES),
    }


def _scores(right: int, named: int, planted: int) -> Row:
    shares = {"precision": 100 * right / max(1, named), "recall": 100 * right / planted}
    return {"planted": planted, "named": named, "right": right, **shares}


def duplicates_at_scale(work: Path) -> Row:
    """Time `duplicates` on generated embeddings in 2,000 clusters, of which 1% are noisy copies."""
    rows = []
    for count in 100_000, 1_000_000:
        copies = _write_embeddings(file := work / f"{count}.safetensors", count)
        began, peak, output = time.perf_counter(), 0, work / f"found-{count}"
        job = psutil.Popen([TOOLS / "vitscale", "duplicates", file, "--output", output])
        while job.poll() is None:
            peak = max(peak, job.memory_info().rss)
            time.sleep(0.05)
        seconds = round(time.perf_counter() - began, 1)
        with (output / "groups.csv").open() as lines:
            group_of = {int(row["image"]): row["group"] for row in csv.DictReader(lines)}
        found = sum(group_of.get(n, 0) == group_of.get(n + copies, 1) for n in range(copies))
        scores = _scores(found, len(group_of) - len(set(group_of.values())), copies)
        sizes = {"file_gib": file.stat().st_size / 2**30, "peak_gib": peak / 2**30}
        rows.append({"embeddings": count, "seconds": seconds, **sizes, **scores})
        file.unlink()
    return {"rows": rows}


def _write_embeddings(file: Path, count: int, width: int = 384) -> int:
    """Rows of a cluster have a cosine of 0.8, and a copy has 0.985 with its original."""
    rng, copies = np.random.default_rng(0), count // 100
    centres = 2 * rng.standard_normal((2000, width), np.float32)
    features = centres[rng.integers(len(centres), size=count)]
    features += rng.standard_normal(features.shape, np.float32)
    noise = 0.4 * rng.standard_normal((copies, width), np.float32)
    features[copies : 2 * copies] = features[:copies] + noise
    keys = np.frombuffer(json.dumps(list(map(str, range(count)))).encode(), np.uint8)
    save_file({"features": features, "keys": keys}, file)
    return copies
