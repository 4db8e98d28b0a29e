"""How long a step takes: the longest of its kernels, the host, the network and the loader."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from vitscale.data.sets.dataset import Dataset
from vitscale.model.block import Block
from vitscale.model.lora import LoraLinear
from vitscale.model.mlp import SwiGLU
from vitscale.objectives.spec import views_of
from vitscale.planning.hardware import Cluster, Gpu
from vitscale.planning.memory import saved_by
from vitscale.planning.trace import Call
from vitscale.planning.workload import Workload

Limit = Literal["kernels", "host", "network", "loader"]

# These were measured on the null GPU, in ms of one core of an AMD EPYC.
_HOST_PER_BLOCK = {"graphs": 0.3, "compiled": 1.15, "eager": 2.3}
_HOST_PER_GATHER, _HOST_PER_DEEPSPEED_GATHER = 0.5, 2.1  # for a block, in stage 3
_HOST_PER_MICRO_STEP, _HOST_PER_UPDATE = 3, 3  # the engine's
_HOST_PER_BATCH = 7  # the loop's, with pinning, copying and mixing

# These are estimates, which no GPU has confirmed.
_ROOFLINE_FRACTION = 0.8
_REAL_DRIVER = 1.12  # about 4 microseconds more for each launch
_LINK_FRACTION, _HOP_SECONDS = 0.7, 2e-6
_OFFLOADED_PARAMETERS_PER_SECOND = 1e9  # copied to the host, stepped there and copied back


@dataclass(frozen=True)
class StepTime:
    """The time that each part of a step takes, in milliseconds."""

    kernels: float
    host: float
    network: float
    loader: float
    exposed: float  # the part of the network's time during which no kernel can run

    @property
    def on_gpu(self) -> float:
        return self.kernels + self.exposed

    @property
    def step(self) -> float:
        return max(self.on_gpu, self.host, self.loader)

    @property
    def limit(self) -> Limit:
        if self.on_gpu < self.step:
            return "host" if self.host >= self.loader else "loader"
        return "kernels" if self.kernels >= self.network else "network"

    def __str__(self) -> str:
        parts = ", ".join(f"{n} {getattr(self, n):,.0f}" for n in get_args(Limit))
        return f"{self.step:,.0f} ms, limited by the {self.limit} ({parts})"


def predict_step(workload: Workload, cluster: Cluster, image_bytes: float) -> StepTime:
    layout, gpu = workload.layout, cluster.gpu
    if cluster.utilisation:
        kernels = layout.local_batch * workload.trace.flops / gpu.bf16_peak / cluster.utilisation
    else:
        kernels = roofline_seconds(workload, gpu) / _ROOFLINE_FRACTION
    network = _network_seconds(workload, cluster)
    exposed = _exposed_seconds(workload, kernels, network)
    host = _REAL_DRIVER * (engine_host_ms(workload) + _HOST_PER_BATCH * layout.accumulation) / 1e3
    if workload.offloads("optimizer"):  # The CPU steps once the GPU is done, and the GPU waits.
        offloaded = workload.held_parameters / _OFFLOADED_PARAMETERS_PER_SECOND
        host = max(host, kernels + exposed) + offloaded
    workers = max(1, cluster.cpus_per_gpu - 1)  # One core drives the GPU.
    workers = min(workers, workload.config.data.workers or workers)
    loader = layout.local_batch / workers / images_per_core(workload, image_bytes)
    return StepTime(*(1e3 * seconds for seconds in (kernels, host, network, loader, exposed)))


def engine_host_ms(workload: Workload) -> float:
    """Return the engine's Python time for a step, as the null GPU would measure it."""
    layout, calls = workload.layout, workload.trace.calls
    mode = "compiled" if layout.compiles else "eager"
    if layout.cuda_graphs:
        mode = "graphs"
    blocks = sum(isinstance(call.unit, Block) and call.trains for call in calls)
    units = sum(not isinstance(call.unit, Block) for call in calls)  # always eager
    untrained = len(calls) - blocks - units  # such as a teacher's. No graph records them.
    untrained += blocks * workload.repeats_forward
    micro_step = _HOST_PER_MICRO_STEP + units * _HOST_PER_BLOCK["eager"]
    micro_step += blocks * _HOST_PER_BLOCK[mode] * (1.4 if layout.fp8 and mode != "graphs" else 1)
    micro_step += untrained * _HOST_PER_BLOCK["compiled" if layout.compiles else "eager"] / 3
    if layout.stage == 3:  # DeepSpeed gathers the blocks that are frozen.
        ours = 0 if layout.weights_move else sum(call.trains for call in calls)
        micro_step += ours * _HOST_PER_GATHER * (1 + workload.repeats_forward / 2)
        micro_step += (len(calls) - ours) * _HOST_PER_DEEPSPEED_GATHER
    return layout.accumulation * micro_step + _HOST_PER_UPDATE


