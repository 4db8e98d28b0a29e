"""Matrix-multiply FLOPs for one image, forward and backward."""

from vitscale.config import ModelConfig

_FLOPS_PER_WEIGHT = 6  # a multiply and an add, once forward and twice backward


def nominal_flops(model: ModelConfig) -> float:
    """The papers' count: every token of every sample goes through every block."""
    return _FLOPS_PER_WEIGHT * (model.depth * _block(model, model.tokens) + _ends(model))


def executed_flops(model: ModelConfig) -> float:
    """The mean over images of what is really computed, with recomputation left out."""
    queries = [model.tokens] * model.depth
    if model.pool == "token":
        queries[-1] = 1
    blocks = sum((1 - model.drop_path_rate(i)) * _block(model, n) for i, n in enumerate(queries))
    return _FLOPS_PER_WEIGHT * (blocks + _ends(model))


def _block(model: ModelConfig, queries: int) -> int:
    """Multiply-adds of a block that computes `queries` of its output tokens."""
    width = model.width
    keys_and_values = 2 * width**2 * model.tokens
    each_query = 2 * width**2 + 2 * model.tokens * width + 2 * width * model.mlp_width
    return keys_and_values + queries * each_query


def _ends(model: ModelConfig) -> int:
    stem = model.patches * 3 * model.patch_size**2
    head = model.classes + (model.width if model.pre_logits else 0)
    return (stem + head) * model.width
