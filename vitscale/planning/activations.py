"""The bytes that a forward pass leaves for the backward pass. It mirrors model/block.py."""

from vitscale.config.model import Recompute
from vitscale.planning.parameters import block_kernels
from vitscale.planning.workload import Workload


def activation_bytes(workload: Workload) -> int:
    """For one micro-batch, with the copies of weights that are saved beside them."""
    model = workload.model
    trained = range(model.frozen_blocks, model.depth)
    blocks = sum(saved_by_block(workload, i, model.recompute_level(i)) for i in trained)
    return round(blocks + _saved_by_ends(workload))


def saved_by_block(workload: Workload, block: int, level: Recompute) -> float:
    model, layout, product = workload.model, workload.layout, workload.product_bytes
    tokens, queries, width = model.training_tokens, model.queries(block), model.width
    samples, kept = layout.micro_batch_size, kept_samples(workload, block)
    whole_input = samples * tokens * width * workload.weight_bytes
    # CPU kernels save dropout's mask in the tensor's own type.
    mask = 0 if not model.dropout else 1 if workload.on_gpu or layout.compiles else product
    if level == "full":
        return whole_input

    if layout.compiles:  # it keeps the input and the first update, and adds them up again
        norm_inputs = whole_input + kept * queries * width * product
    else:
        norm_inputs = kept * (tokens + queries) * width * workload.weight_bytes
    each = (2 * tokens + 2 * queries) * width * product  # q, k, v and the kernel's output
    each += queries * (4 * model.heads + 2 * width * mask)
    if model.qk_norm:
        in_fp32 = workload.on_gpu and layout.precision == "bf16 autocast" and not layout.compiles
        each += (tokens + queries) * width * (product + 4 * in_fp32)
    if model.attention == "math":  # it works on copies in fp32, and saves every attention map
        each += 4 * model.heads * queries * tokens
        each += (2 * tokens + queries) * width * (0 if layout.compiles else 4 - product)
    if level != "mlp":
        each += queries * model.mlp_width * product  # before the GELU
    if level == "none":
        each += (tokens + queries) * (width * product + 8)  # the norms' outputs and statistics
        each += queries * model.mlp_width * (product + mask)
    return norm_inputs + kept * each + _weight_copies(workload, level) * product


def kept_samples(workload: Workload, block: int) -> float:
    """The mean number that drop path leaves to a branch."""
    samples, rate = workload.layout.micro_batch_size, workload.model.drop_path_rate(block)
    return max(samples * (1 - rate), 2 if workload.layout.compiles else 1) if rate else samples


def _weight_copies(workload: Workload, level: Recompute) -> int:
    """Weights that are cast, gathered or scaled for the forward pass stay until the backward."""
    model, layout = workload.model, workload.layout
    gathered = layout.stage == 3 and (layout.ranks > 1 or workload.offloads("param"))
    all_copied = gathered or layout.precision == "bf16 autocast"
    if not (all_copied or model.layer_scale):
        return 0
    if level != "none":
        return model.width**2  # only attention's last Linear lies outside the recomputed regions
    return block_kernels(model) if all_copied else model.width * (model.width + model.mlp_width)


def _saved_by_ends(workload: Workload) -> float:
    model, product = workload.model, workload.product_bytes
    patch = 3 * model.patch_size**2
    each = model.visible_patches * patch * product * (model.freeze is None)
    each += model.queries(model.depth - 1) * model.width * workload.weight_bytes
    each += 3 * 4 * model.classes  # the logits, their log-softmax and the targets
    casts = model.classes * model.width * 2 * (workload.layout.precision == "bf16 autocast")
    return workload.layout.micro_batch_size * each + casts