def _network_seconds(workload: Workload, cluster: Cluster) -> float:
    """Return a step's time in collectives. Between nodes, NCCL uses all adapters at once."""
    ranks, link = workload.layout.ranks, cluster.gpu.link
    if ranks > cluster.gpus_per_node:
        link = min(link, cluster.network_gbps * 1e9 / 8)
    hops = collectives(workload) * (ranks - 1)
    return exchanged_bytes(workload) / (link * _LINK_FRACTION) + hops * _HOP_SECONDS


def _exposed_seconds(workload: Workload, kernels: float, network: float) -> float:
    """Return the part of the network's time that no kernel overlaps."""
    layout = workload.layout
    if not layout.overlaps:
        return network
    # The first flat is gathered before any kernel, and the last is reduced after all of them.
    at_the_ends = min(1, workload.flat_size / workload.trace.trained)
    if layout.stage < 3 and not layout.scatters:  # DeepSpeed's own gather overlaps nothing.
        at_the_ends = max(at_the_ends, 1 / 3)
    if layout.stage == 1:  # Stage 1 reduces in the last micro-step alone.
        return max(network * at_the_ends, network - kernels / layout.accumulation)
    return max(network * at_the_ends / layout.accumulation, network - kernels)


# The least time that a step's kernels take, from their FLOPs and bytes.

_FLOPS_FRACTION, _BANDWIDTH_FRACTION = 700 / 989, 3 / 3.35  # what an H100's best kernels reach
_FP8_SPEEDUP = 1.85
# The fraction of a block's FLOPs that each level repeats, in twelfths of its forward pass.
_REPEATED = {"none": 0, "cheap": 0, "mlp": 4, "full": 8}
# Fitted to the null GPU: bytes moved for each number in a block's kept samples x tokens x width.
_RECOMPUTED = {"none": 0, "cheap": 11, "mlp": 11, "full": 35}
_ATTENTION, _NORMS_AND_SUMS, _MASKS, _FP8_CASTS, _UNFUSED = 24, 82, 12, 70, 120
_SAVED_BY_KERNELS, _SAVED_BY_FUSED_NORMS = 22, 17  # The norms are fused where nothing is dropped.
_ROPE = 20
_LORA = 156  # Each term reads its layer's input and output again, in both passes.
_FOLDING = 8  # for each number that a pattern copies to or from its attention kernel
_GELU, _SWIGLU = 12, 20  # for each hidden number
_FP8_CASTS_BY_TORCH = 60  # these come on top, without the fused kernels
_TRAFFIC_BY_SAVED = 4.4  # bytes moved for each byte that a ResNet's unit or a head saves


