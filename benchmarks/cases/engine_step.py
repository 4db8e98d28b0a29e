"""The engine's step on ready batches, or timm's. It runs on a GPU, the null GPU or a CPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vitscale.config import Config, ModelConfig, load_config
from vitscale.config.layout import Fit
from vitscale.config.phases import phases_of
from vitscale.data.pipeline.device import Batch
from vitscale.engine.engine import Engine
from vitscale.engine.world import World
from vitscale.model import RandomKey
from vitscale.objectives import create_objective
from vitscale.planning.fitting import choose_graphs, usable_memory
from vitscale.planning.hardware import GIB, GPUS
from vitscale.planning.workload import Workload

Step = Callable[[int], None]
DINOV3 = "vit_huge_plus_patch16_dinov3_qkvb"  # the peer of a model with RoPE


def configure(recipe: str, settings: dict[str, Any]) -> Config:
    config = load_config([recipe], {"model.recompute": "none"} | settings, demo=False)
    classes = config.model.classes if config.objective.name in ("supervised", "distill") else 0
    return config.with_model(num_classes=classes)


def workload_of(config: Config, ranks: int, on_gpu: bool = True) -> Workload:
    """Return it with the graphs that a run would choose on H100s."""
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
        objective = create_objective(config)
    if config.model.classes:  # A head of zeros gives gradients of zeros, which run faster.
        nn.init.normal_(objective.model.classifier.weight, std=0.02)
    engine = Engine(objective, config.optim, layout, world)
    batch = _batch(config, layout.micro_batch_size, world.device)
    if is_self_distilled := config.objective.name == "dino":
        sizes = [view.size for view in objective.views(config)[1:]]
        others = [torch.randn(len(batch.images), *s, 3, device=world.device) for s in sizes]
        batch = replace(batch, other_views=[view.permute(0, 3, 1, 2) for view in others])

    def step(number: int) -> None:
        firsts = range(0, layout.local_batch, layout.micro_batch_size)
        inputs = [(batch, RandomKey(0, number, first)) for first in firsts]
        for each in engine.couple(inputs) if engine.previews else inputs:
            engine.backward(engine(*each).losses.mean())
        if is_self_distilled:
            engine.before_update(number + 1)
        norm = engine.update(1e-4)
        if is_self_distilled:
            engine.after_update(number + 1, norm)

    return step


def timm_step(config: Config, world: World) -> Step:
    """Compiled blocks, autocast, any clipping, fused AdamW, and on several ranks DDP."""
    from timm.models.eva import EvaBlock
    from timm.models.vision_transformer import Block

    on_gpu, size = world.device.type == "cuda", config.train.batch_size // world.ranks
    with world.device:
        module = (_TimmMae if config.objective.name == "mae" else _TimmClassifier)(config.model)
    if config.model.recompute == "full":
        module.network.set_grad_checkpointing()
    for block in module.modules():
        if isinstance(block, Block | EvaBlock) and config.train.compiles(on_gpu):
            block.compile(dynamic=False)
    if world.ranks > 1:
        torch._dynamo.config.optimize_ddp = False  # It would cut up the blocks, and slow them.
        module = DistributedDataParallel(module, [world.device] * on_gpu, init_sync=False)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)
    batch = _batch(config, size, world.device)

    def step(_: int) -> None:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=on_gpu):
            loss = module(batch.images, batch.labels)
        loss.backward()
        if config.optim.clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    return step


class _TimmClassifier(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        import timm
        from timm.layers import DropPath
        from timm.models.vision_transformer import VisionTransformer

        super().__init__()
        shared = {"img_size": model.input_size, "patch_size": model.patch_size}
        shared |= {"embed_dim": model.width, "depth": model.depth, "num_heads": model.heads}
        if model.positions == "rope":
            head = {"num_classes": model.classes, "global_pool": "token"}
            self.network = timm.create_model(DINOV3, **shared, **head)
        else:
            own = {"init_values": model.layer_scale, "no_embed_class": not model.class_position}
            self.network = VisionTransformer(**shared, **own)
        for block in self.network.blocks:
            block.drop_path1, block.drop_path2 = (DropPath(model.drop_path) for _ in range(2))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images), labels)


class _TimmMae(nn.Module):
    """timm has no MAE. This is the paper's, from timm's blocks.

    It embeds only the visible patches, and pays nothing for cutting or shuffling them.
    """

    def __init__(self, model: ModelConfig) -> None:
        from timm.models.vision_transformer import Block

        def stack(width: int, heads: int, depth: int) -> nn.Module:
            blocks = (Block(width, heads, qkv_bias=True) for _ in range(depth))
            return nn.Sequential(*blocks, nn.LayerNorm(width))

        super().__init__()
        self.patches, self.pixels = model.patches, 3 * model.patch_size**2
        self.embed, self.project = nn.Linear(self.pixels, model.width), nn.Linear(model.width, 512)
        self.encoder, self.decoder = stack(model.width, model.heads, model.depth), stack(512, 16, 8)
        self.class_token = nn.Parameter(torch.zeros(1, 1, model.width))
        self.mask_token = nn.Parameter(torch.zeros(1, 1, 512))
        self.head = nn.Linear(512, self.pixels)

    def forward(self, images: Tensor, _labels: Tensor) -> Tensor:
        size, seen = len(images), self.patches // 4
        patches = images.permute(0, 2, 3, 1).view(size, self.patches, self.pixels)
        x = torch.cat([self.class_token.expand(size, 1, -1), self.embed(patches[:, :seen])], 1)
        masked = self.mask_token.expand(size, self.patches - seen, -1)
        x = self.decoder(torch.cat([self.project(self.encoder(x)), masked], 1))
        variance, mean = torch.var_mean(patches, -1, keepdim=True)
        return (self.head(x)[:, 1:] - (patches - mean) / (variance + 1e-6).sqrt()).square().mean()


STEPS = {"vitscale": vitscale_step, "timm": timm_step}


def _batch(config: Config, size: int, device: torch.device) -> Batch:
    images = torch.randn(size, *config.model.input_size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(config.model.classes or 1, (size,), device=device)
    return Batch(images, labels, size, labels, torch.ones(size, device=device))
