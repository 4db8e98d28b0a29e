"""Forward and backward passes of our model and of timm's, with the same weights and images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from timm.models.vision_transformer import VisionTransformer as TimmVit
from torch import nn

from cases.memory import CpuMemory, GpuMemory
from cases.turns import Clock, Row, Turn, alternate
from vitscale.config import Config, ModelConfig, load_config
from vitscale.data.pipeline.device import lone_device
from vitscale.model import RandomKey, VisionTransformer
from vitscale.model.tuning import Tuning, tune
from vitscale.planning.memory import activation_bytes
from vitscale.planning.trace import run_flops
from vitscale.planning.workload import Workload
from vitscale.store.atomic import staged
from vitscale.training.devices import peak_memory

_GPU_TURN_SECONDS = 0.5

_EVERY_TOKEN = {"pool": "mean", "class_token": True, "drop_path": 0.0, "patch_dropout": 0.0}


@dataclass(frozen=True)
class Variant:
    library: Literal["vitscale", "timm"]
    compiled: Literal["no", "by block", "whole"] = "no"
    recompute: str = "none"  # for timm, `full` is its gradient checkpointing
    attention: str = "auto"


@dataclass(frozen=True)
class Work:
    settings: dict[str, object]  # of the model, by dotted name
    micro_batch_size: int
    on_gpu: bool
    compiler: str = "inductor"

    def config(self, variant: Variant) -> Config:
        flags = {
            "model.recompute": variant.recompute,
            "model.attention": variant.attention,
            "train.compile": variant.compiled != "no",
            "train.batch_size": self.micro_batch_size,
        }
        return load_config([], self.settings | flags, demo=False)


def compare(work: Work, variants: Sequence[Variant], rounds: int, scratch: Path) -> list[Row]:
    weights = write_weights(work, scratch)
    contenders = [partial(prepare, work, variant, weights) for variant in variants]
    rows = alternate(contenders, rounds, in_slices=not work.on_gpu)
    return [_describe(work, variant) | row for variant, row in zip(variants, rows, strict=True)]


def _describe(work: Work, variant: Variant) -> Row:
    config, is_ours = work.config(variant), variant.library == "vitscale"
    workload = Workload.of(config, 1, work.on_gpu)
    return asdict(variant) | {
        "micro_batch_size": work.micro_batch_size,
        "drop_path": config.model.drop_path,
        "precision": workload.layout.precision,
        "flops": run_flops(config if is_ours else config.with_model(**_EVERY_TOKEN)),
        "predicted_activation_bytes": activation_bytes(workload) if is_ours else None,
    }


def write_weights(work: Work, scratch: Path) -> Path:
    """Contenders on a CPU map one file, or they would not fit in memory together."""
    model = work.config(Variant("vitscale")).model
    path = scratch / f"weights-{model.depth}-{model.width}-{model.patch_size}.pt"
    if not path.exists():
        torch.manual_seed(0)
        weights = VisionTransformer(model).state_dict()
        weights["head.weight"].normal_(std=0.02)  # zero gradients would make a GPU run cooler
        with staged(path) as draft:
            torch.save(weights, draft)
    return path


def prepare(work: Work, variant: Variant, weights: Path | None) -> Turn:
    config, device = work.config(variant).model, torch.device("cuda" if work.on_gpu else "cpu")
    memory = GpuMemory() if work.on_gpu else CpuMemory()
    if work.compiler != "inductor":
        torch.compiler.set_stance(force_backend=work.compiler)
    torch.backends.cudnn.benchmark = True  # as timm's train.py sets it, for its convolution
    with torch.device("meta" if weights else "cpu"):
        model = _ours(config, variant) if variant.library == "vitscale" else _timms(config, variant)
    if weights:
        model.load_state_dict(torch.load(weights, mmap=True, weights_only=True), assign=True)

    size, samples, steps = config.image_size, work.micro_batch_size, count()
    images = torch.randn(samples, size, size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(config.classes, (samples,), device=device)

    def step() -> int:
        keys = [RandomKey(0, next(steps), 0)] if variant.library == "vitscale" else []
        before = memory.live_bytes()
        with torch.autocast(device.type, torch.bfloat16, enabled=work.on_gpu):
            loss = F.cross_entropy(model(images, *keys), labels)
        saved = memory.live_bytes() - before
        loss.backward()
        model.zero_grad()
        return saved

    def timed(steps: int, clock: Clock) -> tuple[float, int]:
        start = clock()
        saved = [step() for _ in range(steps)]
        if work.on_gpu:
            torch.cuda.synchronize()
        return clock() - start, saved[-1]

    def turn(clock: Clock) -> Row:
        with memory.holding(model):
            # On a GPU an untimed step takes the memory back, and shows how many fill a turn.
            steps = max(3, round(_GPU_TURN_SECONDS / timed(1, clock)[0])) if work.on_gpu else 1
            seconds, saved = timed(steps, clock)
        return {
            "images_per_s": steps * samples / seconds,
            "activation_bytes": saved,
            "peak_bytes": peak_memory(device),
        }

    return turn


def _ours(config: ModelConfig, variant: Variant) -> nn.Module:
    model = VisionTransformer(config)
    if variant.compiled != "no":  # As in a run.
        model.compile_blocks()
        device = lone_device()
        tune(model, Tuning(compiled=True, fused_kernels=device.type == "cuda"))
    return model


def _timms(config: ModelConfig, variant: Variant) -> nn.Module:
    model = TimmVit(
        img_size=config.image_size,
        patch_size=config.patch_size,
        num_classes=config.classes,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
    )
    model.set_grad_checkpointing(variant.recompute == "full")
    for block in model.blocks:
        if config.drop_path:
            block.drop_path1, block.drop_path2 = (DropPath(config.drop_path) for _ in range(2))
        if variant.compiled == "by block":
            block.compile()
    if variant.compiled == "whole":
        model.compile()
    return model