def roofline_seconds(workload: Workload, gpu: Gpu) -> float:
    layout = workload.layout
    flops, moved = workload.trace.flops * layout.micro_batch_size, _embedding_bytes(workload)
    for call in workload.trace.calls:
        if isinstance(call.unit, Block):
            flops += _repeated_flops(workload, call)
            moved += _block_bytes(workload, call)
            if workload.repeats_forward and call.trains:  # A frozen tower runs only once.
                flops += layout.micro_batch_size * call.keep * call.trace_at("none").flops / 3
                moved += _block_bytes(workload, replace(call, trains=False))
        else:
            moved += _TRAFFIC_BY_SAVED * saved_by(call, "none", workload)
    if workload.model.head:
        moved += _TRAFFIC_BY_SAVED * workload.trace.saved.at(layout.micro_batch_size)
    peak = gpu.bf16_peak * _FLOPS_FRACTION * (_FP8_SPEEDUP if layout.fp8 else 1)
    moved = layout.accumulation * moved + _parameter_bytes(workload)
    optimizer = workload.optimizer
    update_flops = sum(
        optimizer.flops(*named_shape) for named_shape in workload.trace.trained_shapes.items()
    )
    bandwidth = gpu.bandwidth * _BANDWIDTH_FRACTION
    return (layout.accumulation * flops + update_flops / layout.ranks) / peak + moved / bandwidth


def _repeated_flops(workload: Workload, call: Call) -> float:
    """Return the FLOPs that a block spends on recomputation and on drop path's padding."""
    forward, (samples, kept) = 2 * call.shapes[1][0] * call.kernels, workload.samples_in(call)
    passes = 2 if workload.model.lora_rank else 3  # A frozen matrix gets no gradient.
    repeated = _REPEATED[call.level(workload.model)] / 12 * call.trains
    return forward * (kept * repeated + passes * (kept - samples * call.keep))


def _block_bytes(workload: Workload, call: Call) -> float:
    """Return the bytes that a block's kernels read and write for one micro-batch."""
    layout, (samples, kept) = workload.layout, workload.samples_in(call)
    (tokens, width), (queries, _) = call.shapes
    has_masks = call.keep < 1 or bool(workload.model.dropout)
    activation = _SWIGLU if isinstance(getattr(call.unit.mlp, "act", None), SwiGLU) else _GELU
    per_number = (
        _ATTENTION + _NORMS_AND_SUMS + _ROPE * call.rotates + activation * call.hidden / width
    )
    if getattr(call.unit.attn, "folds", False) and queries == tokens:
        copied = call.trace_at("none").attended / (tokens * width)  # Plain attention has 4.
        per_number += _FOLDING * copied + _ATTENTION * (copied / 4 - 1)
    per_number += _MASKS * has_masks + _RECOMPUTED[call.level(workload.model)]
    per_number += _LORA * isinstance(getattr(call.unit.attn, "qkv", None), LoraLinear)
    per_number += _FP8_CASTS * layout.fp8 + _UNFUSED * (not layout.compiles)
    if layout.fused_kernels:
        is_whole = call.keep == 1 and call.level(workload.model) == "none"
        per_number -= _SAVED_BY_KERNELS + _SAVED_BY_FUSED_NORMS * is_whole
    else:
        per_number += _FP8_CASTS_BY_TORCH * layout.fp8
    # The stream is read and written once in each direction. Eager drop path takes 7 times that.
    stream = (28 if call.keep < 1 and not layout.compiles else 4) * workload.weight_bytes * samples
    # With a single query, what is left is the norm, the keys and the values.
    moved = (tokens + 3 * queries) / 4 * width * (kept * per_number + stream)
    return moved if call.trains else moved / 3


def _embedding_bytes(workload: Workload) -> float:
    """Return the bytes that the embedding moves. It is never compiled."""
    firsts = (call for call in workload.trace.calls if call.block == 0)
    return sum(40 * workload.samples_in(call)[0] * call.shapes[0].numel() for call in firsts)


