"""A new task in one file: find a point in each image, with a field, a head and an evaluator.

Each image has a file beside it, as 1.json is beside 1.jpg, that reads {"point": [x, y]}.

vitscale pretrain --plugins examples/key_point.py --data.train TRAIN --data.val VAL \
    --model.head key_point --objective.name key_point
vitscale evaluate --plugins examples/key_point.py --init RUN --data.val VAL
vitscale predict --plugins examples/key_point.py RUN photo.jpg
python examples/key_point.py    # the check
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import vitscale


class Point(vitscale.Field):
    """A point that follows its image's crops, flips and turns."""

    def transform(self, value, geometry):
        point = geometry.to_view(value) / geometry.size[::-1]  # The view spans 0 to 1.
        return {"xy": point.astype(np.float32), "is_visible": geometry.shows(value)}

    def example(self, size):
        return {"xy": np.zeros(2, np.float32), "is_visible": True}


@vitscale.register("key_point")
class PointHead(vitscale.Head):
    """Scores each patch, and returns the mean of the patches' centres, weighted by a softmax."""

    class Settings(vitscale.Section):
        hidden: int = 32
        """The size of the head's hidden layer."""

    objective = "key_point"

    def __init__(self, config):
        super().__init__(config)
        hidden = self.settings.hidden
        self.mlp = nn.Sequential(nn.Linear(config.width, hidden), nn.GELU(), nn.Linear(hidden, 3))

    def forward(self, maps, size):
        outputs = self.mlp(maps[0].permute(0, 2, 3, 1)).float()  # (batch, rows, columns, 3)
        rows, columns = outputs.shape[1:3]
        ys, xs = (torch.arange(n, device=outputs.device) for n in (rows, columns))
        within = outputs[..., 1:].sigmoid()  # Each patch also says where in it the point is.
        x, y = (xs + within[..., 0]) / columns, (ys[:, None] + within[..., 1]) / rows
        weights = outputs[..., 0].flatten(1).softmax(dim=1)
        return torch.stack([(weights * each.flatten(1)).sum(dim=1) for each in (x, y)], dim=1)

    def predict(self, outputs, geometries):
        pairs = zip(outputs.cpu().numpy(), geometries, strict=True)
        return [geometry.to_source(xy * geometry.size[::-1]).tolist() for xy, geometry in pairs]


class PointError(vitscale.SetEvaluator):
    """The mean distance from the true point, as a fraction of the view's side."""

    names = ("point_error",)

    def add(self, batch, scores):
        point = batch.fields["point"]
        self.sum("distance", (scores.outputs - point["xy"]).norm(dim=1) * point["is_visible"])
        self.sum("visible", point["is_visible"])

    def finish(self):
        return {"point_error": self.totals["distance"] / self.totals["visible"]}


@vitscale.register("key_point")
class KeyPoint(vitscale.Objective):
    needs_labels = False

    @classmethod
    def spec(cls, config):
        if config.model.head != "key_point":
            raise vitscale.UserError("The objective key_point needs --model.head key_point.")
        return vitscale.Spec(fields={"point": Point("json.point")}, evaluator=PointError)

    def score(self, images, batch, key):
        found, point = self.model(images, key), batch.fields["point"]
        losses = (found - point["xy"]).square().sum(dim=1) * point["is_visible"]
        return vitscale.Scores(losses, found.detach())


def draw_dots(folder, count):
    """Write images of noise, each with one red dot, and return their folder."""
    Path(folder).mkdir()
    rng = np.random.default_rng(count)
    for number in range(count):
        image = Image.fromarray(rng.integers(64, size=(48, 64, 3), dtype=np.uint8))
        x, y = int(rng.integers(16, 48)), int(rng.integers(8, 40))
        ImageDraw.Draw(image).ellipse((x - 3, y - 3, x + 2, y + 2), "red")
        image.save(f"{folder}/{number}.png")
        Path(f"{folder}/{number}.json").write_text(f'{{"point": [{x}, {y}]}}')
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data:
        settings = {"model.head": "key_point", "augment.rotation": 20}
        settings["data.train"] = draw_dots(f"{data}/train", 60)
        settings["data.val"] = draw_dots(f"{data}/val", 11)
        print(vitscale.check_plugin(objective=KeyPoint, settings=settings))
