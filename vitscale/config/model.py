"""The model's settings."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from vitscale.config.names import (
    SET_BY_NAME,
    sizes_of,
    stride_of,
    usual_mlp_size,
    with_timm_name_expanded,
)
from vitscale.config.section import Counts, OpenSection, Rate, Words, shown_default

Recompute = Literal["none", "cheap", "mlp", "full"]
AttentionKernel = Literal["auto", "flash", "cudnn", "efficient", "math"]
PatternName = Literal["global", "window", "strided", "neighbourhood", "axial"]
Size = tuple[int, int]  # height, width

# A model's weights fix these settings. Its input size, pooling and head can be adapted.
ARCHITECTURE = (
    *SET_BY_NAME,
    *("positions", "class_position", "gelu", "norm_eps", "qk_norm", "layer_scale"),
    *("registers", "rope_base", "pre_norm", "patch_bias", "qkv_bias", "proj_bias"),
    *("norm", "palette", "start_token"),
)
# These say how a head is run, and how its results are given. Its weights fit any value of them.
HEAD_OPTIONS = {
    "class_ids",
    "class_colours",
    "max_detections",
    "nms_iou",
    "proposals",
    "head_dropout",
}
# These say what attention sees. They come with the weights, but fine-tuning may change them.
PATTERN = (
    *("block_attention", "window", "global_blocks"),
    *("pad_windows", "decomposed_positions", "causal"),
)
POOLING = ("pool", "class_token", "fc_norm", "final_norm")
_POOLS_WITH_THE_TOKEN = ("token", "token_and_mean")
_RESNET_SETTINGS = {
    *("name", "image_size", "depth", "resnet_stages", "resnet_width", "num_classes"),
    *("head", "head_activation", "initialisation", "freeze", "recompute"),
}


def _read_size(value: Any) -> Any:
    """Parse a size such as 384 or 256x384. A square always becomes one number."""
    sides = (
        re.split(r"\s*[x,]\s*", value.strip("[]() ").lower()) if isinstance(value, str) else value
    )
    if not isinstance(sides, list | tuple):
        return value
    if not 1 <= len(sides) <= 2 or not all(str(side).isdecimal() for side in sides):
        raise ValueError(f"{value!r} is not a size. Write it as 224, or as HEIGHTxWIDTH.")
    return sides[0] if sides[0] == sides[-1] else tuple(sides)


ImageSize = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], BeforeValidator(_read_size)]


def image_sides(value: Any) -> Size | None:
    """Return the height and width of an image_size as written, or None if it is invalid."""
    try:
        size = TypeAdapter(ImageSize).validate_python(value)
    except ValueError:
        return None
    return (size, size) if isinstance(size, int) else size


# These are far past any published model. They keep a typo from filling the memory.
_LIMITS = {
    "depth": 1024,
    "width": 2**16,
    "mlp_width": 2**18,
    "classes": 10**7,
    "patches": 2**16,
    "registers": 1024,
}
_LONGEST_SIDE = 2**14


class ModelConfig(OpenSection):
    name: str = "B/16"
    """A size and a patch, as in B/16 or So400m/14; R50+B/16; R50x1; or timm's name."""
    image_size: ImageSize = 224
    """The input's side in pixels, or HEIGHTxWIDTH."""
    patch_size: PositiveInt = 16
    """Side of a patch, in pixels. The name sets it."""
    drop_remainder: bool = False
    """Allow sides that the patch doesn't divide, and ignore the last rows and columns."""
    palette: Annotated[int, Field(ge=2, le=4096)] | None = None
    """Take each pixel as one of this many colours, which are fitted to the data, as iGPT does."""
    start_token: bool = False
    """Move the pixels one place on, behind a learned token, so that each place predicts its own."""
    depth: NonNegativeInt = 12
    """Number of blocks: 0 in a ResNet. The name sets it."""
    width: PositiveInt = 768
    """Size of a token. The name sets it."""
    heads: PositiveInt = 12
    """Number of attention heads. The name sets it."""
    mlp: Literal["gelu", "swiglu"] = "gelu"
    """The MLP's kind. The name sets it."""
    mlp_size: PositiveInt | None = None
    """Hidden size of the MLP. Unset: the name's, or else 4 x width, or for SwiGLU 2/3 of that."""
    resnet_stages: Counts = ()
    """Units in each stage of a hybrid's or a ResNet's convolutions. The name sets it."""
    resnet_width: Annotated[float, Field(gt=0, le=16, multiple_of=0.5)] = 1
    """Multiplies their channels. The name sets it."""
    num_classes: NonNegativeInt | None = None
    """Unset: the data's in a run, 1,000 in create_model. Outside a run, 0 gives no head."""
    head: str | None = None
    """A head in place of the linear classifier, such as one for segmentation."""
    pixel_head: bool = False
    """Have a head that predicts each pixel's colour. The objective next_pixel trains it."""
    pre_logits: bool = False
    """Put the paper's Linear and tanh before the head."""
    projection: PositiveInt | None = None
    """Project the features to an image embedding of this size, as CLIP does. Unset: don't."""
    head_activation: Literal["softmax", "sigmoid", "none"] | None = None
    """From logits to predictions. Unset: the source's; sigmoid for one output; or softmax."""
    pool: Literal["token", "mean", "attention", "token_and_mean"] = "token"
    """Classify from a class token, the patches' mean, a learned query, or the first two joined."""
    class_token: bool | None = None
    """Have a class token, even if the pooling doesn't use it. Unset: only if it does."""
    registers: NonNegativeInt = 0
    """Learned tokens that have no position and are never pooled."""
    pre_norm: bool = False
    """Put a norm before the blocks, as CLIP does."""
    final_norm: bool = True
    """Have a norm after the blocks. transformers' CLIP classifier doesn't."""
    fc_norm: bool = False
    """Put the final norm after the pooling, as timm and MAE do with the mean."""
    positions: Literal["learned", "none", "2d", "relative", "sincos", "rope"] = "learned"
    """One learned table; none; one for each axis; for each offset; fixed sines; or 2-D RoPE."""
    class_position: bool = True
    """Learn a position for the class token too. DeiT III doesn't."""
    antialias_positions: bool = True
    """Antialias when the learned table is resized. DINOv2 without registers doesn't."""
    rope_base: Annotated[float, Field(gt=1)] = 100
    """RoPE's periods run from 1 up to this, where the image's side is 2."""
    rope_rescale: Annotated[float, Field(ge=1)] = 1
    """Each training step scales RoPE's coordinates by up to this factor. DINOv3 has 2."""
    block_attention: Annotated[tuple[PatternName, ...], Words, Field(min_length=1)] = ("global",)
    """What a patch sees: global, window, strided, neighbourhood or axial. A list is repeated."""
    window: Annotated[int, Field(ge=2, le=256)] = 7
    """The side of a window or a neighbourhood, or the stride, in patches."""
    global_blocks: Annotated[tuple[int, ...], Words] = ()
    """The blocks that keep global attention, counted from 0. The last is -1."""
    pad_windows: bool = False
    """Fill the windows at the edges with tokens of zeros, which are attended to, as ViTDet does."""
    decomposed_positions: bool = False
    """Add ViTDet's relative positions: in each block, a table for rows and one for columns."""
    causal: bool = False
    """A patch sees no patch that comes after it, row by row."""
    gelu: Literal["exact", "tanh", "quick"] = "exact"
    """timm and transformers use the exact GELU, Google the tanh form, and OpenAI QuickGELU."""
    patch_bias: bool = True
    """Have a bias in the patch embedding. CLIP doesn't."""
    qkv_bias: bool | Literal["qv"] = True
    """Have biases for the queries, keys and values. qv leaves the keys' out, as DINOv3 does."""
    proj_bias: bool = True
    """Have biases in attention's output and in the MLP."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm, or iGPT's RMSNorm, which neither centres nor shifts."""
    norm_eps: PositiveFloat = 1e-6
    """The norms' epsilon."""
    qk_norm: bool = False
    """Apply LayerNorm to each head's queries and keys."""
    layer_scale: PositiveFloat | None = None
    """Initial value of LayerScale. Unset: no LayerScale."""
    initialisation: Literal["xavier", "normal"] = "xavier"
    """The paper's, with a zero head unless under LAMB, or DeiT's: N(0, 0.02) in every Linear."""
    freeze: NonNegativeInt | Literal["all"] | None = None
    """Don't train the embeddings and the first n blocks; all leaves a linear probe."""
    lora_rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Freeze the backbone, and train the head and a term of this rank on each block's matrices."""
    lora_alpha: PositiveFloat = 16.0
    """Each low-rank term is multiplied by this, divided by the rank."""
    lora_unfrozen: Annotated[tuple[str, ...], Words] = ()
    """More layers that LoRA trains whole, such as norm or blocks.*.norm1. New ones are added."""
    dropout: Rate = 0.0
    """Dropout after the position add and every dense layer but qkv."""
    drop_path: Rate = 0.0
    """Fraction of samples that skip each residual branch."""
    drop_path_by_depth: Literal["constant", "linear"] = "constant"
    """One rate in all blocks (DeiT III), or rising from 0 to drop_path (timm, MAE)."""
    patch_dropout: Rate = 0.0
    """Fraction of each image's patches that training leaves out."""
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
        values = with_timm_name_expanded(values)
        return sizes_of(values.get("name", cls.model_fields["name"].default)) | values

    @field_validator("class_token")
    @classmethod
    def _only_if_unusual(cls, value: bool | None, info: ValidationInfo) -> bool | None:
        """Unset a value that the pooling implies, so that equal models have equal settings."""
        return None if value == (info.data.get("pool") in _POOLS_WITH_THE_TOKEN) else value

    @model_validator(mode="after")
    def _check_resnet(self) -> Self:
        if self.is_resnet != ("/" not in self.name):
            raise ValueError(
                f"depth can't be {self.depth} in {self.name}: a ResNet has depth 0, and a ViT at "
                "least 1. Leave depth unset."
            )
        if len(self.resnet_stages) not in range(self.is_resnet, 5):
            raise ValueError(f"resnet_stages takes 1 to 4 stages, not {len(self.resnet_stages)}.")
        if self.is_resnet:
            if fixes := [
                f"{field} to {shown_default(info) or 'null'}"
                for field, info in ModelConfig.model_fields.items()
                if field not in _RESNET_SETTINGS and getattr(self, field) != info.default
            ]:
                raise ValueError(f"A ResNet doesn't take a ViT's settings. Set {', '.join(fixes)}.")
        elif self.resnet_stages and self.patch_size % self.resnet_stride:
            raise ValueError(
                f"patch_size {self.patch_size} must be a multiple of {self.resnet_stride}, the "
                f"stride of {len(self.resnet_stages)} resnet_stages."
            )
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        found = [
            ("image_size", max(self.input_size), _LONGEST_SIDE),
            ("resnet_stages", sum(self.resnet_stages), _LIMITS["depth"]),
            *((name, getattr(self, name), most) for name, most in _LIMITS.items()),
        ]
        for name, value, most in found:
            if value > most:
                raise ValueError(f"{name} would be {value:,}, which is over the limit of {most:,}.")
        return self

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}.")
        is_uneven = any(side % self.patch_size for side in self.input_size)
        if not self.is_resnet and is_uneven and not (self.drop_remainder and self.patches):
            raise ValueError(
                f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}."
            )
        if self.drop_remainder and self.resnet_stages:
            raise ValueError("A hybrid's convolutions see every pixel. Leave drop_remainder unset.")
        if self.pool in _POOLS_WITH_THE_TOKEN and self.class_token is False:
            raise ValueError(f"pool: {self.pool} needs a class token. Leave class_token unset.")
        if self.fc_norm and (self.pool == "token_and_mean" or not self.final_norm):
            raise ValueError(
                "fc_norm needs final_norm: true, and a pool other than token_and_mean."
            )
        if self.positions == "rope" and self.width // self.heads % 4:
            raise ValueError(
                f"RoPE needs a head width that is a multiple of 4, not {self.width // self.heads}. "
                "Change width or heads."
            )
        parts = {"sincos": 4, "2d": 2}.get(self.positions, 1)
        if self.width % parts:
            raise ValueError(
                f"{self.positions} positions need a width that is a multiple of {parts}."
            )
        if self.projection and self.num_classes:
            raise ValueError(
                "A model with a classifier can't have a projection. Leave projection unset."
            )
        if self.head and (self.pre_logits or self.projection or self.patch_dropout):
            raise ValueError(
                f"The head {self.head} takes whole feature maps. Leave pre_logits, projection and "
                "patch_dropout unset."
            )
        if self.positions == "relative" and self.patch_dropout:
            raise ValueError("Relative positions need all patches. Set patch_dropout to 0.")
        if isinstance(self.freeze, int) and self.freeze > self.layers:
            raise ValueError(f"freeze {self.freeze} must not exceed the {self.layers} layers.")
        if (self.recompute_blocks or 0) > self.depth:
            raise ValueError(
                f"recompute_blocks {self.recompute_blocks} must not exceed depth {self.depth}."
            )
        return self

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        names, depth = self.block_attention, self.depth
        if depth % len(names):
            raise ValueError(
                f"block_attention lists {len(names)} patterns for {depth} blocks. Give one, one "
                "for each block, or a list whose repeats fill the blocks."
            )
        if outside := [block for block in self.global_blocks if not -depth <= block < depth]:
            raise ValueError(
                f"global_blocks has {outside[0]}, but the blocks are numbered 0 to {depth - 1}."
            )
        if "neighbourhood" in names and self.window % 2 == 0:
            raise ValueError(
                f"A neighbourhood has a centre, so window must be odd, not {self.window}."
            )
        if self.decomposed_positions and (others := set(names) - {"global", "window"}):
            raise ValueError(
                f"decomposed_positions goes with global and window attention, not {min(others)}."
            )
        if self.pad_windows and "window" in names and self.positions == "rope":
            raise ValueError("RoPE has no angles for the padding. Set pad_windows to false.")
        if self.has_pattern and self.patch_dropout:
            raise ValueError(
                f"{self.pattern_settings[0]} needs all patches. Set patch_dropout to 0."
            )
        if self.has_pattern and self.positions == "relative":
            raise ValueError(
                f"{self.pattern_settings[0]} doesn't go with positions: relative, whose bias is "
                "dense. Use other positions, such as learned with decomposed_positions."
            )
        if self.causal and (self.decomposed_positions or self.pad_windows):
            raise ValueError("causal doesn't go with pad_windows or decomposed_positions.")
        if self.causal and (self.prefix_tokens or self.head == "eomt"):
            raise ValueError(
                "Under causal attention, a class token, a register or a query of EoMT would see no "
                "patch. Leave them out, as with pool: mean."
            )
        return self

    @model_validator(mode="after")
    def _check_palette(self) -> Self:
        if self.palette and (self.patch_size > 1 or self.resnet_stages):
            raise ValueError("With a palette, each pixel is a token. Set patch_size to 1.")
        if (self.start_token or self.pixel_head) and not self.palette:
            raise ValueError("start_token and pixel_head need a palette.")
        if self.pixel_head and not (self.start_token and self.causal):
            raise ValueError("pixel_head needs start_token and causal, or it would see its answer.")
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by name. peft reads a model's config through this."""
        return self.model_dump()

    def without_head(self, **changes: Any) -> Self:
        """Return the settings of the backbone alone, with any other changes."""
        no_heads = {"num_classes": 0, "head": None, "pixel_head": False}
        backbone = self.model_copy(update=no_heads | changes)
        backbone.plugin_settings.clear()  # The copy has a dict of its own.
        return backbone

    def has_head_of(self, other: Self) -> bool:
        """Return whether the two have heads of one kind, with the same settings and outputs."""
        first, second = (
            (
                each.head,
                each.classes,
                each.model_dump(mode="json", include=each.plugin_settings.keys() - HEAD_OPTIONS),
            )
            for each in (self, other)
        )
        return first == second

    @property
    def has_classifier(self) -> bool:
        """Whether the head is the linear one."""
        return bool(self.classes) and not self.head

    @property
    def is_resnet(self) -> bool:
        return self.depth == 0

    @property
    def layers(self) -> int:
        """Return the number of blocks, or of a ResNet's stages."""
        return self.depth or len(self.resnet_stages)

    @property
    def features(self) -> int:
        """Return the size of the head's input."""
        if self.is_resnet:
            return self.resnet_channels[-1]
        return 2 * self.width if self.pool == "token_and_mean" else self.width

    @property
    def embedding_size(self) -> int:
        return self.projection or self.features

    @property
    def activation(self) -> str:
        """Return the head's activation. A softmax over one output would always be 1."""
        return self.head_activation or ("sigmoid" if self.classes == 1 else "softmax")

    @property
    def resnet_channels(self) -> list[int]:
        """Return the numbers of channels after the stem and after each stage."""
        plain = (64, 256, 512, 1024, 2048)[: 1 + len(self.resnet_stages)]
        return [int(channels * self.resnet_width) for channels in plain]

    @property
    def resnet_stride(self) -> int:
        return stride_of(self.resnet_stages)

    @property
    def embedded_patch(self) -> tuple[int, int]:
        """Return the channels and the side of the patch that becomes a token."""
        if self.resnet_stages:
            return self.resnet_channels[-1], self.patch_size // self.resnet_stride
        return 3, self.patch_size

    @property
    def shape(self) -> str:
        """Describe the architecture in words."""
        resnet = f"ResNet stages {self.resnet_stages} x{self.resnet_width:g}"
        vit = f"depth {self.depth}, width {self.width}, {self.heads} heads, patch {self.patch_size}"
        if self.is_resnet:
            return resnet
        if self.palette:
            vit += f", {self.palette} colours"
        if self.has_pattern:
            vit += f", attention {self.attention_in_words}"
        return f"{resnet}, {vit}" if self.resnet_stages else vit

    @property
    def input_size(self) -> Size:
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    @property
    def pixels(self) -> str:
        """Describe the input's size, such as "224 px"."""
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
        return self.pool in _POOLS_WITH_THE_TOKEN or bool(self.class_token)

    @property
    def has_class_position(self) -> bool:
        return self.has_class_token and self.class_position and self.positions == "learned"

    @property
    def prefix_tokens(self) -> int:
        """Return the number of tokens before the patches: the class token and the registers."""
        return self.has_class_token + self.registers

    @property
    def tokens(self) -> int:
        return self.patches + self.prefix_tokens

    @property
    def visible_patches(self) -> int:
        """Return the number of patches that patch dropout leaves."""
        return self.patches_left_by(self.patch_dropout)

    def patches_left_by(self, dropped: float) -> int:
        return max(1, int(self.patches * (1 - dropped) + 1e-9))

    @property
    def training_tokens(self) -> int:
        return self.visible_patches + self.prefix_tokens

    @property
    def pixel_vocabulary(self) -> int:
        """Return the number of input tokens: the palette's colours, and any start token."""
        return (self.palette or 0) + self.start_token

    @property
    def mlp_width(self) -> int:
        return self.mlp_size or usual_mlp_size(self.width, self.mlp)

    @property
    def classes(self) -> int:
        return 1000 if self.num_classes is None else self.num_classes

    @property
    def recomputes(self) -> bool:
        return self.recompute not in ("none", "auto")

    @property
    def recomputation(self) -> str:
        """Describe the recomputation, such as "mlp in 10 blocks"."""
        in_all = self.recompute_blocks is None or self.recompute == "none"
        return self.recompute if in_all else f"{self.recompute} in {self.recompute_blocks} blocks"

    @property
    def pattern_settings(self) -> list[str]:
        """Name the settings that make attention differ from a plain ViT's."""
        differ = {
            f"model.block_attention {','.join(self.block_attention)}": self._is_local,
            "model.decomposed_positions": self.decomposed_positions,
            "model.causal": self.causal,
        }
        return [setting for setting, is_set in differ.items() if is_set]

    @property
    def has_pattern(self) -> bool:
        return bool(self.pattern_settings)

    @property
    def attention_in_words(self) -> str:
        """Describe what attention sees, such as "window 14 (padded), global in blocks 5, 11"."""
        sized = {name: f"{name} {self.window}" for name in ("window", "strided", "neighbourhood")}
        sized["window"] += " (padded)" * self.pad_windows
        words = [" / ".join(sized.get(name, name) for name in self.block_attention)]
        if self.global_blocks and self._is_local:
            numbers = sorted({block % self.depth for block in self.global_blocks})
            words.append(f"global in blocks {', '.join(map(str, numbers))}")
        words += ["decomposed positions"] * self.decomposed_positions + ["causal"] * self.causal
        return ", ".join(words)

    @property
    def _is_local(self) -> bool:
        return any(self._named_pattern(block) != "global" for block in range(self.depth))

    def pattern_of(self, block: int) -> str:
        """Return a block's pattern. The axial blocks take rows and columns in turn."""
        if (name := self._named_pattern(block)) != "axial":
            return name
        earlier = sum(self._named_pattern(number) == "axial" for number in range(block))
        return ("rows", "columns")[earlier % 2]

    def _named_pattern(self, block: int) -> str:
        is_global = block in self.global_blocks or block - self.depth in self.global_blocks
        return "global" if is_global else self.block_attention[block % len(self.block_attention)]

    def drop_path_rate(self, block: int) -> float:
        if self.drop_path_by_depth == "linear":
            return self.drop_path * block / max(1, self.depth - 1)
        return self.drop_path

    def recompute_level(self, block: int) -> Recompute:
        chosen = self.recompute_blocks is None or block < self.recompute_blocks
        return self.recompute if chosen and self.recompute != "auto" else "none"
