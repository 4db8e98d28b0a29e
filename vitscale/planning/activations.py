"""The bytes that a forward pass leaves for the backward pass. It mirrors model/block.py."""

from vitscale.config.drop_path import padded_rows
from vitscale.config.model import Recompute
from vitscale.config.objective import COLOUR_LEVELS
from vitscale.planning.parameters import block_kernels
from vitscale.planning.resnet import Part, trained_parts
from vitscale.planning.workload import Workload


def activation_bytes(workload: Workload) -> int:
    """For one micro-batch, with the copies of weights that are saved beside them."""
    blocks = sum(map(_saved_by_blocks, filter(None, [workload, workload.decoder])))
    ends = _saved_by_ends(workload) + _saved_by_objective(workload)
    return round(blocks + ends + _saved_by_resnet(workload))


def _saved_by_blocks(workload: Workload) -> float:
    model = workload.model
    trained = (i for i in range(model.depth) if model.trains_layer(1 + i))
    return sum(saved_by_block(workload, i, model.recompute_level(i)) for i in trained)


def saved_by_block(workload: Workload, block: int, level: Recompute) -> float:
    model, layout, product = workload.model, workload.layout, workload.product_bytes
    tokens, queries, width = model.training_tokens, model.queries(block), model.width
    samples, kept = layout.micro_batch_size, kept_samples(workload, block)
    whole_input = samples * tokens * width * workload.weight_bytes
    # CPU kernels save dropout's mask in the tensor's own type.
    mask = 0 if not model.dropout else 1 if workload.on_gpu or layout.compiles else product
    if level == "full":
        return whole_input

    if layout.compiles and 2 * kept >= samples:
        # It keeps the input and the first update, and adds them up again.
        norm_inputs = whole_input + kept * queries * width * product
    else:
        norm_inputs = kept * (tokens + queries) * width * workload.weight_bytes
    each = (2 * tokens + 2 * queries) * width * product  # q, k, v and the kernel's output
    each += queries * (4 * model.heads + 2 * width * mask)
    if model.qk_norm:
        in_fp32 = _norms_in_fp32(workload) and not layout.compiles
        each += (tokens + queries) * width * (product + 4 * in_fp32)
    is_relative = model.positions == "relative"
    offsets = is_relative * queries * tokens * (width // model.heads * product + 8)
    each += is_relative * queries * width * product  # a copy of q, by place
    if is_relative and workload.on_gpu and model.attention != "math":
        each += model.heads * queries * tokens * product  # the bias
    elif is_relative or model.attention == "math":
        # It works on copies in fp32, and saves every attention map.
        each += 4 * model.heads * queries * tokens
        each += (2 * tokens + queries) * width * (0 if layout.compiles else 4 - product)
    if level != "mlp":
        each += queries * model.mlp_width * product  # before the GELU
    if level == "none":
        each += (tokens + queries) * (width * product + 8)  # the norms' outputs and statistics
        each += queries * model.mlp_width * (product + mask)
    return norm_inputs + kept * each + offsets + _weight_copies(workload, level) * product


def kept_samples(workload: Workload, block: int) -> float:
    """The mean number of rows that drop path leaves to a branch, padding included."""
    layout, keep = workload.layout, 1 - workload.model.drop_path_rate(block)
    samples = layout.micro_batch_size
    padded = padded_rows(samples, keep, layout.compiles, layout.static_shapes)
    return max(samples * keep, padded) if keep < 1 else samples


def _weight_copies(workload: Workload, level: Recompute) -> int:
    """Weights that autocast casts for the forward pass stay until the backward."""
    model, layout = workload.model, workload.layout
    if layout.fp8:  # a byte each
        return block_kernels(model) // 2
    if layout.precision != "bf16 autocast" or layout.has_bf16_linears:
        return 0
    # Only attention's last Linear lies outside the recomputed regions.
    return block_kernels(model) if level == "none" else model.width**2


def _saved_by_ends(workload: Workload) -> float:
    model, product = workload.model, workload.product_bytes
    each = 3 * 4 * model.classes  # the logits, their log-softmax and the targets
    if not model.is_resnet:
        channels, side = model.embedded_patch
        each += model.visible_patches * channels * side**2 * product * (model.freeze is None)
        each += model.queries(model.depth - 1) * model.width * workload.weight_bytes
    layout = workload.layout
    is_cast = layout.precision == "bf16 autocast" and not layout.has_bf16_linears
    return layout.micro_batch_size * each + is_cast * 2 * model.classes * model.features


def _saved_by_objective(workload: Workload) -> float:
    model, objective, product = workload.model, workload.config.objective, workload.product_bytes
    if objective.needs_labels:
        return 0
    if decoder := workload.decoder:
        each_masked = decoder.model.width * (workload.weight_bytes + product)
        each_masked += 4 * 3 * model.patch_size**2
        each = model.training_tokens * model.width * product
    else:  # gathering saves all that it picks from
        each_masked = model.width * product + 4 * COLOUR_LEVELS**3
        each = model.tokens * model.width * (workload.weight_bytes + product)
    return workload.layout.micro_batch_size * (each + objective.masked_patches(model) * each_masked)


def _saved_by_resnet(workload: Workload) -> float:
    model, samples = workload.model, workload.layout.micro_batch_size
    # A hybrid's stream leaves a norm, which CUDA's autocast computes in fp32.
    stream = 4 if _norms_in_fp32(workload) and not model.is_resnet else workload.product_bytes
    return sum(
        samples * part.inputs * stream
        if model.recomputes and part.is_unit
        else saved_by_part(workload, part)
        for part in trained_parts(model)
    )


def saved_by_part(workload: Workload, part: Part) -> float:
    """With no recomputation. The weights are saved as they are, and standardised."""
    product = workload.product_bytes
    each = (part.normalised + part.activated + part.others) * product + part.places * 8
    if _norms_in_fp32(workload):
        each += part.normalised * 2 + part.activated * 4
    return workload.layout.micro_batch_size * each + part.kernels * product


def _norms_in_fp32(workload: Workload) -> bool:
    return workload.on_gpu and workload.layout.precision == "bf16 autocast"
