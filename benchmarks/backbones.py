"""Check that open backbones, and exports of them, compute what timm and transformers do."""

import io
import tarfile
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image

import vitscale
from benchmarks.harness import ROOT, Row, launch, read_metrics, run
from benchmarks.sample_data import pack_fashion_mnist

DINOV2 = "facebook/dinov2-small"
# Each published model, with the image size at which it is compared.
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


def _largest_gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (found - expected).abs().max().item()


def _load_in_timm(folder: Path) -> torch.nn.Module:
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@torch.no_grad()
def parity(work: Path) -> Row:
    """Compare our output, and each export's, with transformers' `pooler_output`."""
    import skimage.data

    from tests.support.backbones import BACKBONES, pooler_output, save_backbone

    photographs = [Image.fromarray(a) for a in (skimage.data.chelsea(), skimage.data.astronaut())]
    rows = []
    for number, name in enumerate([*PUBLISHED, *BACKBONES]):
        out = work / f"{number}-out"
        if name in PUBLISHED:
            reference = transformers.AutoModel.from_pretrained(name)
            ours = vitscale.load_model(name, image_size=PUBLISHED[name])
        else:
            reference = save_backbone(work / str(number), name)
            ours = vitscale.load_model(work / str(number))
        pixels = torch.stack([ours.transform(photograph) for photograph in photographs])
        expected = pooler_output(reference, pixels)
        for library in "timm", "transformers":
            vitscale.export(ours, out / library, library, headless=True)
        exported = transformers.AutoModel.from_pretrained(out / "transformers")
        outputs = {
            "vitscale": ours(pixels),
            "timm export": _load_in_timm(out / "timm")(pixels),
            "transformers export": pooler_output(exported, pixels),
        }
        row = {"model": name, "pixels": ours.config.image_size, "published": name in PUBLISHED}
        rows.append(
            row | {kind: _largest_gap(output, expected) for kind, output in outputs.items()}
        )
    return {"rows": rows}


@torch.no_grad()
def finetune(work: Path, source: Path) -> Row:
    """Fine-tune on two ranks, export, and classify with each library's own preprocessing."""
    for split, count in ("train", 2000), ("t10k", 1000):
        pack_fashion_mnist(source, split, work / split, count)
    paths = {"data.train": work / "train", "data.val": work / "t10k", "output": work / "run"}
    launch(2, FINE_TUNING | paths, ROOT / "launch" / "finetune.py")
    for library in "timm", "transformers":
        run("vitscale", "export", work / "run", work / library, "--format", library)

    images = []
    for shard in sorted((work / "t10k").glob("*.tar")):
        with tarfile.open(shard) as tar:
            files = (tar.extractfile(member) for member in tar if member.name.endswith(".png"))
            images += [Image.open(io.BytesIO(file.read())).convert("RGB") for file in files]
    ours, in_timm = vitscale.load_model(work / "run"), _load_in_timm(work / "timm")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(in_timm))
    in_hf = transformers.AutoModelForImageClassification.from_pretrained(work / "transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(work / "transformers")
    classifiers = {
        "vitscale": lambda batch: ours(torch.stack(list(map(ours.transform, batch)))),
        "timm": lambda batch: in_timm(torch.stack(list(map(transform, batch)))),
        "transformers": lambda batch: in_hf(**processor(batch, return_tensors="pt")).logits,
    }
    logits = {
        name: torch.cat([classify(images[i : i + 50]) for i in range(0, len(images), 50)])
        for name, classify in classifiers.items()
    }
    expected = logits.pop("vitscale")
    agreement = {
        name: {
            "same_class": (found.argmax(1) == expected.argmax(1)).sum().item(),
            "logit_gap": _largest_gap(found, expected),
        }
        for name, found in logits.items()
    }
    scores = read_metrics(work / "run", "val_top1")[-1]
    return {"settings": FINE_TUNING, **scores, "class": type(in_hf).__name__, **agreement}
