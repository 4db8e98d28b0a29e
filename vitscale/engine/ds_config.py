"""The user's DeepSpeed JSON, held against DeepSpeed's own schemas and against the recipe."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedBF16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import ValidationError

from vitscale.config import Config
from vitscale.config.deepspeed_json import DsFile, only_keys, read_ds_file
from vitscale.config.layout import Layout, derive_layout
from vitscale.config.plugins import declared_settings
from vitscale.errors import UserError, check_all

log = logging.getLogger(__name__)

_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}


def resolve_layout(
    config: Config, ranks: int, on_gpu: bool, warmup_steps: int, total_steps: int
) -> Layout:
    """One error names all that is wrong with the JSON."""
    file, derive = read_ds_file(config.ds_config), partial(derive_layout, config, ranks, on_gpu)
    of_recipe = _recipe_checks(file, config, warmup_steps, total_steps)
    check_all([derive, partial(_check_schemas, file), *of_recipe])
    return derive()


def _check_schemas(file: DsFile) -> None:
    refusals = {}
    for section, schema in (
        ("zero_optimization", DeepSpeedZeroConfig),
        ("bf16", DeepSpeedBF16Config),
    ):
        try:
            if isinstance(given := file.without_auto().get(section, {}), dict):
                schema(**given)
        except ValidationError as error:
            for problem in error.errors():
                dotted = ".".join([section, *map(str, problem["loc"])])
                refusals[dotted] = file.refusal(dotted, problem["msg"].lower())
    if refusals:
        raise UserError("\n".join(map(str, refusals.values())))


def _recipe_checks(
    file: DsFile, config: Config, warmup_steps: int, total_steps: int
) -> Iterator[Callable[[], None]]:
    """What the recipe owns may stand in the JSON only as "auto" or with the same value."""
    optim = config.optim
    yield partial(file.must_agree, "gradient_clipping", optim.clip, "optim.clip")
    yield partial(file.must_agree, "optimizer.type", optim.name, "optim.name")
    scheduler = None if config.train.cooldown else _SCHEDULERS.get(optim.schedule)
    owner = f"optim.schedule {optim.schedule}" + " with a cool-down" * bool(config.train.cooldown)
    yield partial(file.must_agree, "scheduler.type", scheduler or "one that DeepSpeed lacks", owner)

    of_optimizer = {"lr": optim.lr, "weight_decay": optim.weight_decay, **optim.plugin_settings}
    # Another optimiser's settings may stand there too. They have no effect, so that is said.
    of_others = {name[6:] for name in declared_settings() if name.startswith("optim.")}
    yield partial(only_keys, file, "optimizer.params", (*of_optimizer, *of_others))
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
    yield partial(only_keys, file, "scheduler.params", tuple(owners["scheduler.params"]))
    for section, settings in owners.items():
        for key, (expected, owner) in settings.items():
            yield partial(file.must_agree, f"{section}.{key}", expected, owner)
