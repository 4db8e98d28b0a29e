"""The memory of one device at the peak of a training step."""

from dataclasses import astuple, dataclass
from itertools import compress

from vitscale.config.model import Recompute
from vitscale.model.block import Block
from vitscale.planning.trace import Call
from vitscale.planning.workload import Workload

_STAGE_0_BUCKET = 500_000_000  # DeepSpeed's; no setting changes it
_BUCKETS_IN_FLIGHT = 3  # one being filled, and two being reduced
_HEAD_TEMPORARIES = {"compiled": 1, "eager": 8}  # Each is as large as the largest that is traced.


@dataclass(frozen=True)
class Memory:
    """The parts of a device's peak memory, in bytes."""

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
    extra = _backward_extra(workload)
    in_backward = activations + extra + _communication(workload) + _static_buffers(workload)
    in_step = max(in_backward + _second_gradients(workload), _update_extra(workload))
    if workload.repeats_forward:  # The loss comes between the passes, with no activations held.
        extra = max(extra, workload.spec.batch_bytes)
        in_step = max(in_step, workload.spec.batch_bytes)
    if workload.layout.cuda_graphs:  # Their memory serves neither an update nor an evaluation.
        in_step += max(_update_extra(workload), extra)
    # DeepSpeed moves the whole model to the device before it shards anything.
    at_start = workload.bytes_of_weights(workload.trace.parameters) - sum(state)
    peak = max(in_step + _input(workload), at_start)
    return Memory(*state, activations, round(peak) - activations)


def activation_bytes(workload: Workload) -> int:
    """Return the bytes that a micro-batch saves for the backward pass, with copies of weights."""
    trace, samples = workload.trace, workload.layout.micro_batch_size
    saved, streams = trace.saved.at(samples), set(trace.saved_streams)
    for call in filter(lambda call: call.trains, trace.calls):
        level = call.level(workload.model)
        unit = call.trace_at(level)
        saved += saved_by(call, level, workload)
        streams.update(compress(call.streams, (unit.saves_input, unit.saves_output)))
    return round(saved + samples * sum(stream.per_sample for stream in streams))


def saved_by(call: Call, level: Recompute, workload: Workload) -> float:
    """Return the bytes that a unit saves for the backward pass, apart from its input and output."""
    rows, layout = workload.samples_in(call), workload.layout
    saved = call.trace_at(level).saved.at(*rows)
    if not isinstance(call.unit, Block) or level == "full":
        return saved
    # Skip a last block that computes few tokens, which would take as long to trace again.
    if layout.compiles and call.shapes[0] == call.shapes[1]:
        saved += call.compiled_less_eager().at(*rows)
    return saved + layout.fp8 * call.kernels  # the weights in FP8, a byte each


def _state(workload: Workload) -> tuple[int, int, int]:
    """Return the bytes of a rank's weights, gradients and optimiser state.

    Stage 1 shards the optimiser's state, stage 2 the gradients too, and stage 3 the weights too.
    """
    optim, layout, stage = workload.config.optim, workload.layout, workload.layout.stage
    moments, trace = len(workload.optimizer.state), workload.trace
    # In stages 0 and 3, fp32 weights are their own masters, if both are in the same place.
    is_rounded = workload.weight_bytes < 4 or layout.has_bf16_linears
    has_master = is_rounded or stage in (1, 2) or workload.offloads("param")
    optimizer = 4 * (moments + has_master + bool(optim.ema)) * _held(workload, from_stage=1)
    # Stage 1 shards the gradients as they come, but only in the last micro-step.
    as_they_come = (layout.overlaps or layout.scatters) and layout.accumulation == 1
    gradients = workload.gradient_bytes * _held(workload, from_stage=1 if as_they_come else 2)
    if layout.scatters:  # A shard is summed in fp32.
        gradients = max(gradients, 4 * workload.held_parameters)
    weights = workload.bytes_of_weights(_held(workload, from_stage=3, with_frozen=True))
    optimizer += 4 * trace.averaged // (layout.ranks if stage else 1)
    whole = workload.bytes_of_weights(trace.averaged) + trace.state_bytes  # No stage shards these.
    if workload.offloads("optimizer"):
        optimizer, gradients = 0, gradients if stage == 1 else 0
    if not workload.model.lora_rank:  # Checkpoints are written from this fp32 copy.
        optimizer += 4 * trace.frozen // layout.ranks
    return whole + (0 if workload.offloads("param") else weights), gradients, optimizer


