"""The user's DeepSpeed JSON, checked against the recipe and completed."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from vitscale.config import Config
from vitscale.config.loading import find_ds_config, without_repeats
from vitscale.engine.ds_sections import DsFile, check_recipe_settings, check_sections
from vitscale.errors import UserError

Precision = Literal["fp32", "bf16 autocast", "bf16"]


@dataclass(frozen=True)
class Layout:
    """How a run is computed. None of it changes what is learned."""

    ranks: int
    micro_batch_size: int
    accumulation: int
    stage: int
    precision: Precision
    deepspeed: dict[str, Any]  # what deepspeed.initialize is given


def resolve_layout(
    config: Config, ranks: int, on_gpu: bool, warmup_steps: int, total_steps: int
) -> Layout:
    file = _read(config.ds_config)
    check_sections(file)
    check_recipe_settings(file, config, warmup_steps, total_steps)
    micro_batch_size, accumulation = _split_batch(file, config, ranks)
    zero = _zero_section(file, on_gpu)
    precision = _precision(file, on_gpu, zero["stage"])

    given = file.without_auto()
    for section in ("optimizer", "scheduler", "fp16", "bfloat16"):
        given.pop(section, None)
    deepspeed = {
        # The timer would synchronise the GPU twice in each micro-step.
        "timers": {"throughput": {"enabled": False}},
        **given,
        "train_batch_size": config.train.batch_size,
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": accumulation,
        # Always given: left out, it clips at 1. Without a wrapping optimiser the Engine clips.
        "gradient_clipping": config.optim.clip if zero["stage"] or precision == "bf16" else 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "bf16": {"enabled": precision == "bf16"},
        "torch_autocast": {
            "lower_precision_safe_modules": [],  # or Linear gradients are reduced in bf16
            **given.get("torch_autocast", {}),
            "enabled": precision == "bf16 autocast",
            "dtype": "bfloat16",
        },
    }
    if precision == "bf16":
        deepspeed["bf16"] = given.get("bf16", {}) | deepspeed["bf16"]
    return Layout(ranks, micro_batch_size, accumulation, zero["stage"], precision, deepspeed)


def _read(name_or_path: str) -> DsFile:
    path = find_ds_config(name_or_path)
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read the DeepSpeed config {name_or_path}: {error}") from error
    if "bfloat16" in content:  # DeepSpeed's older name
        content.setdefault("bf16", content["bfloat16"])
    return DsFile(name_or_path, content)


def _split_batch(file: DsFile, config: Config, ranks: int) -> tuple[int, int]:
    batch = config.train.batch_size
    if batch % ranks:
        raise UserError(
            f"train.batch_size {batch} doesn't divide among {ranks} ranks. "
            f"Make it a multiple of {ranks}, or change the number of ranks."
        )
    per_rank = batch // ranks
    micro, source = config.train.micro_batch_size, "train.micro_batch_size"
    if micro:
        file.must_agree("train_micro_batch_size_per_gpu", micro, source)
    else:
        micro = file.count("train_micro_batch_size_per_gpu")
        source = f"train_micro_batch_size_per_gpu in {file.name}"
    if not micro:
        micro = max(1, per_rank // (file.count("gradient_accumulation_steps") or 1))
        source = f"the micro-batch that gradient_accumulation_steps in {file.name} implies"
    if per_rank % micro:
        raise UserError(
            f"A micro-batch of {micro} ({source}) doesn't divide each rank's {per_rank} samples "
            f"(train.batch_size {batch} over {ranks} ranks). Choose a divisor of {per_rank}."
        )
    derivation = f"train.batch_size {batch} over {ranks} ranks and micro-batches of {micro}"
    file.must_agree("gradient_accumulation_steps", per_rank // micro, derivation)
    return micro, per_rank // micro


def _zero_section(file: DsFile, on_gpu: bool) -> dict[str, Any]:
    zero = file.without_auto().get("zero_optimization", {})
    zero["stage"] = int(zero.get("stage", 0))
    # DeepSpeed's default of 5e8 is most of a model, which leaves nothing to overlap.
    zero.setdefault("reduce_bucket_size", 50_000_000)
    if zero["stage"] == 3:
        # It would replace F.linear in the whole process with one that recomputation must redo.
        zero.setdefault("memory_efficient_linear", False)
    for offload in ("offload_optimizer", "offload_param"):
        if zero.get(offload):
            zero[offload].setdefault("pin_memory", on_gpu)
    return zero


def _precision(file: DsFile, on_gpu: bool, stage: int) -> Precision:
    bf16, autocast = file.written("bf16.enabled"), file.written("torch_autocast.enabled")
    if bf16 is True and autocast is True:
        raise UserError(f"{file.name} enables both bf16 and torch_autocast. Keep one.")
    if bf16 is True:
        if stage == 0 and file.get("data_types.grad_accum_dtype") not in (None, "bf16"):
            raise file.refusal("data_types.grad_accum_dtype", "stage 0 accumulates bf16 in bf16")
        return "bf16"
    if autocast is True or (on_gpu and "auto" in (bf16, autocast)):
        return "bf16 autocast"
    return "fp32"
