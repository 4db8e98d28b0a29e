"""How many numbers a model learns."""

from vitscale.config import ModelConfig


def count_parameters(model: ModelConfig) -> int:
    width = model.width
    stem = (3 * model.patch_size**2 + 1 + model.tokens + (model.pool == "token")) * width
    head = 2 * width + (width + 1) * (model.classes + model.pre_logits * width)
    return stem + model.depth * block_parameters(model) + head


def block_parameters(model: ModelConfig) -> int:
    width = model.width
    biases = 5 * width + model.mlp_width
    norms = 4 * width + model.qk_norm * 4 * (width // model.heads)
    return block_kernels(model) + biases + norms + bool(model.layer_scale) * 2 * width


def block_kernels(model: ModelConfig) -> int:
    """The weights of a block's four Linear layers."""
    return (4 * model.width + 2 * model.mlp_width) * model.width
