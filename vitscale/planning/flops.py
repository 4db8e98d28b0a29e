"""Matrix-multiply FLOPs for one image, forward and backward."""

from vitscale.config import ModelConfig

_PER_PRODUCT = 2  # a multiply and an add
_PASSES = 3  # once forward and twice backward


def nominal_flops(model: ModelConfig) -> float:
    """The papers' count: every token of every sample goes through every block."""
    blocks = model.depth * _block(model, model.tokens, model.tokens)
    return _PER_PRODUCT * _PASSES * (blocks + _stem(model, model.patches) + _head(model))


def executed_flops(model: ModelConfig) -> float:
    """The mean over images of what is really computed, with recomputation left out."""
    blocks = sum(
        (1 if i < model.frozen_blocks else _PASSES)
        * (1 - model.drop_path_rate(i))
        * _block(model, model.training_tokens, model.queries(i))
        for i in range(model.depth)
    )
    # Pixels need no gradient.
    stem = (_PASSES - 1 if model.freeze is None else 1) * _stem(model, model.visible_patches)
    head = _PASSES * _head(model)
    if model.freeze == "all":
        head = _head(model) + model.classes * model.width
    return _PER_PRODUCT * (blocks + head + stem)


def _block(model: ModelConfig, tokens: int, queries: int) -> int:
    """Multiply-adds of a block that computes `queries` of its output tokens."""
    width = model.width
    keys_and_values = 2 * width**2 * tokens
    each_query = 2 * width**2 + 2 * tokens * width + 2 * width * model.mlp_width
    return keys_and_values + queries * each_query


def _stem(model: ModelConfig, patches: int) -> int:
    return patches * 3 * model.patch_size**2 * model.width


def _head(model: ModelConfig) -> int:
    return (model.classes + (model.width if model.pre_logits else 0)) * model.width
