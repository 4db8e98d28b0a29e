"""One training step on ready batches, by vitscale's engine or by timm.

The same code runs on a GPU, on the null GPU and on a CPU.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import Settings
from benchmarks.internals import build_objective, random_batch
from vitscale.config import Config, load_config
from vitscale.config.layout import Fit
from vitscale.config.phases import phases_of
from vitscale.engine.engine import Engine
from vitscale.engine.world import World
from vitscale.model import RandomKey
from vitscale.planning.fitting import choose_graphs, usable_memory
from vitscale.planning.hardware import GIB, GPUS
from vitscale.planning.workload import Workload

Step = Callable[[int], None]  # It takes the step's number.


def configure(recipe: str, settings: Settings) -> Config:
    """Return a recipe's config for a step with no data, and by default no recomputation."""
    config = load_config([recipe], {"model.recompute": "none"} | settings, demo=False)
    has_classes = config.model.head or config.objective.name in ("supervised", "distill")
    return config.with_model(num_classes=config.model.classes if has_classes else 0)


def workload_of(config: Config, ranks: int, on_gpu: bool = True) -> Workload:
    """Return the planner's workload, with CUDA graphs if a run on H100s would choose them."""
    workload, gpu = Workload.of(config, ranks, on_gpu), GPUS["h100"]
    fit = Fit(
        micro_batch_size=workload.layout.micro_batch_size,
        recompute=config.model.recompute,
        recompute_blocks=config.model.recompute_blocks,
    )
    usable = usable_memory(int(gpu.memory_gib * GIB), on_gpu)
    return workload.fitted(choose_graphs(workload, fit, usable, gpu, phases_of(config, 1000)))


def vitscale_step(config: Config, world: World) -> Step:
    layout = workload_of(config, world.ranks, world.device.type == "cuda").layout
    with world.device:
        objective = build_objective(config)
    if config.model.has_classifier:  # A head of zeros gives gradients of zeros, which run faster.
        nn.init.normal_(objective.model.classifier.weight, std=0.02)
    engine = Engine(objective, config.optim, layout, world)
    batch = random_batch(config, layout.micro_batch_size, world.device)
    is_dino = config.objective.name == "dino"

    def step(number: int) -> None:
        firsts = range(0, layout.local_batch, layout.micro_batch_size)
        inputs = [(batch, RandomKey(0, number, first)) for first in firsts]
        for arguments in engine.prepare(inputs) if engine.prepares else inputs:
            engine.backward(engine(*arguments).losses.mean())
        if is_dino:
            engine.before_update(number + 1)
        norm = engine.update(1e-4)
        if is_dino:
            engine.after_update(number + 1, norm)

    return step


def timm_step(config: Config, world: World) -> Step:
    """Return timm's step: compiled blocks, autocast, fused AdamW, and DDP on several ranks."""
    from timm.models.eva import EvaBlock
    from timm.models.vision_transformer import Block

    from benchmarks.peers import peer_of

    on_gpu, size = world.device.type == "cuda", config.train.batch_size // world.ranks
    with world.device:
        module = peer_of(config)
    if config.model.recompute == "full":
        module.network.set_grad_checkpointing()
    for block in module.modules():
        if isinstance(block, Block | EvaBlock) and config.train.compiles(on_gpu):
            block.compile(dynamic=False)
    if world.ranks > 1:
        torch._dynamo.config.optimize_ddp = False  # It would cut up the blocks, and slow them.
        module = DistributedDataParallel(module, [world.device] if on_gpu else [], init_sync=False)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)
    batch = random_batch(config, size, world.device)
    images, labels = (
        batch.images,
        batch.fields.get("mask", batch.fields.get("captions", batch.labels)),
    )

    def step(_: int) -> None:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=on_gpu):
            loss = module(images, labels)
        loss.backward()
        if config.optim.clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    return step


def head_pass(config: Config, library: str, device: torch.device) -> Callable[[], None]:
    """Return the forward and backward pass of a per-pixel head and its loss, on ready maps."""
    from benchmarks.peers import TimmSegmenter

    model, batch = config.model, random_batch(config, config.train.batch_size, device)
    with device:
        peer, ours = TimmSegmenter(model), build_objective(config)
        grid = (side // model.patch_size for side in model.input_size)
        tokens = torch.randn(len(batch.images), *grid, model.width, requires_grad=not model.freeze)
    blocks = peer.blocks if library == "timm" else ours.model.head.blocks
    maps = [tokens.permute(0, 3, 1, 2)] * len(blocks)
    ours.model.head.compiled, ours.model.maps_for_head = True, lambda *_: maps

    def run() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            if library == "timm":
                loss = peer.loss(maps, batch.fields["mask"])
            else:
                loss = ours(batch, RandomKey(0, 0, 0)).losses.mean()
        loss.backward()

    return run


STEPS = {"vitscale": vitscale_step, "timm": timm_step}


def idle_in_graphs() -> int:
    """Return the bytes that CUDA graphs hold for activations, which don't count as allocated."""
    segments = (s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
