"""The model's settings, and the named sizes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vitscale.config.section import Rate, Section
from vitscale.errors import UserError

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
Size = tuple[int, int]  # height, width

# What a model's weights fix. Its input size, pooling and head can be adapted.
ARCHITECTURE = (
    *SET_BY_NAME,
    *("positions", "class_position", "gelu", "norm_eps", "qk_norm", "layer_scale"),
)


def _read_size(value: Any) -> Any:
    """384, or 256x384 as a flag gives it. A square is always one number."""
    sides = (
        re.split(r"\s*[x,]\s*", value.strip("[]() ").lower()) if isinstance(value, str) else value
    )
    if not isinstance(sides, list | tuple):
        return value
    if not 1 <= len(sides) <= 2 or not all(str(side).isdecimal() for side in sides):
        raise ValueError(f"{value!r} is not a size. Write it as 224, or as HEIGHTxWIDTH.")
    return sides[0] if sides[0] == sides[-1] else tuple(sides)


class ModelConfig(Section):
    name: str = "B/16"
    """Size and patch, such as B/16 or H/14. The sizes are Ti, S, B, L, H, g and G."""
    image_size: Annotated[
        PositiveInt | tuple[PositiveInt, PositiveInt], BeforeValidator(_read_size)
    ] = 224
    """The input's side in pixels, or HEIGHTxWIDTH."""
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
    num_classes: NonNegativeInt | None = None
    """Unset: the data's in a run, 1,000 in create_model. Outside a run, 0 gives no head."""
    pre_logits: bool = False
    """Put the paper's Linear and tanh before the head."""
    pool: Literal["token", "mean"] = "token"
    """Classify from a class token, or from the mean of the patch tokens."""
    class_token: bool | None = None
    """Have a class token, even if pool is mean. Unset: only if pool is token."""
    fc_norm: bool = False
    """Put the final norm after the pooling, as timm and MAE do with the mean."""
    positions: Literal["learned", "sincos"] = "learned"
    """A learned table, or big_vision's fixed sines and cosines."""
    class_position: bool = True
    """Learn a position for the class token too. DeiT III doesn't."""
    gelu: Literal["exact", "tanh"] = "exact"
    """timm and transformers use the exact GELU; Google's code uses the tanh form."""
    norm_eps: PositiveFloat = 1e-6
    """LayerNorm's epsilon."""
    qk_norm: bool = False
    """Apply LayerNorm to each head's queries and keys."""
    layer_scale: PositiveFloat | None = None
    """Initial value of LayerScale. Unset: no LayerScale."""
    initialisation: Literal["xavier", "normal"] = "xavier"
    """The paper's, with a zero head, or DeiT's: N(0, 0.02) in every Linear."""
    freeze: NonNegativeInt | Literal["all"] | None = None
    """Don't train the embeddings and the first n blocks; all leaves a linear probe."""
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
        return cls.sizes_of(values.get("name", cls.model_fields["name"].default)) | values

    @staticmethod
    def sizes_of(name: object) -> dict[str, int]:
        match = re.fullmatch(r"(?:ViT-)?(\w+)/(\d+)", str(name))
        if not match or match[1] not in SIZES:
            raise UserError(
                f"Unknown name {name!r}. Give a size ({', '.join(SIZES)}) and a patch, as in B/16."
            )
        return {**SIZES[match[1]], "patch_size": int(match[2])}

    @field_validator("class_token")
    @classmethod
    def _only_if_unusual(cls, value: bool | None, info: ValidationInfo) -> bool | None:
        """So that equal models have equal settings."""
        return None if value == (info.data.get("pool") == "token") else value

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}.")
        if any(side % self.patch_size for side in self.input_size):
            raise ValueError(
                f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}."
            )
        if self.pool == "token" and self.class_token is False:
            raise ValueError("pool: token needs a class token. Leave class_token unset.")
        if self.positions == "sincos" and self.width % 4:
            raise ValueError(f"sincos positions need a width that 4 divides, not {self.width}.")
        if self.frozen_blocks > self.depth:
            raise ValueError(f"freeze {self.freeze} must not exceed depth {self.depth}.")
        if (self.recompute_blocks or 0) > self.depth:
            raise ValueError(
                f"recompute_blocks {self.recompute_blocks} must not exceed depth {self.depth}."
            )
        return self

    @property
    def input_size(self) -> Size:
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def pixels(self) -> str:
        """In words."""
        return "x".join(map(str, dict.fromkeys(self.input_size))) + " px"

    @property
    def grid(self) -> Size:
        height, width = self.input_size
        return height // self.patch_size, width // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def has_class_token(self) -> bool:
        return self.pool == "token" or bool(self.class_token)

    @property
    def has_class_position(self) -> bool:
        return self.has_class_token and self.class_position and self.positions == "learned"

    @property
    def tokens(self) -> int:
        return self.patches + self.has_class_token

    @property
    def visible_patches(self) -> int:
        """Those that patch dropout leaves."""
        return max(1, int(self.patches * (1 - self.patch_dropout) + 1e-9))

    @property
    def training_tokens(self) -> int:
        return self.visible_patches + self.has_class_token

    @property
    def mlp_width(self) -> int:
        return self.mlp_size or 4 * self.width

    @property
    def classes(self) -> int:
        return 1000 if self.num_classes is None else self.num_classes

    @property
    def frozen_blocks(self) -> int:
        return self.depth if self.freeze == "all" else self.freeze or 0

    @property
    def recomputation(self) -> str:
        """In words."""
        in_all = self.recompute_blocks is None or self.recompute == "none"
        return self.recompute if in_all else f"{self.recompute} in {self.recompute_blocks} blocks"

    def layer_of(self, parameter: str) -> int:
        """0 for the embeddings, 1 to depth for the blocks, and one more for what follows them."""
        module, _, rest = parameter.partition(".")
        if module == "blocks":
            return 1 + int(rest.partition(".")[0])
        return 0 if module in ("cls_token", "pos_embed", "patch_embed") else self.depth + 1

    def is_frozen(self, parameter: str) -> bool:
        if self.freeze == "all":
            return not parameter.startswith("head.")
        return self.freeze is not None and self.layer_of(parameter) <= self.freeze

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
