"""Which parts of a DeepSpeed JSON are honoured, which must match the recipe, which are refused."""

import math
from dataclasses import dataclass
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedBF16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import ValidationError

from vitscale.config import Config
from vitscale.errors import UserError, did_you_mean

_SECTIONS = (
    *("zero_optimization", "torch_autocast", "bf16", "bfloat16", "fp16", "data_types"),
    *("optimizer", "scheduler", "comms_logger", "flops_profiler", "timers"),
)
_VALUES = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("gradient_clipping", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)
_KEYS_WITHIN = {
    "torch_autocast": ("enabled", "dtype", "lower_precision_safe_modules"),
    "data_types": ("grad_accum_dtype",),
    "optimizer": ("type", "params"),
    "scheduler": ("type", "params"),
}
_OWNED_ELSEWHERE = {
    "activation_checkpointing": "use --model.recompute",
    "compile": "use --train.compile",
    "tensorboard": "the run folder always gets TensorBoard logs",
}

_NO_FP16 = "large ViTs diverge in fp16, so use bf16"
_FP32_STATE = "weights and optimiser state are kept in fp32"
_WHOLE_STATE = "the optimiser's state must be in one place, on the device or in host memory"
# The values that a setting may have when it is given, and why it may have no other.
_ALLOWED: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16.enabled": ((False,), _NO_FP16),
    "bf16.enabled": ((True, False), "it must be true, false or auto"),
    "torch_autocast.enabled": ((True, False), "it must be true, false or auto"),
    "torch_autocast.dtype": (("bfloat16", "bf16", "torch.bfloat16"), _NO_FP16),
    "communication_data_type": (("fp32", "bf16"), _NO_FP16),
    "data_types.grad_accum_dtype": (("fp32", "bf16"), _NO_FP16),
    "bf16.check_grad_overflow": ((True,), "a non-finite step would reach the weights"),
    "bf16.bf16_master_weights_and_grads": ((False,), _FP32_STATE),
    "bf16.bf16_optimizer_states": ((False,), _FP32_STATE),
    "zero_optimization.compute_grad_norm": ((True,), "the norm reveals a non-finite step"),
    "zero_optimization.offload_param.device": (("none", "cpu"), _WHOLE_STATE),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), _WHOLE_STATE),
    "zero_optimization.offload_optimizer.ratio": ((1,), _WHOLE_STATE),
    "zero_optimization.offload_optimizer.super_offload": ((False,), _WHOLE_STATE),
    "zero_optimization.zenflow": ((), "it changes the optimiser's updates"),
    "zero_optimization.reflow": ((), "it replaces the optimiser"),
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


@dataclass(frozen=True)
class DsFile:
    name: str
    content: dict[str, Any]

    def written(self, dotted: str) -> Any:
        value: Any = self.content
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get(self, dotted: str) -> Any:
        """The value, or None if it is absent or "auto"."""
        value = self.written(dotted)
        return None if value == "auto" else value

    def count(self, key: str) -> int | None:
        value = self.get(key)
        if value is not None and not (type(value) is int and value > 0):
            raise self.refusal(key, "it must be a whole number above 0")
        return value

    def without_auto(self) -> dict[str, Any]:
        def clean(section: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in section.items() if value != "auto"}
            return {k: clean(v) if isinstance(v, dict) else v for k, v in kept.items()}

        return clean(self.content)

    def must_agree(self, dotted: str, expected: Any, owner: str) -> None:
        value = self.get(dotted)
        if value is not None and not _same(value, expected):
            raise UserError(
                f"{dotted} is {value} in {self.name}, but {owner} gives {expected}. "
                'The recipe decides it: change it there, and write "auto" in the JSON.'
            )

    def refusal(self, dotted: str, reason: str) -> UserError:
        return UserError(f"{dotted} in {self.name} is refused: {reason}.")

    def only_keys(self, section: str, known: tuple[str, ...]) -> None:
        """DeepSpeed itself passes over keys that it doesn't know."""
        content = (self.get(section) or {}) if section else self.content
        if not isinstance(content, dict):
            raise self.refusal(section, "it must be a JSON object")
        for key in content:
            dotted = f"{section}.{key}".lstrip(".")
            if dotted in _OWNED_ELSEWHERE:
                raise self.refusal(dotted, _OWNED_ELSEWHERE[dotted])
            if key not in known:
                raise UserError(
                    f"{dotted} in {self.name} is unknown or unsupported.{did_you_mean(key, known)}"
                )


def check_sections(file: DsFile) -> None:
    file.only_keys("", _SECTIONS + _VALUES)
    for section in _SECTIONS:
        if not isinstance(file.content.get(section, {}), dict):
            raise file.refusal(section, "it must be a JSON object")
    for section, keys in _KEYS_WITHIN.items():
        file.only_keys(section, keys)
    for dotted, (allowed, reason) in _ALLOWED.items():
        if file.get(dotted) not in (None, *allowed):
            raise file.refusal(dotted, reason)

    for section, schema in (
        ("zero_optimization", DeepSpeedZeroConfig),
        ("bf16", DeepSpeedBF16Config),
    ):
        try:
            schema(**file.without_auto().get(section, {}))
        except ValidationError as error:
            problem = error.errors()[0]
            dotted = ".".join([section, *map(str, problem["loc"])])
            raise file.refusal(dotted, problem["msg"].lower()) from None
    stage = int(file.get("zero_optimization.stage") or 0)
    for offload, lowest_stage in ("offload_optimizer", 1), ("offload_param", 3):
        if file.get(f"zero_optimization.{offload}.device") == "cpu" and stage < lowest_stage:
            raise file.refusal(f"zero_optimization.{offload}", f"it needs stage {lowest_stage}")


def check_recipe_settings(
    file: DsFile, config: Config, warmup_steps: int, total_steps: int
) -> None:
    """What the recipe owns may stand in the JSON only as "auto" or with the same value."""
    optim = config.optim
    file.must_agree("train_batch_size", config.train.batch_size, "train.batch_size")
    file.must_agree("gradient_clipping", optim.clip, "optim.clip")
    file.must_agree("optimizer.type", optim.name, "optim.name")
    scheduler = next(name for name, shape in _SCHEDULES.items() if shape == optim.schedule)
    file.must_agree("scheduler.type", scheduler, f"optim.schedule {optim.schedule}")

    optimizer_params = ("lr", "betas", "eps", "weight_decay", "momentum")
    owners: dict[str, dict[str, tuple[Any, str]]] = {
        "optimizer.params": {
            key: (getattr(optim, key), f"optim.{key}") for key in optimizer_params
        },
        "scheduler.params": {
            "warmup_min_lr": (0, "the warm-up"),
            "warmup_max_lr": (optim.lr, "optim.lr"),
            "warmup_type": ("linear", "the warm-up"),
            "warmup_num_steps": (warmup_steps, "train.warmup"),
            "total_num_steps": (total_steps, "train.duration"),
        },
    }
    for section, settings in owners.items():
        file.only_keys(section, tuple(settings))
        for key, (expected, owner) in settings.items():
            file.must_agree(f"{section}.{key}", expected, owner)


def _same(value: Any, expected: Any) -> bool:
    if isinstance(expected, str):
        return str(value).lower() == expected.lower()
    if isinstance(expected, tuple):
        return isinstance(value, list) and tuple(value) == expected
    return isinstance(value, int | float) and math.isclose(value, expected)
