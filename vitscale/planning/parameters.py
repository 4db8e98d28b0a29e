"""How many numbers a model learns."""

from vitscale.config import ModelConfig


def count_parameters(model: ModelConfig) -> int:
    head = 2 * model.width + (model.width + 1) * (model.classes + model.pre_logits * model.width)
    return _embeddings(model) + model.depth * block_parameters(model) + head


def trained_parameters(model: ModelConfig) -> int:
    if model.freeze == "all":
        return (model.width + 1) * model.classes
    frozen = _embeddings(model) + model.frozen_blocks * block_parameters(model)
    return count_parameters(model) - frozen * (model.freeze is not None)


def block_parameters(model: ModelConfig) -> int:
    width = model.width
    biases = 5 * width + model.mlp_width
    norms = 4 * width + model.qk_norm * 4 * (width // model.heads)
    return block_kernels(model) + biases + norms + bool(model.layer_scale) * 2 * width


def block_kernels(model: ModelConfig) -> int:
    """The weights of a block's four Linear layers."""
    return (4 * model.width + 2 * model.mlp_width) * model.width


def _embeddings(model: ModelConfig) -> int:
    positions = (model.patches + model.has_class_position) * (model.positions == "learned")
    return (3 * model.patch_size**2 + 1 + positions + model.has_class_token) * model.width
