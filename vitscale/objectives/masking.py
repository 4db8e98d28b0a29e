"""What the objectives that hide patches have in common."""

from collections.abc import Mapping

from vitscale.config import Config, ModelConfig
from vitscale.errors import UserError


def masked_patches(model: ModelConfig, ratio: float) -> int:
    return model.patches - model.patches_left_by(ratio)


def check_maskable(config: Config, also: Mapping[str, object] | None = None) -> None:
    model = config.model
    obstacles = {
        "a ResNet, whose convolutions would see the masked pixels": model.resnet_stages,
        "model.pre_logits, which it would not train": model.pre_logits,
        "model.fc_norm, which it would not train": model.fc_norm,
        "attention pooling, which it would not train. Set model.pool to mean": (
            model.pool == "attention"
        ),
        "model.freeze all, which leaves nothing to train": model.freeze == "all",
        "model.patch_dropout. Set objective.mask_ratio": model.patch_dropout,
        "an image of one patch": model.patches == 1,
        **(also or {}),
    }
    if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
        raise UserError(f"The objective {config.objective.name} doesn't go with {found[0]}.")
