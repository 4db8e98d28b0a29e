"""The text tower's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from vitscale.config.model import ModelConfig
from vitscale.config.section import Section


class TextConfig(Section):
    depth: Annotated[int, Field(ge=0, le=1024)] = 0
    """Number of blocks in the text tower. With 0, the model has none."""
    width: Annotated[int, Field(ge=1, le=2**16)] = 512
    """Size of a text token."""
    heads: Annotated[int, Field(ge=1, le=1024)] = 8
    """Number of attention heads."""
    mlp_size: Annotated[int, Field(ge=1, le=2**18)] | None = None
    """Hidden size of the MLP. Unset: 4 x width."""
    context: Annotated[int, Field(ge=2, le=8192)] = 77
    """Every text is cut or padded to this many tokens."""
    causal: bool = True
    """true: causal, and read at the end token, as in CLIP. false: read at the last, as SigLIP."""
    gelu: Literal["exact", "tanh", "quick"] = "exact"
    """The form of the GELU, as for model.gelu."""
    norm_eps: PositiveFloat = 1e-5
    """The norms' epsilon."""
    loss: Literal["softmax", "sigmoid"] = "softmax"
    """CLIP's softmax over the batch, or SigLIP's sigmoid of each pair, whose logit has a bias."""
    tokenizer: str | None = None
    """A Hugging Face id, or a folder with a tokenizer. Unset: the one that comes with init."""
    vocabulary: Annotated[int, Field(ge=2, le=2**22)] = 49_408
    """Rows of the token embedding. A new tower takes the tokenizer's number, unless you set it."""
    end_token: NonNegativeInt | None = None
    """The id of the token that ends a text. Unset: the tokenizer's, or else the highest id."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}.")
        if self.end_id >= self.vocabulary:
            raise ValueError(f"end_token {self.end_id} must be below vocabulary {self.vocabulary}.")
        return self

    @property
    def end_id(self) -> int:
        return self.vocabulary - 1 if self.end_token is None else self.end_token

    @property
    def mlp_width(self) -> int:
        return self.mlp_size or 4 * self.width

    @property
    def shape(self) -> str:
        """Describe the architecture in words."""
        return f"depth {self.depth}, width {self.width}, {self.heads} heads, {self.context} tokens"

    def for_blocks(self, model: ModelConfig) -> ModelConfig:
        """Return the settings of the tower's blocks, which take a text as one row of patches."""
        shared = {"depth", "width", "heads", "mlp_size", "causal", "gelu", "norm_eps"}
        row = {"image_size": (1, self.context), "patch_size": 1, "pool": "mean"}
        layout = model.model_dump(include={"attention", "recompute", "recompute_blocks"})
        return ModelConfig().model_copy(update=self.model_dump(include=shared) | row | layout)


# A text tower's weights fix these settings.
TEXT_ARCHITECTURE = tuple(name for name in TextConfig.model_fields if name != "tokenizer")
