"""The model's settings, and the named sizes."""

import re
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vitscale.config.section import Rate, Section

SIZES = {
    "Ti": {"depth": 12, "width": 192, "heads": 3},
    "S": {"depth": 12, "width": 384, "heads": 6},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "L": {"depth": 24, "width": 1024, "heads": 16},
    "H": {"depth": 32, "width": 1280, "heads": 16},
    "g": {"depth": 40, "width": 1408, "heads": 16, "mlp_size": 6144},
    "G": {"depth": 48, "width": 1664, "heads": 16, "mlp_size": 8192},
}
SET_BY_NAME = ("patch_size", "depth", "width", "heads", "mlp_size")

Recompute = Literal["none", "cheap", "mlp", "full"]
AttentionKernel = Literal["auto", "flash", "cudnn", "efficient", "math"]


class ModelConfig(Section):
    name: str = "B/16"
    """Size and patch, such as B/16 or H/14. The sizes are Ti, S, B, L, H, g and G."""
    image_size: PositiveInt = 224
    """Side of the square input, in pixels."""
    patch_size: PositiveInt = 16
    """Side of a patch, in pixels. The name sets it."""
    depth: PositiveInt = 12
    """Number of blocks. The name sets it."""
    width: PositiveInt = 768
    """Size of a token. The name sets it."""
    heads: PositiveInt = 12
    """Number of attention heads. The name sets it."""
    mlp_size: PositiveInt | None = None
    """Hidden size of the MLP. Unset: the name's for g and G, otherwise 4 x width."""
    num_classes: PositiveInt | None = None
    """Unset: the data's in a run, 1,000 in create_model."""
    pre_logits: bool = False
    """Put the paper's Linear and tanh before the head."""
    pool: Literal["token", "mean"] = "token"
    """Classify from a class token, or from the mean of the patch tokens with no class token."""
    gelu: Literal["exact", "tanh"] = "exact"
    """timm and transformers use the exact GELU; Google's code uses the tanh form."""
    qk_norm: bool = False
    """Apply LayerNorm to each head's queries and keys."""
    layer_scale: PositiveFloat | None = None
    """Initial value of LayerScale. Unset: no LayerScale."""
    dropout: Rate = 0.0
    """Dropout after the position add and every dense layer but qkv."""
    drop_path: Rate = 0.0
    """Share of samples that skip each residual branch."""
    drop_path_by_depth: Literal["constant", "linear"] = "constant"
    """One rate in all blocks (DeiT III), or rising from 0 to drop_path (timm, MAE)."""
    patch_dropout: Rate = 0.0
    """Share of each image's patches that training leaves out."""
    attention: AttentionKernel = "auto"
    """The scaled_dot_product_attention kernel. auto leaves the choice to torch."""
    recompute: Literal["auto", Recompute] = "auto"
    """Recompute the least that fits, nothing, the norms and GELU, the MLP too, or all."""
    recompute_blocks: NonNegativeInt | None = None
    """Recompute in the first n blocks only. Unset: in all."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_name(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name = values.get("name", cls.model_fields["name"].default)
        match = re.fullmatch(r"(?:ViT-)?(\w+)/(\d+)", str(name))
        if not match or match[1] not in SIZES:
            raise ValueError(
                f"Unknown name {name!r}. Give a size ({', '.join(SIZES)}) and a patch, as in B/16."
            )
        return {**SIZES[match[1]], "patch_size": int(match[2]), **values}

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}.")
        if self.image_size % self.patch_size:
            raise ValueError(
                f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}."
            )
        if (self.recompute_blocks or 0) > self.depth:
            raise ValueError(
                f"recompute_blocks {self.recompute_blocks} must not exceed depth {self.depth}."
            )
        return self

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tokens(self) -> int:
        return self.patches + (self.pool == "token")

    @property
    def visible_patches(self) -> int:
        """Those that patch dropout leaves."""
        return max(1, int(self.patches * (1 - self.patch_dropout) + 1e-9))

    @property
    def training_tokens(self) -> int:
        return self.visible_patches + (self.pool == "token")

    @property
    def mlp_width(self) -> int:
        return self.mlp_size or 4 * self.width

    @property
    def classes(self) -> int:
        return self.num_classes or 1000

    @property
    def recomputation(self) -> str:
        """In words."""
        in_all = self.recompute_blocks is None or self.recompute == "none"
        return self.recompute if in_all else f"{self.recompute} in {self.recompute_blocks} blocks"

    def queries(self, block: int) -> int:
        """The tokens that a block puts out in training."""
        is_last = block == self.depth - 1
        return 1 if is_last and self.pool == "token" else self.training_tokens

    def drop_path_rate(self, block: int) -> float:
        if self.drop_path_by_depth == "linear":
            return self.drop_path * block / max(1, self.depth - 1)
        return self.drop_path

    def recompute_level(self, block: int) -> Recompute:
        chosen = self.recompute_blocks is None or block < self.recompute_blocks
        return self.recompute if chosen and self.recompute != "auto" else "none"
