"""The micro-batch and the recomputation that fit a device."""

import math
from bisect import bisect_left
from typing import get_args

from vitscale.config.fit import Fit
from vitscale.config.model import ModelConfig, Recompute
from vitscale.planning.memory import GIB, predict_memory
from vitscale.planning.workload import Workload

LEVELS: tuple[Recompute, ...] = get_args(Recompute)

_UNFRAGMENTED = 0.9
_GPU_RESERVE = 2 * GIB  # CUDA's context, NCCL's buffers and the libraries' workspaces
_CPU_RESERVE = GIB  # the interpreter and its libraries
# Products with fewer rows leave a GPU partly idle, and stages 2 and 3 reduce after each of them.
_EFFICIENT_TOKENS = 8192


def usable_memory(total: int, on_gpu: bool) -> int:
    """How much of a device's memory the predicted tensors may fill."""
    return int(_UNFRAGMENTED * total) - (_GPU_RESERVE if on_gpu else _CPU_RESERVE)


def choose_fit(workload: Workload, usable: int) -> Fit:
    """Settle what the run leaves open. If nothing fits, what needs the least memory.

    Accumulating gradients repeats no work, so it comes before recomputing, for as long as the
    micro-batch stays large enough to keep a GPU busy.
    """
    model, layout = workload.model, workload.layout
    sizes = divisors(layout.share) if layout.micro_batch_is_open else [layout.micro_batch_size]
    levels = LEVELS if model.recompute == "auto" else (model.recompute,)

    def fit(size: int, level: Recompute, blocks: int | None = model.recompute_blocks) -> Fit:
        return Fit(micro_batch_size=size, recompute=level, recompute_blocks=blocks)

    def fits(choice: Fit) -> bool:
        return predict_memory(workload.fitted(choice)).total <= usable

    efficient = efficient_micro_batch(model)
    enough = next((size for size in sizes if size >= efficient), sizes[-1])
    fitting = {level: [size for size in sizes if fits(fit(size, level))] for level in levels}
    # The first level that fits enough, or else the first that fits the most.
    level = max(levels, key=lambda level: min(max(fitting[level], default=0), enough))
    if not fitting[level]:
        return fit(sizes[0], levels[-1])
    if model.recompute != "auto" or level == "none":
        return fit(fitting[level][-1], level)

    # Recomputation was only needed to get this far, and only in so many blocks.
    size = next((size for size in fitting[level] if size >= enough), fitting[level][-1])
    most = model.recompute_blocks or model.depth
    blocks = bisect_left(range(most), True, key=lambda blocks: fits(fit(size, level, blocks)))
    return fit(size, level, None if blocks == model.depth else blocks)


def efficient_micro_batch(model: ModelConfig) -> int:
    if model.is_resnet:  # its third stage has a row for each 16 x 16 pixels
        return math.ceil(_EFFICIENT_TOKENS * 256 / math.prod(model.input_size))
    keep = sum(1 - model.drop_path_rate(i) for i in range(model.depth)) / model.depth
    return math.ceil(_EFFICIENT_TOKENS / (model.training_tokens * keep))


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
