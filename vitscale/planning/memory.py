"""The memory of one device at the peak of a training step."""

from dataclasses import astuple, dataclass

from vitscale.planning.activations import (
    activation_bytes,
    kept_samples,
    saved_by_block,
    saved_by_part,
)
from vitscale.planning.parameters import (
    block_kernels,
    block_parameters,
    run_parameters,
    trained_parameters,
)
from vitscale.planning.resnet import trained_parts
from vitscale.planning.workload import Workload

GIB = 2**30
_STAGE_0_BUCKET = 500_000_000  # DeepSpeed's; no setting changes it
_BUCKETS_IN_FLIGHT = 3  # one being filled, and two being reduced


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int  # its moments, the fp32 master weights and the EMA
    activations: int
    buffers: int  # input, communication, and what lives only for a moment

    @property
    def total(self) -> int:
        return sum(astuple(self))


def predict_memory(workload: Workload) -> Memory:
    activations = activation_bytes(workload)
    state = _state(workload)
    extra = max(map(_backward_extra, filter(None, [workload, workload.decoder])))
    in_backward = activations + extra + _communication(workload) + _static_buffers(workload)
    in_step = max(in_backward + _second_gradients(workload), _update_extra(workload))
    # DeepSpeed moves the whole model to the device before it shards anything.
    at_start = workload.bytes_of_weights(run_parameters(workload.config)) - sum(state)
    peak = max(in_step + _input(workload), at_start)
    return Memory(*state, activations, round(peak) - activations)


def _state(workload: Workload) -> tuple[int, int, int]:
    """Stage 1 shards the optimiser's state, stage 2 the gradients too, stage 3 the weights too."""
    optim, layout, stage = workload.config.optim, workload.layout, workload.layout.stage
    moments = bool(optim.momentum) if optim.name == "sgd" else 2
    # In stages 0 and 3, fp32 weights are their own masters, if both are in the same place.
    is_rounded = workload.weight_bytes < 4 or layout.has_bf16_linears
    has_master = is_rounded or stage in (1, 2) or workload.offloads("param")
    optimizer = 4 * (moments + has_master + bool(optim.ema)) * _held(workload, from_stage=1)
    # Stage 1 shards the gradients as they come, but only in the last micro-step.
    as_they_come = (layout.overlaps or layout.scatters) and layout.accumulation == 1
    gradients = workload.gradient_bytes * _held(workload, from_stage=1 if as_they_come else 2)
    if layout.scatters:  # a shard is summed in fp32
        gradients = max(gradients, 4 * workload.held_parameters)
    weights = workload.bytes_of_weights(_held(workload, from_stage=3, with_frozen=True))
    if workload.offloads("optimizer"):
        optimizer, gradients = 0, gradients if stage == 1 else 0
    return 0 if workload.offloads("param") else weights, gradients, optimizer


def _held(workload: Workload, from_stage: int, with_frozen: bool = False) -> int:
    """A rank's count of numbers, of something that is sharded in `from_stage` and above."""
    layout = workload.layout
    shards = layout.ranks if layout.stage >= from_stage else 1
    count = run_parameters if with_frozen else trained_parameters
    return -(-count(workload.config) // shards)


def _backward_extra(workload: Workload) -> float:
    """One block at a time is recomputed, and has gradients of its activations and weights."""
    model, layout = workload.model, workload.layout
    # A unit's own activations, and as much again for their gradients.
    in_unit = 2 * max((saved_by_part(workload, part) for part in trained_parts(model)), default=0)
    if model.is_resnet:
        return in_unit
    # The first block keeps the most samples, and is the last to be free of recomputation.
    recomputed = saved_by_block(workload, 0, "none") * (model.recompute_level(0) != "none")
    stream = 3 * layout.micro_batch_size * model.width * workload.weight_bytes
    hidden = 2 * kept_samples(workload, 0) * model.mlp_width * workload.product_bytes
    in_block = recomputed + model.training_tokens * (stream + hidden) + 4 * block_parameters(model)
    # Eager autocast keeps every cast weight until the forward pass ends, recomputed or not.
    caches = layout.precision == "bf16 autocast" and not (
        layout.compiles or layout.has_bf16_linears
    )
    recomputing = sum(model.recompute_level(i) != "none" for i in range(model.depth))
    return max(in_unit, in_block, caches * 2 * recomputing * block_kernels(model))


def _second_gradients(workload: Workload) -> int:
    """DeepSpeed's own stages 1 and 2 reduce a later micro-step into a new shard, then add it."""
    layout = workload.layout
    accumulates = layout.stage in (1, 2) and layout.accumulation > 1 and not layout.scatters
    on_device = not workload.offloads("optimizer")
    return accumulates * on_device * workload.weight_bytes * _held(workload, from_stage=1)


def _communication(workload: Workload) -> int:
    layout, parameters = workload.layout, run_parameters(workload.config)
    if layout.stage == 0:
        return 0  # it reduces after the backward pass
    if layout.scatters:  # and the layers' gradients, before they are joined
        buckets = workload.flat_size * (_BUCKETS_IN_FLIGHT * workload.wire_bytes + 2)
    else:
        size = max(workload.weight_bytes, workload.wire_bytes)
        buckets = (_BUCKETS_IN_FLIGHT * layout.bucket + workload.flat_size) * size
    if layout.stage == 3:
        return buckets + workload.bytes_of_weights(min(parameters, workload.most_gathered))
    return buckets


def _static_buffers(workload: Workload) -> int:
    """CUDA graphs keep each block's output, and the gradients of its input and its weights."""
    layout = workload.layout
    models = [part.model for part in (workload, workload.decoder) if part]
    streams = sum(2 * model.depth * model.training_tokens * model.width for model in models)
    gradients = workload.bytes_of_weights(trained_parameters(workload.config))
    return layout.cuda_graphs * (
        layout.micro_batch_size * streams * workload.weight_bytes + gradients
    )


def _update_extra(workload: Workload) -> int:
    """DeepSpeed flattens gradients to reduce them, or to step in fp32. LAMB holds its updates."""
    layout, parameters = workload.layout, trained_parameters(workload.config)
    shard = 4 * workload.held_parameters * (not workload.offloads("optimizer"))
    updates = shard * (workload.config.optim.name == "lamb")
    if layout.scatters:
        return updates
    if layout.stage == 0:
        flattened = min(parameters, _STAGE_0_BUCKET) * workload.wire_bytes
        return max(flattened, updates + shard * (workload.weight_bytes < 4))
    return updates + shard + _communication(workload)


def _input(workload: Workload) -> int:
    """Two uint8 batches, the one in use in fp32, and the next one while it is mixed."""
    height, width = workload.model.input_size
    return workload.layout.micro_batch_size * 3 * height * width * (2 + 3 * 4)
