"""How many numbers a model learns."""

from vitscale.config import Config, ModelConfig
from vitscale.config.objective import COLOUR_LEVELS
from vitscale.planning.resnet import parts_of


def count_parameters(model: ModelConfig) -> int:
    return sum(_by_layer(model))


def run_parameters(config: Config) -> int:
    """With those that the objective adds."""
    return count_parameters(config.objective.encoder_for(config.model)) + _of_objective(config)


def trained_parameters(config: Config) -> int:
    model = config.objective.encoder_for(config.model)
    if model.freeze == "all":
        return (model.features + 1) * model.classes
    trained = (count for layer, count in enumerate(_by_layer(model)) if model.trains_layer(layer))
    return sum(trained) + _of_objective(config)


def linear_parameters(config: Config) -> int:
    """Nearly: the kernels of the blocks and of a ViT's head."""
    model, objective = config.objective.encoder_for(config.model), config.objective
    decoder = objective.decoder_for(config.model) if objective.name == "mae" else None
    in_blocks = sum(part.depth * block_kernels(part) for part in (model, decoder) if part)
    return in_blocks + (not model.is_resnet) * model.width * model.classes


def block_parameters(model: ModelConfig) -> int:
    width, head_width = model.width, model.width // model.heads
    biases = 5 * width + model.mlp_width
    norms = 4 * width + model.qk_norm * 4 * head_width
    offsets = (2 * model.grid[0] - 1) * (2 * model.grid[1] - 1) + 1
    relative = offsets * head_width * (model.positions == "relative")
    return block_kernels(model) + biases + norms + relative + bool(model.layer_scale) * 2 * width


def block_kernels(model: ModelConfig) -> int:
    """The weights of a block's four Linear layers."""
    return (4 * model.width + 2 * model.mlp_width) * model.width


def _by_layer(model: ModelConfig) -> list[int]:
    if model.is_resnet:
        counts = [0] * (1 + model.layers)
    else:
        counts = [_embeddings(model), *[block_parameters(model)] * model.depth]
    for part in parts_of(model):
        counts[part.layer] += part.kernels + 2 * part.norms
    width = model.features
    return [*counts, 2 * width + (width + 1) * (model.classes + model.pre_logits * width)]


def _embeddings(model: ModelConfig) -> int:
    (channels, side), width = model.embedded_patch, model.width
    positions = {
        "learned": (model.patches + model.has_class_position) * width,
        "2d": sum(model.grid) * width // 2,
    }
    rows = channels * side**2 + 1 + model.has_class_token
    return rows * width + positions.get(model.positions, 0)


def _of_objective(config: Config) -> int:
    model = config.model
    if config.objective.name == "masked_patch":
        return model.width + (model.width + 1) * COLOUR_LEVELS**3
    if config.objective.name == "mae":
        decoder = config.objective.decoder_for(model)
        ends = (model.width + 4) * decoder.width + (decoder.width + 1) * 3 * model.patch_size**2
        return ends + decoder.depth * block_parameters(decoder)
    return 0
