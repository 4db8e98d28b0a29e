"""Read a user's DeepSpeed JSON, and refuse the parts that vitscale can't honour."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from vitscale.config.loading import MAX_SETTINGS_BYTES, find_ds_config, without_repeats
from vitscale.errors import UserError, check_all, did_you_mean
from vitscale.store.json_files import parse_json, read_limited


@dataclass(frozen=True)
class DsFile:
    """A DeepSpeed JSON as the user wrote it. Its values are looked up by dotted name."""

    name: str
    content: dict[str, Any]

    def written(self, dotted: str) -> Any:
        value: Any = self.content
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get(self, dotted: str) -> Any:
        """Return the value, or None if it is absent or "auto"."""
        value = self.written(dotted)
        return None if value == "auto" else value

    def count(self, key: str) -> int | None:
        value = self.get(key)
        if value is not None and not (type(value) is int and value > 0):
            raise self.refusal(key, "it must be a whole number above 0")
        return value

    def without_auto(self) -> dict[str, Any]:
        def clean(section: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in section.items() if value not in ("auto", None)}
            return {k: clean(v) if isinstance(v, dict) else v for k, v in kept.items()}

        return clean(self.content)

    def must_agree(self, dotted: str, expected: Any, owner: str) -> None:
        """Refuse a value that contradicts the recipe's setting `owner`."""
        value = self.get(dotted)
        if value is not None and not _same(value, expected):
            raise UserError(
                f"{dotted} is {value} in {self.name}, but {owner} gives {expected}. "
                'The recipe decides it: change it there, and write "auto" in the JSON.'
            )

    def refusal(self, dotted: str, reason: str) -> UserError:
        return UserError(f"{dotted} in {self.name} is refused: {reason}.")


def read_ds_file(name_or_path: str) -> DsFile:
    path = find_ds_config(name_or_path)
    try:
        content = parse_json(read_limited(path, MAX_SETTINGS_BYTES), without_repeats)
        if not isinstance(content, dict):
            raise ValueError("it must hold one JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read the DeepSpeed config {name_or_path}: {error}") from error
    if "bfloat16" in content:  # DeepSpeed's older name
        content.setdefault("bf16", content["bfloat16"])
    if content.get("steps_per_print") in ("inf", math.inf):  # accelerate's way to say never
        del content["steps_per_print"]
    return DsFile(name_or_path, content)


def _same(value: Any, expected: Any) -> bool:
    if value == expected:
        return True
    if isinstance(expected, str):
        return str(value).lower() == expected.lower()
    if isinstance(expected, tuple):
        return isinstance(value, list) and tuple(value) == expected
    return isinstance(value, int | float) and math.isclose(value, expected)


# Which parts of a DeepSpeed JSON are honoured, and which are refused.

_SECTIONS = (
    "zero_optimization",
    "torch_autocast",
    "bf16",
    "bfloat16",
    "fp16",
    "data_types",
    "optimizer",
    "scheduler",
    "comms_logger",
    "flops_profiler",
    "timers",
)
_VALUES = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "communication_data_type",
    "gradient_predivide_factor",
    "steps_per_print",
)
_SWITCHES = (
    "prescale_gradients",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)
_MOST_NAMED = 20  # unknown keys of one section
_KEYS_WITHIN = {
    "torch_autocast": ("enabled", "dtype", "lower_precision_safe_modules"),
    "data_types": ("grad_accum_dtype",),
    "optimizer": ("type", "params"),
    "scheduler": ("type", "params"),
}
_OWNED_ELSEWHERE = {
    "activation_checkpointing": "use --model.recompute",
    "compile": "use --train.compile",
    "tensorboard": "use --log.sinks",
}

_NO_FP16 = "large ViTs diverge in fp16, so use bf16"
_FP32_STATE = "weights and optimiser state are kept in fp32"
_WHOLE_STATE = "the optimiser's state must be in one place, on the device or in host memory"
# The values that a setting may have when it is given, and why it may have no other.
_ALLOWED: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization.stage": ((0, 1, 2, 3, "0", "1", "2", "3"), "it must be 0, 1, 2 or 3"),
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
    **dict.fromkeys(_SWITCHES, ((True, False), "it must be true or false")),
}


def check_sections(file: DsFile) -> None:
    known = {"": _SECTIONS + _VALUES + _SWITCHES} | _KEYS_WITHIN
    checks = [partial(only_keys, file, section, keys) for section, keys in known.items()]
    check_all(
        [*checks, partial(_raise_all, _refusals(file)), partial(file.count, "steps_per_print")]
    )


def _refusals(file: DsFile) -> Iterator[UserError]:
    for section in _SECTIONS:
        if not isinstance(file.content.get(section, {}), dict):
            yield file.refusal(section, "it must be a JSON object")
    for dotted, (allowed, reason) in _ALLOWED.items():
        if file.get(dotted) not in (None, *allowed):
            yield file.refusal(dotted, reason)
    factor = file.get("gradient_predivide_factor")
    if factor is not None and not (isinstance(factor, int | float) and factor > 0):
        yield file.refusal("gradient_predivide_factor", "it must be a number above 0")
    stage = str(file.get("zero_optimization.stage") or 0)
    for offload, lowest_stage in ("offload_optimizer", "1"), ("offload_param", "3"):
        dotted = f"zero_optimization.{offload}"
        if not isinstance(file.get(dotted) or {}, dict):
            yield file.refusal(dotted, "it must be a JSON object")
        if file.get(f"{dotted}.device") == "cpu" and stage < lowest_stage:
            yield file.refusal(dotted, f"it needs stage {lowest_stage}")


def only_keys(file: DsFile, section: str, known: tuple[str, ...]) -> None:
    """Refuse a section's unknown keys, which DeepSpeed itself would ignore."""

    def refusal(key: str) -> UserError:
        if (dotted := f"{section}.{key}".lstrip(".")) in _OWNED_ELSEWHERE:
            return file.refusal(dotted, _OWNED_ELSEWHERE[dotted])
        hint = did_you_mean(key, known)
        return UserError(f"{dotted} in {file.name} is unknown or unsupported.{hint}")

    content = (file.get(section) or {}) if section else file.content
    if not isinstance(content, dict):
        raise file.refusal(section, "it must be a JSON object")
    _raise_all(map(refusal, [key for key in content if key not in known][:_MOST_NAMED]))


def _raise_all(errors: Iterator[UserError]) -> None:
    if text := "\n".join(map(str, errors)):
        raise UserError(text)
