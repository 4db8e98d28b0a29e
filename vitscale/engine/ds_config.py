"""The user's DeepSpeed JSON, held against DeepSpeed's own schemas and against the recipe."""

import logging
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedBF16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import ValidationError

from vitscale.config import Config
from vitscale.config.deepspeed_json import DsFile, only_keys, read_ds_file
from vitscale.config.layout import Layout, derive_layout
from vitscale.config.plugins import declared_settings

log = logging.getLogger(__name__)

_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}


def resolve_layout(
    config: Config, ranks: int, on_gpu: bool, warmup_steps: int, total_steps: int
) -> Layout:
    layout = derive_layout(config, ranks, on_gpu)
    file = read_ds_file(config.ds_config)
    _check_schemas(file)
    _check_recipe_settings(file, config, warmup_steps, total_steps)
    return layout


def _check_schemas(file: DsFile) -> None:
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


def _check_recipe_settings(
    file: DsFile, config: Config, warmup_steps: int, total_steps: int
) -> None:
    """What the recipe owns may stand in the JSON only as "auto" or with the same value."""
    optim = config.optim
    file.must_agree("gradient_clipping", optim.clip, "optim.clip")
    file.must_agree("optimizer.type", optim.name, "optim.name")
    scheduler = None if config.train.cooldown else _SCHEDULERS.get(optim.schedule)
    owner = f"optim.schedule {optim.schedule}" + " with a cool-down" * bool(config.train.cooldown)
    file.must_agree("scheduler.type", scheduler or "one that DeepSpeed lacks", owner)

    of_optimizer = {"lr": optim.lr, "weight_decay": optim.weight_decay, **optim.plugin_settings}
    # Another optimiser's settings may stand there too. They have no effect, so that is said.
    of_others = {name[6:] for name in declared_settings() if name.startswith("optim.")}
    only_keys(file, "optimizer.params", (*of_optimizer, *of_others))
    for key in sorted(of_others - of_optimizer.keys()):
        if file.get(f"optimizer.params.{key}") is not None:
            log.warning("%s ignores optimizer.params.%s in %s.", optim.name, key, file.name)
    owners: dict[str, dict[str, tuple[Any, str]]] = {
        "optimizer.params": {key: (value, f"optim.{key}") for key, value in of_optimizer.items()},
        "scheduler.params": {
            "warmup_min_lr": (0, "the warm-up"),
            "warmup_max_lr": (optim.lr, "optim.lr"),
            "warmup_type": ("linear", "the warm-up"),
            "warmup_num_steps": (warmup_steps, "train.warmup"),
            "total_num_steps": (total_steps, "train.duration"),
        },
    }
    only_keys(file, "scheduler.params", tuple(owners["scheduler.params"]))
    for section, settings in owners.items():
        for key, (expected, owner) in settings.items():
            file.must_agree(f"{section}.{key}", expected, owner)