def _parameter_bytes(workload: Workload) -> float:
    """Return the bytes that a step moves to cast, join and sum gradients, and to update."""
    layout, optim = workload.layout, workload.config.optim
    trained, held = workload.trace.trained, workload.held_parameters
    casts = 12 * (layout.precision == "bf16 autocast" and not layout.has_bf16_linears)
    joined = (2 if layout.has_bf16_linears else workload.weight_bytes) + workload.wire_bytes
    each_pass = casts + joined + 2 * bool(workload.model.layer_scale) + 6 * layout.fp8
    summed = 12 * (layout.accumulation - 1) * (trained if layout.stage < 2 else held)
    # DeepSpeed's own reduction copies a gradient in, divides it and copies it out.
    copied = 0 if layout.scatters else 24 * (layout.accumulation if layout.stage > 1 else 1)
    update = workload.optimizer.bytes_moved + 6 * bool(layout.stage) + 12 * bool(optim.ema)
    if workload.offloads("optimizer"):
        update = 0
    return trained * (layout.accumulation * each_pass + copied) + summed + held * update


# What ranks send each other.


def exchanged_bytes(workload: Workload) -> int:
    """Return the bytes that each rank sends in one step, on a ring. It receives as many."""
    layout = workload.layout
    gradients = workload.trace.trained * workload.wire_bytes
    weights = workload.bytes_of_weights(workload.trace.trained)
    all_weights = workload.bytes_of_weights(workload.trace.parameters)
    of_training_blocks = all_weights if workload.model.lora_rank else weights
    reduced = gradients * (1 if layout.scatters else 2)  # an all-reduce is two rounds
    by_stage = (
        reduced,
        reduced + weights,
        reduced * layout.accumulation + weights,
        layout.accumulation
        * (gradients + of_training_blocks * (1 + workload.repeats_forward) + all_weights),
    )
    embeddings = workload.spec.repeats_forward * workload.config.train.batch_size
    embeddings *= 2 * 4 * workload.model.embedding_size  # Each rank gathers both towers' in fp32.
    return round((by_stage[layout.stage] + embeddings) * (layout.ranks - 1) / layout.ranks)


def collectives(workload: Workload) -> int:
    """Return a step's rounds of the ring. Each takes as many hops as there are ranks."""
    layout = workload.layout
    flats = 2 + -(-workload.trace.trained // workload.flat_size)
    by_stage = 2, 2 * flats, (layout.accumulation + 1) * flats, 3 * layout.accumulation * flats
    return by_stage[layout.stage] + 2 * (1 + bool(workload.optimizer.temporaries))


# How many images a loader worker makes in a second of its CPU time.

IMAGENET_BYTES = 110_000

# In microseconds, fitted to the loader benchmark on JPEGs, with one core of an AMD EPYC.
_DECODE_PER_KB = 9.2
_PER_VIEW, _RESIZE_PER_KB = 190, 2.4
_PER_KILOPIXEL = {"output": 9, "three_augment": 32, "rand_augment": 10, "warps": 13}


def mean_bytes(samples: Dataset) -> float:
    """Return the mean size of an image file, or ImageNet's if the source can't tell."""
    sizes = samples.sizes
    return IMAGENET_BYTES if sizes is None else float(sizes[:: 1 + len(sizes) // 10_000].mean())


def images_per_core(workload: Workload, image_bytes: float) -> float:
    """Return how many samples a loader worker prepares in a second."""
    augment, layout = workload.config.augment, workload.layout
    kb, kilopixels = image_bytes / 1e3, workload.trace.pixels / 1e3
    # A micro-batch's edges cut through the repeats of up to four samples.
    decodes = min(1, 1 / augment.repeats + 2 * (1 - 1 / augment.repeats) / layout.micro_batch_size)
    in_workers = not layout.augments_on_device
    views = views_of(workload.config)
    has_colour = any(
        v.augment.three_augment or v.augment.jitters or v.augment.distorts for v in views
    )
    used = {
        "output": True,
        "three_augment": in_workers and has_colour,
        "rand_augment": bool(augment.rand_augment),
        "warps": in_workers and bool(augment.rand_augment),
    }
    each_pixel = sum(cost for name, cost in _PER_KILOPIXEL.items() if used[name])
    resizing = len(views) * (_RESIZE_PER_KB * kb + _PER_VIEW)
    return 1e6 / (decodes * _DECODE_PER_KB * kb + resizing + each_pixel * kilopixels)
