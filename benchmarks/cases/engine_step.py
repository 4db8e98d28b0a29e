"""The engine's step on ready batches, or timm's. It runs on a GPU, the null GPU or a CPU.

It also serves an older commit's vitscale, so it uses no name that is newer than the engine.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from vitscale.config import Config, load_config
from vitscale.config.layout import derive_layout
from vitscale.data.device import Batch
from vitscale.engine.engine import Engine
from vitscale.engine.world import World
from vitscale.model import DropKey
from vitscale.model.network import compile_blocks
from vitscale.objectives import create_objective

Step = Callable[[int], None]
DINOV3 = "vit_huge_plus_patch16_dinov3_qkvb"  # the peer of a model with RoPE


def configure(recipe: str, settings: dict[str, Any]) -> Config:
    config = load_config([recipe], {"model.recompute": "none"} | settings, demo=False)
    classes = config.model.classes if config.objective.name in ("supervised", "distill") else 0
    return config.with_model(num_classes=classes)


def vitscale_step(config: Config, world: World) -> Step:
    layout = derive_layout(config, world.ranks, on_gpu=world.device.type == "cuda")
    with world.device:
        objective = create_objective(config)
    if layout.compiles:
        compile_blocks(objective)
    engine = Engine(objective, config.optim, layout, world)
    batch = _batch(config, layout.micro_batch_size, world.device)
    if is_self_distilled := config.objective.name == "dino":
        sizes = [view.size for view in objective.views(config)[1:]]
        others = [torch.randn(len(batch.images), *s, 3, device=world.device) for s in sizes]
        batch = replace(batch, other_views=[view.permute(0, 3, 1, 2) for view in others])

    def step(number: int) -> None:
        firsts = range(0, layout.local_batch, layout.micro_batch_size)
        inputs = [(batch, DropKey(0, number, first)) for first in firsts]
        for each in engine.couple(inputs) if getattr(engine, "previews", False) else inputs:
            engine.backward(engine(*each).losses.mean())
        if is_self_distilled:
            engine.before_update(number + 1)
        norm = engine.update(1e-4)
        if is_self_distilled:
            engine.after_update(number + 1, norm)

    return step


def timm_step(config: Config, world: World) -> Step:
    """Compiled blocks, autocast, clipping and fused AdamW. It pays nothing for DDP."""
    import timm
    from timm.layers import DropPath
    from timm.models.vision_transformer import VisionTransformer

    model, on_gpu = config.model, world.device.type == "cuda"
    with world.device:
        shared = {"img_size": model.input_size, "patch_size": model.patch_size}
        shared |= {"embed_dim": model.width, "depth": model.depth, "num_heads": model.heads}
        if model.positions == "rope":
            head = {"num_classes": model.classes, "global_pool": "token"}
            network = timm.create_model(DINOV3, **shared, **head)
        else:
            scale, is_unplaced = model.layer_scale, not model.class_position
            network = VisionTransformer(**shared, init_values=scale, no_embed_class=is_unplaced)
    for block in network.blocks:
        block.drop_path1, block.drop_path2 = DropPath(model.drop_path), DropPath(model.drop_path)
        if config.train.compiles(on_gpu):
            block.compile(dynamic=False)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    batch = _batch(config, config.train.batch_size // world.ranks, world.device)

    def step(_: int) -> None:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=on_gpu):
            loss = F.cross_entropy(network(batch.images), batch.labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


STEPS = {"vitscale": vitscale_step, "timm": timm_step}


def _batch(config: Config, size: int, device: torch.device) -> Batch:
    images = torch.randn(size, *config.model.input_size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.zeros(size, dtype=torch.int64, device=device)
    return Batch(images, labels, size, labels, torch.ones(size, device=device))
