"""The open backbones: parity with transformers, an exported fine-tuning, and the null GPU."""

import argparse
import io
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from cases import fashion_mnist
from cases.engine_step import DINOV3, configure, workload_of
from harness import ROOT, as_flags, read_metrics, record, run
from null_gpu.measure import measure
from PIL import Image

import vitscale
from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import roofline_seconds

DINOV2 = "facebook/dinov2-small"
PUBLISHED = {
    DINOV2: 518,
    "facebook/dinov2-with-registers-small": 518,
    "google/siglip2-base-patch16-224": 224,
}
FINE_TUNING = {
    "recipe": "dinov2/finetune",
    "init": DINOV2,
    "ds_config": "zero2",
    "model.image_size": 112,
    "data.workers": 0,
    "optim.lr": 2e-5,
    "train.batch_size": 32,
    "train.duration": "2ep",
    "eval.every": "null",
}


def gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (found - expected).abs().max().item()


def in_timm(folder: Path) -> torch.nn.Module:
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@torch.no_grad()
def parity(work: Path, _: argparse.Namespace) -> dict[str, Any]:
    """The largest difference from transformers' pooler_output: ours, and each export's."""
    sys.path.insert(0, str(ROOT))
    import skimage.data

    from tests.support.backbones import BACKBONES, pooler_output, save_backbone

    photographs = [
        Image.fromarray(each()) for each in (skimage.data.chelsea, skimage.data.astronaut)
    ]
    rows = []
    for number, name in enumerate([*PUBLISHED, *BACKBONES]):
        source, out = name if name in PUBLISHED else work / f"{number}", work / f"{number}-out"
        theirs = (
            transformers.AutoModel.from_pretrained(name)
            if name in PUBLISHED
            else save_backbone(source, name)
        )
        ours = vitscale.load_model(
            source, **{"image_size": PUBLISHED[name]} if name in PUBLISHED else {}
        )
        pixels = torch.stack([ours.transform(each) for each in photographs])
        expected = pooler_output(theirs, pixels)
        for library in "timm", "transformers":
            vitscale.export(ours, out / library, library, headless=True)
        back = transformers.AutoModel.from_pretrained(out / "transformers")
        outputs = {
            "vitscale": ours(pixels),
            "timm export": in_timm(out / "timm")(pixels),
            "transformers export": pooler_output(back, pixels),
        }
        row = {"model": name, "pixels": ours.config.image_size, "published": name in PUBLISHED}
        rows.append(row | {kind: gap(output, expected) for kind, output in outputs.items()})
    return {"rows": rows}


@torch.no_grad()
def finetune(work: Path, options: argparse.Namespace) -> dict[str, Any]:
    """On two ranks. Each library then classifies the test images with its own preprocessing."""
    for split, count in ("train", 2000), ("t10k", 1000):
        fashion_mnist.pack(options.source, split, work / split, count)
    paths = {"data.train": work / "train", "data.val": work / "t10k", "output": work / "run"}
    script = ROOT / "launch" / "finetune.py"
    run("deepspeed", "--num_gpus", 2, script, *as_flags(FINE_TUNING | paths))
    for library in "timm", "transformers":
        run("vitscale", "export", work / "run", work / library, "--format", library)

    images = []
    for shard in sorted((work / "t10k").glob("*.tar")):
        with tarfile.open(shard) as tar:
            files = (tar.extractfile(member) for member in tar if member.name.endswith(".png"))
            images += [Image.open(io.BytesIO(file.read())).convert("RGB") for file in files]
    ours, first = vitscale.load_model(work / "run"), in_timm(work / "timm")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(first))
    second = transformers.AutoModelForImageClassification.from_pretrained(work / "transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(work / "transformers")
    classifiers = {
        "vitscale": lambda batch: ours(torch.stack(list(map(ours.transform, batch)))),
        "timm": lambda batch: first(torch.stack(list(map(transform, batch)))),
        "transformers": lambda batch: second(**processor(batch, return_tensors="pt")).logits,
    }
    logits = {
        name: torch.cat([classify(images[i : i + 50]) for i in range(0, len(images), 50)])
        for name, classify in classifiers.items()
    }
    expected = logits.pop("vitscale")
    agreement = {
        name: {
            "same_class": (each.argmax(1) == expected.argmax(1)).sum().item(),
            "logit_gap": gap(each, expected),
        }
        for name, each in logits.items()
    }
    scores = read_metrics(work / "run", "val_top1")[-1]
    return {"settings": FINE_TUNING, **scores, "class": type(second).__name__, **agreement}


def null_gpu(_: Path, __: argparse.Namespace) -> dict[str, Any]:
    """A step of DINOv3's H+ at 256 px, on 8 ranks of 64 samples, beside timm's."""
    rows, kept = (
        [],
        (
            "host_ms",
            "roofline_ms",
            "launches",
            "syncs",
            "peak_bytes",
            "kinds_ms",
            "compiled_graphs",
        ),
    )
    for drop_path in 0.0, 0.3:
        settings = {"model.name": DINOV3, "model.drop_path": drop_path, "train.batch_size": 8 * 64}
        settings |= {"model.drop_path_by_depth": "constant"}
        for library in "timm", "vitscale":
            counted = measure(
                "engine", 8, recipe="dinov3/finetune", settings=settings, library=library
            )
            rows.append(
                {"library": library, "drop_path": drop_path} | {k: counted[k] for k in kept}
            )
        workload = workload_of(configure("dinov3/finetune", settings), 8)
        rows[-1]["planner"] = {
            "roofline_ms": 1e3 * roofline_seconds(workload, GPUS["h100"]),
            "peak_bytes": predict_memory(workload).total,
        }
    return {"model": DINOV3, "rows": rows}


PARTS = {"parity": parity, "finetune": finetune, "null-gpu": null_gpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    if "finetune" in sys.argv:
        fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        record(f"backbones-{options.part}", PARTS[options.part](Path(work), options))


if __name__ == "__main__":
    main()
