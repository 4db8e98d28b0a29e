"""An objective: a student matches an averaged teacher across two crops, as in DINO.

vitscale pretrain --plugins examples/self_distillation.py --objective.name self_distillation
python examples/self_distillation.py    # the check
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import nn

import vitscale


@vitscale.register("self_distillation")
class SelfDistillation(vitscale.Objective):
    class Settings(vitscale.Section):
        prototypes: PositiveInt = 64
        """The outputs of the projection head."""
        teacher_temperature: PositiveFloat = 0.04
        """Lower than the student's 0.1, which sharpens the targets."""

    needs_labels = False
    best_by = "agreement"

    @classmethod
    def spec(cls, config):
        half = config.model.patch_size * (config.model.grid[0] // 2)
        large = vitscale.View.of(config, crop_scale=(0.5, 1))
        small = vitscale.View.of(config, size=half, crop_scale=(0.1, 0.5), color_jitter=0.4)
        return vitscale.Spec(views=[large, small])

    def __init__(self, model, config):
        super().__init__(model, config)
        self.head = nn.Linear(model.num_features, self.settings.prototypes)
        self.teacher = vitscale.ema(model, self.teacher_momentum)
        self.teacher_head = vitscale.ema(self.head, self.teacher_momentum)
        self.register_buffer("centre", torch.zeros(self.settings.prototypes))

    def teacher_momentum(self, step):
        return 0.9 + 0.1 * step / self.total_steps

    def score(self, images, batch, key):
        with torch.no_grad():
            taught = self.teacher_head(self.teacher(images, output="features")).float()
            targets = ((taught - self.centre) / self.settings.teacher_temperature).softmax(dim=1)
        logits = [
            self.head(self.model(view, key.fork(number), output="features")).float()
            for number, view in enumerate(batch.views)
        ]
        losses = sum(F.cross_entropy(each / 0.1, targets, reduction="none") for each in logits)
        return vitscale.Scores(
            losses / len(logits),
            metrics={"agreement": F.cosine_similarity(logits[1], taught)},
            sums={"taught": taught.sum(dim=0)},  # over the global batch, whatever the layout
        )

    def after_step(self, step, sums):
        self.centre.lerp_(sums["taught"] / self.config.train.batch_size, 0.1)


if __name__ == "__main__":
    print(vitscale.check_plugin(objective=SelfDistillation))
