"""What a model learns from, and what that makes of the model."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from vitscale.config.model import ModelConfig
from vitscale.config.section import Rate, Section

COLOUR_LEVELS = 8  # masked patch prediction tells 3 bits of each channel


class ObjectiveConfig(Section):
    name: Literal["supervised", "masked_patch", "mae"] = "supervised"
    """Labels, the paper's masked patch prediction, or a masked autoencoder."""
    loss: Literal["cross_entropy", "sigmoid", "bce"] = "cross_entropy"
    """Softmax; a sigmoid loss summed over the classes; or DeiT III's mean on binary targets."""
    smoothing: Rate = 0.0
    """Label smoothing."""
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Share of the patches that are predicted. Unset: 0.5 for masked_patch, 0.75 for mae."""
    normalise_pixels: bool = True
    """MAE predicts each patch's pixels less their mean, over their deviation."""
    decoder_depth: PositiveInt | None = None
    """Blocks in MAE's decoder. Unset: 8, or the encoder's if fewer."""
    decoder_width: PositiveInt | None = None
    """Its width. Unset: 512, or the encoder's if less."""
    decoder_heads: PositiveInt | None = None
    """Its attention heads. Unset: 16 at width 512, otherwise the encoder's."""

    @property
    def needs_labels(self) -> bool:
        return self.name == "supervised"

    @property
    def masked_share(self) -> float:
        return self.mask_ratio or (0.75 if self.name == "mae" else 0.5)

    def masked_patches(self, model: ModelConfig) -> int:
        return model.patches - model.patches_left_by(self.masked_share)

    def encoder_for(self, model: ModelConfig) -> ModelConfig:
        """A model that does as much work as `model` does under this objective."""
        if self.needs_labels:
            return model
        every_token = {"pool": "mean", "class_token": model.has_class_token, "num_classes": 0}
        unseen = self.masked_share if self.name == "mae" else 0.0
        return model.model_copy(update=every_token | {"patch_dropout": unseen})

    def decoder_for(self, model: ModelConfig) -> ModelConfig:
        """MAE's blocks, on the encoder's grid and with its kernel and recomputation."""
        width = self.decoder_width or min(512, model.width)
        shared = {"image_size", "patch_size", "gelu", "norm_eps", "attention", "recompute"}
        return ModelConfig().model_copy(
            update={
                **{field: getattr(model, field) for field in shared},
                "depth": self.decoder_depth or min(8, model.depth),
                "width": width,
                "heads": self.decoder_heads or (16 if width == 512 else model.heads),
                "pool": "mean",
                "class_token": model.has_class_token,
            }
        )

    def check(self, model: ModelConfig) -> None:
        """Raises ValueError if `model` can't learn this way."""
        if self.needs_labels:
            return
        is_mae, decoder = self.name == "mae", self.decoder_for(model)
        obstacles = {
            "a ResNet, whose convolutions would see the masked pixels": model.resnet_stages,
            "model.pre_logits, which it would not train": model.pre_logits,
            "model.fc_norm, which it would not train": model.fc_norm,
            "model.freeze all, which leaves nothing to train": model.freeze == "all",
            "model.patch_dropout. Set objective.mask_ratio": model.patch_dropout,
            "relative positions, which need all patches": is_mae and model.positions == "relative",
            "an image of one patch": model.patches == 1,
            f"a decoder width of {decoder.width}, which 4 and its {decoder.heads} heads must "
            "divide": is_mae and (decoder.width % 4 or decoder.width % decoder.heads),
        }
        if found := [obstacle for obstacle, is_there in obstacles.items() if is_there]:
            raise ValueError(f"The objective {self.name} doesn't go with {found[0]}.")
