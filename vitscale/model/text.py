"""The text tower of CLIP (arXiv 2103.00020) and SigLIP (arXiv 2303.15343)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.text import TextConfig
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.errors import UserError
from vitscale.model.block import Block, may_skip_tokens
from vitscale.model.network import new_norm

TEXT_PREFIX = "text."  # A model's state dict has the tower's tensors under this.


class TextTower(nn.Module):
    """Maps texts into the space of the image embeddings. It also holds the temperature.

    texts = model.text(model.text.tokenize(["a cat", "a dog"]))
    logits = model.text.logits(model(images, output="embedding"), texts)
    """

    blocks: Any
    tokenizer: Tokenizer | None = None  # A loaded model has the one that it was trained with.

    def __init__(self, config: TextConfig, model: ModelConfig) -> None:
        super().__init__()
        self.config, of_blocks, width = config, config.for_blocks(model), config.width
        self.token_embed = nn.Embedding(config.vocabulary, width)
        self.pos_embed = nn.Parameter(torch.zeros(1, config.context, width))
        self.blocks = nn.ModuleList(
            Block(of_blocks, of_blocks.recompute_level(i), number=i) for i in range(config.depth)
        )
        self.norm = new_norm(of_blocks)
        self.projection = nn.Linear(width, model.embedding_size, bias=not config.causal)
        is_sigmoid = config.loss == "sigmoid"
        self.logit_scale = nn.Parameter(torch.full((1,), math.log(10 if is_sigmoid else 1 / 0.07)))
        self.logit_bias = nn.Parameter(torch.full((1,), -10.0)) if is_sigmoid else None
        self._initialise()

    def forward(self, tokens: Tensor) -> Tensor:
        """Map token ids (batch, context) to embeddings (batch, size), which aren't normalised."""
        if tokens.shape[1:] != (context := self.config.context,):
            raise UserError(
                f"Expected token ids (batch, {context}), but got {tuple(tokens.shape)}."
            )
        x = self.token_embed(tokens) + self.pos_embed
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)

        places = torch.arange(context, device=tokens.device).expand_as(tokens)
        if self.config.causal:
            pooled = (tokens == self.config.end_id).int().argmax(dim=1, keepdim=True)
        else:
            pooled = places[:, -1:]
        if may_skip_tokens(last, self.norm):
            # The pooled token changes places with the first, and the last block computes it alone.
            is_pooled, token = (places == pooled)[..., None], _token_at(x, places == pooled)
            x = torch.cat([token, torch.where(is_pooled, x[:, :1], x)[:, 1:]], dim=1)
            visible = (places <= pooled)[:, None] if self.config.causal else None
            x = last(x, queries=1, attn_mask=visible)
        else:
            x = _token_at(last(x), places == pooled)
        return self.projection(self.norm(x[:, 0]))

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return the token ids (texts, context), on the CPU."""
        if self.tokenizer is None:
            raise UserError("The model has no tokenizer. Give one as --text.tokenizer.")
        texts = [texts] if isinstance(texts, str) else texts
        return torch.from_numpy(self.tokenizer(texts, self.config.context))

    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """Compare image and text embeddings, and return the logits (images, texts) in fp32."""
        with torch.autocast(images.device.type, enabled=False):
            cosines = unit_length(images) @ unit_length(texts).T
        scale, bias = self.scale_and_bias()
        return scale * cosines + bias

    def scale_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return what turns a cosine into a logit. CLIP's bias is 0."""
        scale = self.logit_scale.float().exp()
        return scale, torch.zeros_like(
            scale
        ) if self.logit_bias is None else self.logit_bias.float()

    def layer_of(self, parameter: str) -> int:
        """Return a parameter's layer: 0 before the blocks, 1 to depth in them, depth + 1 after."""
        module, _, rest = parameter.partition(".")
        if module == "blocks":
            return 1 + int(rest.partition(".")[0])
        return 0 if module in ("token_embed", "pos_embed") else self.config.depth + 1

    @torch.no_grad()
    def _initialise(self) -> None:
        """Initialise as CLIP does. The layers that add to the stream shrink with the depth."""
        std = self.config.width**-0.5
        into_stream = std * (2 * self.config.depth) ** -0.5
        by_layer = {"qkv": std, "proj": into_stream, "fc1": std / 2**0.5, "fc2": into_stream}
        nn.init.normal_(self.token_embed.weight, std=0.02)
        nn.init.normal_(self.pos_embed, std=0.01)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=by_layer.get(name.rpartition(".")[2], std))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


def unit_length(embeddings: Tensor) -> Tensor:
    return F.normalize(embeddings.float(), dim=-1)


def _token_at(x: Tensor, is_chosen: Tensor) -> Tensor:
    """Return each row's chosen token (batch, 1, width). A gather's gradient would need atomics."""
    return x.where(is_chosen[..., None], 0).sum(dim=1, keepdim=True, dtype=x.dtype)
