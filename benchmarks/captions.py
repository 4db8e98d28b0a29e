"""Score a published SigLIP on photos of COCO (the COCO Consortium), here and in transformers."""

import json
import shutil
from pathlib import Path

import torch
from PIL import Image

import vitscale
from benchmarks.harness import Row

MODEL, PROMPT = "google/siglip-base-patch16-224", "a photo of a {}."


def coco(work: Path, data: Path) -> Row:
    """Measure recall on the captions, and top-1 with each photo's largest object as its class."""
    captions, images = data / "annotations" / "captions_val2017.json", data / "val2017"
    _sort_by_largest_object(data, work / "classes")
    ours = vitscale.evaluate(MODEL, images, {"data.labels": captions})
    ours["val_retrieval_loss"] = ours["val_loss"]
    ours |= vitscale.evaluate(MODEL, work / "classes", {"eval.prompts": PROMPT})
    theirs = _by_transformers(images, json.loads(captions.read_bytes()), work / "classes")
    rows = [
        {"metric": n, "vitscale": ours[f"val_{n}"], "transformers": v} for n, v in theirs.items()
    ]
    return {
        "model": MODEL,
        "images": ours["val_samples"],
        "classes": len(ours["classes"]),
        "rows": rows,
    }


def _sort_by_largest_object(data: Path, folder: Path) -> None:
    content = json.loads((data / "annotations" / "instances_val2017.json").read_bytes())
    names = {each["id"]: each["name"] for each in content["categories"]}
    by_size = sorted(content["annotations"], key=lambda each: each["area"])
    largest = {each["image_id"]: names[each["category_id"]] for each in by_size}
    for image in (each for each in content["images"] if each["id"] in largest):
        (place := folder / largest[image["id"]]).mkdir(parents=True, exist_ok=True)
        shutil.copy(data / "val2017" / image["file_name"], place)


@torch.no_grad()
def _by_transformers(images: Path, captions: dict, classes: Path) -> dict[str, float]:
    from transformers import AutoModel, AutoProcessor

    model, processor = AutoModel.from_pretrained(MODEL), AutoProcessor.from_pretrained(MODEL)

    def run(files: list[Path], texts: list[str]) -> torch.Tensor:
        photos = [Image.open(file).convert("RGB") for file in files]
        inputs = processor(text=texts, images=photos, padding="max_length", return_tensors="pt")
        return model(**inputs).logits_per_image

    ids = [image["id"] for image in captions["images"]]
    owners = torch.tensor([ids.index(each["image_id"]) for each in captions["annotations"]])
    files = [images / image["file_name"] for image in captions["images"]]
    logits, scores = run(files, [each["caption"] for each in captions["annotations"]]), {}
    for k in 1, 5, 10:
        of_images = owners[logits.topk(k).indices] == torch.arange(len(ids))[:, None]
        scores[f"image_to_text_r{k}"] = of_images.any(dim=1)
        scores[f"text_to_image_r{k}"] = (logits.T.topk(k).indices == owners[:, None]).any(dim=1)
    firsts = logits[:, [owners.tolist().index(number) for number in range(len(ids))]]
    pair_losses = -torch.nn.functional.logsigmoid((2 * torch.eye(len(ids)) - 1) * firsts)

    files, names = sorted(classes.glob("*/*")), sorted(path.name for path in classes.iterdir())
    labels = torch.tensor([names.index(file.parent.name) for file in files])
    logits = run(files, list(map(PROMPT.format, names)))
    scores["top1"] = logits.argmax(dim=1) == labels
    scores["top5"] = (logits.topk(5).indices == labels[:, None]).any(dim=1)
    return {name: 100 * hits.double().mean().item() for name, hits in scores.items()} | {
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
        "retrieval_loss": pair_losses.sum(dim=1).mean().item(),
    }
