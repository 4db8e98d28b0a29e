"""Time models alone, with no engine: ViT's passes beside timm's, and MAE beside transformers'."""

import ctypes
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Row, Settings
from benchmarks.internals import build_objective, random_batch, random_images
from benchmarks.peers import add_drop_path, timm_vit
from benchmarks.turns import Clock, Turn, alternate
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
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h

# timm computes every token of every sample, as our model does with these settings.
_EVERY_TOKEN = {"pool": "mean", "class_token": True, "drop_path": 0.0, "patch_dropout": 0.0}


@dataclass(frozen=True)
class Variant:
    """One way to run a model."""

    library: Literal["vitscale", "timm"]
    compiled: Literal["no", "by block", "whole"] = "no"
    recompute: str = "none"  # For timm, `full` is its gradient checkpointing.
    attention: str = "auto"


@dataclass(frozen=True)
class Work:
    """The model and micro-batch that all variants of a comparison share."""

    settings: Settings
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
    """Time each variant's forward and backward pass, with the same weights."""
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
    """Write the weights once. On a CPU the contenders fit in memory only by mapping one file."""
    model = work.config(Variant("vitscale")).model
    path = scratch / f"weights-{model.depth}-{model.width}-{model.patch_size}.pt"
    if not path.exists():
        torch.manual_seed(0)
        weights = VisionTransformer(model).state_dict()
        weights["head.weight"].normal_(std=0.02)  # A GPU runs faster on gradients of zero.
        with staged(path) as draft:
            torch.save(weights, draft)
    return path


def prepare(work: Work, variant: Variant, weights: Path) -> Turn:
    config, device = work.config(variant).model, torch.device("cuda" if work.on_gpu else "cpu")
    memory = GpuMemory() if work.on_gpu else CpuMemory()
    if work.compiler != "inductor":
        torch.compiler.set_stance(force_backend=work.compiler)
    torch.backends.cudnn.benchmark = True  # timm's train.py sets it, for its convolution.
    build = _vitscale_model if variant.library == "vitscale" else _timm_model
    with torch.device("meta"):
        model = build(config, variant)
    model.load_state_dict(torch.load(weights, mmap=True, weights_only=True), assign=True)

    samples, steps = work.micro_batch_size, count()
    images = random_images(samples, config.input_size, device)
    labels = torch.randint(config.classes, (samples,), device=device)

    def step() -> int:
        """Return the bytes that the forward pass saved for the backward pass."""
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


def _vitscale_model(config: ModelConfig, variant: Variant) -> nn.Module:
    model = VisionTransformer(config)
    if variant.compiled != "no":  # This is what a run does.
        model.compile_blocks()
        device = lone_device()
        tune(model, Tuning(compiled=True, fused_kernels=device.type == "cuda"))
    return model


def _timm_model(config: ModelConfig, variant: Variant) -> nn.Module:
    model = timm_vit(config)
    model.set_grad_checkpointing(variant.recompute == "full")
    if config.drop_path:
        add_drop_path(model, config.drop_path)
    for block in model.blocks:
        if variant.compiled == "by block":
            block.compile()
    if variant.compiled == "whole":
        model.compile()
    return model


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in str.split(_NAMES))


class GpuMemory:
    """Counts a contender's live bytes on the GPU, and leaves room for the others."""

    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    @contextmanager
    def holding(self, model: nn.Module) -> Iterator[None]:
        """Keep the model on the GPU for one turn. Between turns another contender needs it."""
        on_host = {parameter: parameter.data for parameter in model.parameters()}
        torch.cuda.reset_peak_memory_stats()  # Otherwise the warm-up's tuning would count.
        model.cuda()
        yield
        for parameter, data in on_host.items():
            parameter.data = data
        torch.cuda.empty_cache()


class CpuMemory:
    """Counts a contender's live bytes on the host, and leaves room for the others.

    It makes glibc's malloc keep freed memory, as CUDA's does, so that no page faults are timed.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _MallocInfo
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, -1)

    def live_bytes(self) -> int:
        info = self._libc.mallinfo2()
        return info.uordblks + info.hblkhd

    @contextmanager
    def holding(self, model: nn.Module) -> Iterator[None]:
        """Drop each gradient as soon as it is made, since all contenders are mid-step at once."""
        hooks = [p.register_post_accumulate_grad_hook(_drop_gradient) for p in model.parameters()]
        yield
        for hook in hooks:
            hook.remove()


def _drop_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = None


def mae(work: Path, batch_size: int | None) -> Row:
    """Time eager steps of MAE on B/16 with AdamW, beside transformers' ViTMAEForPreTraining."""
    on_gpu = torch.cuda.is_available()
    size = batch_size or (256 if on_gpu else 8)
    contenders = [partial(_prepare_mae, build, size) for build in (_our_mae, _transformers_mae)]
    ours, peer = alternate(contenders, 9, in_slices=not on_gpu)
    ratios = [a / b for a, b in zip(ours["images_per_s"], peer["images_per_s"], strict=True)]
    return {
        "batch_size": size,
        "transformers_version": version("transformers"),
        "median_ratio": statistics.median(ratios),
        "ratios": ratios,
        "vitscale": ours,
        "transformers": peer,
    }


ModelAndLoss = tuple[nn.Module, Callable[[], Tensor]]


def _prepare_mae(build: Callable[[int, torch.device], ModelAndLoss], batch_size: int) -> Turn:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    model, compute_loss = build(batch_size, device)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)

    def turn(clock: Clock) -> Row:
        start, steps = clock(), 10 if on_gpu else 1
        for _ in range(steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = compute_loss()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # This waits for the GPU.
        return {"images_per_s": steps * batch_size / (clock() - start)}

    return turn


def _our_mae(batch_size: int, device: torch.device) -> ModelAndLoss:
    config = load_config(["mae/b16"], demo=False).with_model(num_classes=0)
    objective, steps = build_objective(config), count()
    batch = random_batch(config, batch_size, device)
    return objective, lambda: objective(batch, RandomKey(0, next(steps), 0)).losses.mean()


def _transformers_mae(batch_size: int, device: torch.device) -> ModelAndLoss:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    model = ViTMAEForPreTraining(ViTMAEConfig(norm_pix_loss=True, attn_implementation="sdpa"))
    images = torch.randn(batch_size, 3, 224, 224, device=device)
    return model, lambda: model(images).loss
