"""Matrix-multiply FLOPs for one image, forward and backward."""

from vitscale.config import Config, ModelConfig
from vitscale.config.objective import COLOUR_LEVELS
from vitscale.planning.resnet import parts_of

_PER_PRODUCT = 2  # a multiply and an add
_PASSES = 3  # once forward and twice backward


def nominal_flops(model: ModelConfig) -> float:
    """The papers' count: every token of every sample goes through every block."""
    blocks = model.depth * _block(model, model.tokens, model.tokens)
    stem = _embedding(model, model.patches) + sum(part.products for part in parts_of(model))
    return _PER_PRODUCT * _PASSES * (stem + blocks + _head(model))


def executed_flops(model: ModelConfig) -> float:
    """The mean over images of what is really computed, with recomputation left out."""
    stem = [(part.layer, part.products) for part in parts_of(model)]
    stem.append((0, _embedding(model, model.visible_patches)))
    blocks = [
        (1 + i, (1 - model.drop_path_rate(i)) * _block(model, model.training_tokens, queries))
        for i, queries in enumerate(map(model.queries, range(model.depth)))
    ]
    products = sum(
        each * (_PASSES if model.trains_layer(layer) else 1)
        for layer, each in [*stem, *blocks, (model.layers + 1, _head(model))]
    )
    if model.freeze is None:  # pixels need no gradient
        products -= stem[0][1]
    elif model.freeze == "all":
        products += model.classes * model.features
    return _PER_PRODUCT * products


def run_flops(config: Config) -> float:
    """`executed_flops`, with what the objective adds and leaves out."""
    model, objective = config.model, config.objective
    encoder, products = objective.encoder_for(model), 0
    if objective.name == "masked_patch":
        products = objective.masked_patches(model) * model.width * COLOUR_LEVELS**3
    elif objective.name == "mae":
        decoder, masked = objective.decoder_for(model), objective.masked_patches(model)
        ends = encoder.training_tokens * model.width + masked * 3 * model.patch_size**2
        queries = [*[decoder.tokens] * (decoder.depth - 1), masked]
        products = ends * decoder.width + sum(_block(decoder, decoder.tokens, n) for n in queries)
    return executed_flops(encoder) + _PER_PRODUCT * _PASSES * products


def _block(model: ModelConfig, tokens: int, queries: int) -> int:
    """Multiply-adds of a block that computes `queries` of its output tokens."""
    width = model.width
    keys_and_values = 2 * width**2 * tokens
    attention = (3 if model.positions == "relative" else 2) * tokens * width
    return keys_and_values + queries * (2 * width**2 + attention + 2 * width * model.mlp_width)


def _embedding(model: ModelConfig, patches: int) -> int:
    channels, side = model.embedded_patch
    return 0 if model.is_resnet else patches * channels * side**2 * model.width


def _head(model: ModelConfig) -> int:
    return (model.classes + (model.width if model.pre_logits else 0)) * model.features
