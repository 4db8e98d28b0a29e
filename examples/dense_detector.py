"""A tiny detector in one file: each patch says if an object's centre is in it, and gives its box.

It needs only a head and an objective. Reading, augmenting, scoring and predicting boxes are built
in. It finds one object for each patch at most, so it shows the way but is no serious detector.

vitscale pretrain --plugins examples/dense_detector.py --model.head dense --objective.name dense \
    --data.train IMAGES --data.labels BOXES --data.val IMAGES --data.val_labels BOXES \
    --augment.scale_jitter 0.7,1.4
vitscale evaluate --plugins examples/dense_detector.py --init RUN --data.val IMAGES \
    --data.labels BOXES
vitscale predict --plugins examples/dense_detector.py RUN photo.jpg --json
python examples/dense_detector.py    # the check
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn

import vitscale


@vitscale.register("dense")
class DenseHead(vitscale.DetectionHead):
    class Settings(vitscale.DetectionHead.Settings):
        slots: int = 100
        """The most objects that are found in an image."""

    objective = "dense"

    def __init__(self, config):
        super().__init__(config)
        self.mlp = nn.Sequential(
            nn.Linear(config.width, 64), nn.GELU(), nn.Linear(64, config.classes + 4)
        )

    def patches(self, maps, size):
        """Return each patch's logits (batch, rows, columns, classes), and its box in pixels."""
        outputs = self.mlp(maps[0].permute(0, 2, 3, 1)).float()
        rows, columns = outputs.shape[1:3]
        ys, xs = (torch.arange(n, device=outputs.device) + 0.5 for n in (rows, columns))
        centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1) + outputs[..., :2]
        halves = F.softplus(outputs[..., 2:4])
        x0, y0, x1, y1 = torch.cat([centres - halves, centres + halves], dim=-1).unbind(-1)
        across, down = size[1] / columns, size[0] / rows
        boxes = torch.stack([x0 * across, y0 * down, x1 * across, y1 * down], dim=-1)
        return outputs[..., 4:] - 3, boxes  # Objects are rare, so their odds start low.

    def detections(self, logits, boxes):
        """Keep the highest scores among the patches that outscore their neighbours."""
        scores = logits.sigmoid().permute(0, 3, 1, 2)
        peaks = (scores * (scores == F.max_pool2d(scores, 3, 1, 1))).flatten(1)
        best = peaks.topk(min(self.settings.slots, peaks.shape[1]))
        boxes = boxes.flatten(1, 2)
        classes, patches = best.indices // boxes.shape[1], best.indices % boxes.shape[1]
        return vitscale.Detections(
            boxes.take_along_dim(patches[..., None], 1), best.values, classes
        )

    def forward(self, maps, size):
        return self.detections(*self.patches(maps, size))


@vitscale.register("dense")
class Dense(vitscale.Objective):
    needs_labels = False

    @classmethod
    def spec(cls, config):
        if config.model.head != "dense":
            raise vitscale.UserError("The objective dense needs --model.head dense.")
        return vitscale.Spec(fields={"boxes": vitscale.Boxes()})

    def prepare(self, micro_batches, ranks):
        """Count the objects that the whole step has for each image, so no layout changes it."""
        objects = sum(batch.fields["boxes"]["is_object"].sum() for batch, _ in micro_batches)
        mean = ranks.sum(objects).clamp(min=1) / self.config.train.batch_size
        return [mean] * len(micro_batches)

    def score(self, images, batch, key):
        head, truth, (height, width) = self.model.head, batch.fields["boxes"], images.shape[2:]
        logits, boxes = head.patches(self.model.maps_for_head(images, key), (height, width))
        _, rows, columns, classes = logits.shape
        x, y = ((truth["boxes"][..., :2] + truth["boxes"][..., 2:]) / 2).unbind(-1)
        patches = (y * rows / height).long() * columns + (x * columns / width).long()
        is_object = truth["is_object"].float()

        targets = torch.zeros_like(logits).flatten(1)
        targets = targets.scatter_add(1, patches * classes + truth["classes"], is_object).clamp(
            max=1
        )
        misses = F.binary_cross_entropy_with_logits(logits.flatten(1), targets, reduction="none")
        errors = (boxes.flatten(1, 2).take_along_dim(patches[..., None], 1) - truth["boxes"]).abs()
        losses = misses.sum(dim=1) + (errors.sum(dim=2) * is_object).sum(dim=1) * columns / width
        if self.training and batch.prepared is not None:
            return vitscale.Scores(losses / batch.prepared)
        # In evaluation each image stands alone, so that its loss doesn't depend on its batch.
        return vitscale.Scores(
            losses / is_object.sum(1).clamp(min=1), head.detections(logits, boxes)
        )


def draw_blocks(folder, count):
    """Write images of noise with up to two coloured blocks. Return the COCO file of their boxes."""
    Path(folder).mkdir()
    rng, images, objects = np.random.default_rng(count), [], []
    categories = [{"id": 3, "name": "red"}, {"id": 17, "name": "blue"}]
    for number in range(count):
        width, height = rng.integers(48, 72, 2).tolist()
        image = Image.fromarray(rng.integers(64, size=(height, width, 3), dtype=np.uint8))
        for category in rng.permutation(categories)[: number % 3]:
            w, h = rng.integers(14, 26, 2).tolist()
            x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
            ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), category["name"])
            entry = {"id": len(objects) + 1, "image_id": 100 + number, "bbox": [x, y, w, h]}
            objects.append(entry | {"category_id": category["id"], "area": w * h, "iscrowd": 0})
        image.save(f"{folder}/{number}.png")
        size = {"width": width, "height": height}
        images.append({"id": 100 + number, "file_name": f"{number}.png", **size})
    content = {"images": images, "annotations": objects, "categories": categories}
    Path(f"{folder}.json").write_text(json.dumps(content))
    return f"{folder}.json"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data:
        settings = {"model.head": "dense", "augment.scale_jitter": (0.7, 1.4)}
        settings |= {"data.train": f"{data}/train", "data.val": f"{data}/val"}
        settings["data.labels"] = draw_blocks(f"{data}/train", 60)
        settings["data.val_labels"] = draw_blocks(f"{data}/val", 11)
        print(vitscale.check_plugin(objective=Dense, settings=settings))