def _held(workload: Workload, from_stage: int, with_frozen: bool = False) -> int:
    """Return how many numbers a rank holds of something that is sharded from `from_stage` on."""
    layout = workload.layout
    shards = layout.ranks if layout.stage >= from_stage else 1
    count = workload.trace.parameters if with_frozen else workload.trace.trained
    return -(-count // shards)


def _backward_extra(workload: Workload) -> float:
    """Return the extra bytes of the backward pass: one unit's recomputation and gradients."""
    layout, model = workload.layout, workload.model
    calls = [call for call in workload.trace.calls if call.trains]

    def passing_through(call: Call) -> float:
        """Return what a block holds while it runs, even if it is frozen and saves nothing."""
        samples, kept = workload.samples_in(call)
        stream = 3 * samples * call.shapes[0].numel() * workload.weight_bytes
        return stream + 2 * kept * call.shapes[0][0] * call.hidden * workload.matmul_bytes

    def in_unit(call: Call) -> float:
        (samples, _), saved = workload.samples_in(call), saved_by(call, "none", workload)
        if not isinstance(call.unit, Block):  # Its gradients take as much again.
            return 2 * (saved + samples * call.streams[1].per_sample)
        return saved * (call.level(model) != "none") + passing_through(call) + 4 * call.trained

    # Eager autocast keeps every cast weight until the forward pass ends, recomputed or not.
    caches = layout.precision == "bf16 autocast" and not (
        layout.compiles or layout.has_bf16_linears
    )
    cached = caches * 2 * sum(call.kernels for call in calls if call.level(model) != "none")
    frozen = (call for call in workload.trace.calls if not call.trains)
    passing = (passing_through(call) for call in frozen if isinstance(call.unit, Block))
    at_the_loss = (
        _head_extra(workload),
        0 if workload.repeats_forward else workload.spec.batch_bytes,
    )
    return max([cached, *at_the_loss, *map(in_unit, calls), *passing])


def _head_extra(workload: Workload) -> float:
    """Return the bytes that a head on feature maps and its loss hold only for a moment."""
    layout = workload.layout
    tensors = _HEAD_TEMPORARIES["compiled" if layout.compiles else "eager"]
    return bool(workload.model.head) * tensors * layout.micro_batch_size * workload.trace.largest


def _second_gradients(workload: Workload) -> int:
    """Return the second shard into which DeepSpeed's stages 1 and 2 reduce later micro-steps."""
    layout = workload.layout
    accumulates = layout.stage in (1, 2) and layout.accumulation > 1 and not layout.scatters
    on_device = not workload.offloads("optimizer")
    if accumulates and on_device:
        return workload.weight_bytes * _held(workload, from_stage=1)
    return 0


def _communication(workload: Workload) -> int:
    """Return the bytes of the buffers for collectives during the backward pass."""
    layout, parameters = workload.layout, workload.trace.parameters
    if layout.stage == 0:
        return 0  # Stage 0 reduces after the backward pass.
    if layout.scatters:  # The 2 is for the layers' gradients, before they are joined.
        buckets = workload.flat_size * (_BUCKETS_IN_FLIGHT * workload.wire_bytes + 2)
    else:
        size = max(workload.weight_bytes, workload.wire_bytes)
        buckets = (_BUCKETS_IN_FLIGHT * layout.bucket + workload.flat_size) * size
    if layout.stage == 3:
        return buckets + workload.bytes_of_weights(min(parameters, workload.most_gathered))
    return buckets


def _static_buffers(workload: Workload) -> float:
    """Return what CUDA graphs keep: each block's output, and its input and weight gradients."""
    layout = workload.layout
    streams = sum(2 * c.passes * c.shapes[0].numel() for c in workload.trace.calls if c.trains)
    gradients = workload.bytes_of_weights(workload.trace.trained)
    return layout.cuda_graphs * (
        layout.micro_batch_size * streams * workload.weight_bytes + gradients
    )


def _update_extra(workload: Workload) -> int:
    """Return the extra bytes of an update, for flattened gradients and temporaries."""
    layout, parameters = workload.layout, workload.trace.trained
    shard = 4 * workload.held_parameters * (not workload.offloads("optimizer"))
    optimizer = workload.optimizer  # An unfused one's state is copied, in case the step is skipped.
    updates = shard * (optimizer.temporaries + (not optimizer.fused) * (1 + len(optimizer.state)))
    if layout.scatters:
        return updates
    if layout.stage == 0:
        flattened = min(parameters, _STAGE_0_BUCKET) * workload.wire_bytes
        return max(flattened, updates + shard * (workload.weight_bytes < 4))
    return updates + shard + _communication(workload)


def _input(workload: Workload) -> int:
    """Return the bytes of two uint8 batches, the current one in fp32, and the next as it mixes.

    Between two forward passes, all the step's other micro-batches wait in fp32.
    """
    layout = workload.layout
    waiting = 4 * (layout.accumulation - 1) * workload.repeats_forward
    return layout.micro_batch_size * 3 * workload.trace.pixels * (2 + 3 * 4 + waiting)
