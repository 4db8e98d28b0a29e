"""The least time that a step's kernels take, from their FLOPs and bytes.

The byte counts are fitted to the kernels that the null GPU lists, and tests/null_gpu holds them
to it.
"""

from vitscale.planning.activations import kept_samples
from vitscale.planning.flops import run_flops
from vitscale.planning.hardware import Gpu
from vitscale.planning.parameters import block_kernels, trained_parameters
from vitscale.planning.resnet import trained_parts
from vitscale.planning.workload import Workload

_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 700 / 989, 3 / 3.35  # what an H100's best kernels reach
_FP8_SPEEDUP = 1.85
# The fraction of a block's FLOPs that each level repeats, in twelfths of its forward pass.
_REPEATED = {"none": 0, "cheap": 0, "mlp": 4, "full": 8}
# Bytes moved for each number in a block's kept samples x tokens x width.
_RECOMPUTED = {"none": 0, "cheap": 11, "mlp": 11, "full": 35}
_ATTENTION, _NORMS_AND_SUMS, _MASKS, _FP8_CASTS, _UNFUSED = 24, 82, 12, 110, 120
_FP8_PADDING = 47  # of rows that 16 doesn't divide
_UPDATE = {"sgd": 28, "adamw": 36, "lamb": 64}  # bytes for each parameter, with clipping


def roofline_seconds(workload: Workload, gpu: Gpu) -> float:
    layout = workload.layout
    flops, moved = run_flops(workload.config) * layout.micro_batch_size, _ends_bytes(workload)
    for part in filter(None, [workload, workload.decoder]):
        for block in range(part.model.depth):
            flops += _repeated_flops(part, block)
            moved += _block_bytes(part, block)
    peak = gpu.bf16_peak * _OF_PEAK_FLOPS * (_FP8_SPEEDUP if layout.fp8 else 1)
    moved = layout.accumulation * moved + _parameter_bytes(workload)
    return layout.accumulation * flops / peak + moved / (gpu.bandwidth * _OF_PEAK_BANDWIDTH)


def _repeated_flops(workload: Workload, block: int) -> float:
    """By recomputation, and on drop path's padding."""
    model = workload.model
    forward = 2 * model.queries(block) * block_kernels(model)
    rows = kept_samples(workload, block)
    padding = rows - workload.layout.micro_batch_size * (1 - model.drop_path_rate(block))
    repeated = _REPEATED[model.recompute_level(block)] / 12 * model.trains_layer(1 + block)
    return forward * (rows * repeated + 3 * padding)


def _block_bytes(workload: Workload, block: int) -> float:
    model, layout = workload.model, workload.layout
    has_masks = bool(model.drop_path_rate(block) or model.dropout)
    each = _ATTENTION + _NORMS_AND_SUMS + 12 * model.mlp_width / model.width  # the last is GELU
    each += _MASKS * has_masks + _RECOMPUTED[model.recompute_level(block)]
    is_ragged = kept_samples(workload, block) * model.training_tokens % 16 > 0
    each += (_FP8_CASTS + _FP8_PADDING * is_ragged) * layout.fp8 + _UNFUSED * (not layout.compiles)
    # The stream is read and written once in each direction. Eager drop path takes 7 times that.
    passes = 28 if model.drop_path_rate(block) and not layout.compiles else 4
    stream = passes * workload.weight_bytes * layout.micro_batch_size
    # With a single query, what is left is the norm, the keys and the values.
    tokens = (model.training_tokens + 3 * model.queries(block)) / 4
    moved = tokens * model.width * (kept_samples(workload, block) * each + stream)
    return moved if model.trains_layer(1 + block) else moved / 3


def _ends_bytes(workload: Workload) -> float:
    """The embedding, and a ResNet's norms and activations. Neither is compiled."""
    model = workload.model
    embedding = 40 * model.training_tokens * model.width * (not model.is_resnet)
    resnet = sum(30 * part.normalised + 14 * part.activated for part in trained_parts(model))
    return workload.layout.micro_batch_size * (embedding + resnet)


def _parameter_bytes(workload: Workload) -> float:
    """In a step: casts, joining and summing gradients, and the update."""
    layout, optim = workload.layout, workload.config.optim
    trained, held = trained_parameters(workload.config), workload.held_parameters
    casts = 12 * (layout.precision == "bf16 autocast" and not layout.has_bf16_linears)
    joined = (2 if layout.has_bf16_linears else workload.weight_bytes) + workload.wire_bytes
    each_pass = casts + joined + 2 * bool(workload.model.layer_scale) + 24 * layout.fp8
    summed = 12 * (layout.accumulation - 1) * (trained if layout.stage < 2 else held)
    # DeepSpeed's own reduction copies a gradient in, divides it and copies it out.
    copied = 0 if layout.scatters else 24 * (layout.accumulation if layout.stage > 1 else 1)
    update = _UPDATE[optim.name] + 6 * bool(layout.stage) + 12 * bool(optim.ema)
    update *= not workload.offloads("optimizer")
    return trained * (layout.accumulation * each_pass + copied) + summed + held * update
