"""Check the user's DeepSpeed JSON against DeepSpeed's own schemas and against the recipe."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedBF16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import ValidationError

from vitscale.config import Config, OptimConfig
from vitscale.config.deepspeed_json import DsFile, only_keys, read_ds_file
from vitscale.config.layout import Layout, derive_layout
from vitscale.config.plugins import declared_settings, names
from vitscale.errors import UserError, check_all

_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
# Our optimisers support only one value for each of these keys of DeepSpeed's.
_FIXED: dict[str, dict[str, Any]] = {
    "adamw": {"bias_correction": True, "amsgrad": False},
    "lamb": {"bias_correction": True, "amsgrad": False, "eps_inside_sqrt": False},
    "sgd": {"nesterov": False, "dampening": 0},
}


def resolve_layout(
    config: Config, ranks: int, on_gpu: bool, warmup_steps: int, total_steps: int
) -> Layout:
    """Check the JSON and return the run's layout. One error lists everything that is wrong."""
    file, derive = read_ds_file(config.ds_config), partial(derive_layout, config, ranks, on_gpu)
    recipe_checks = _recipe_checks(file, config, warmup_steps, total_steps)
    check_all([derive, partial(_check_schemas, file), *recipe_checks])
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
    """Yield checks that the JSON gives the recipe's settings as "auto" or with the same value."""
    optim = config.optim
    yield partial(file.must_agree, "gradient_clipping", optim.clip, "optim.clip")
    yield partial(_check_optimizer_type, file, optim)
    scheduler = None if config.train.cooldown else _SCHEDULERS.get(optim.schedule)
    owner = f"optim.schedule {optim.schedule}"
    if config.train.cooldown:
        owner += " with a cool-down"
    yield partial(file.must_agree, "scheduler.type", scheduler or "one that DeepSpeed lacks", owner)

    optimizer_params = _optimizer_params(file, optim)
    yield partial(_check_optimizer_keys, file, optim, tuple(optimizer_params))
    owners: dict[str, dict[str, tuple[Any, str]]] = {
        "optimizer.params": optimizer_params,
        "scheduler.params": {
            "warmup_min_lr": (0, "the warm-up"),
            "warmup_max_lr": (optim.lr, "optim.lr"),
            "warmup_type": ("linear", "the warm-up"),
            "warmup_num_steps": (warmup_steps, "train.warmup"),
            "warmup_min_ratio": (0, "the warm-up"),
            "cos_min_ratio": (optim.final_lr / (optim.lr or 1), "optim.final_lr over optim.lr"),
            "total_num_steps": (total_steps, "train.duration"),
        },
    }
    yield partial(only_keys, file, "scheduler.params", tuple(owners["scheduler.params"]))
    for section, settings in owners.items():
        for key, (expected, owner) in settings.items():
            yield partial(file.must_agree, f"{section}.{key}", expected, owner)


def _check_optimizer_type(file: DsFile, optim: OptimConfig) -> None:
    if (given := file.get("optimizer.type")) is None:
        return
    name = str(given).lower()
    if name == "adam":  # DeepSpeed's Adam is AdamW by default. With no decay the two are equal.
        if file.get("optimizer.params.adam_w_mode") is False and optim.weight_decay:
            raise file.refusal(
                "optimizer.params.adam_w_mode", "optim.weight_decay is decoupled, as in AdamW"
            )
        name = "adamw"
    if name not in names("optim.name"):
        known = ", ".join(names("optim.name"))
        raise file.refusal(
            "optimizer.type",
            f'there is no {given}. Write "auto", and set optim.name to one of {known}',
        )
    if name != optim.name:
        raise UserError(
            f"optimizer.type is {given} in {file.name}, but optim.name is {optim.name}. The recipe "
            f'decides it: set optim.name to {name}, or write "auto" in the JSON.'
        )


def _optimizer_params(file: DsFile, optim: OptimConfig) -> dict[str, tuple[Any, str]]:
    """Return, for each key as DeepSpeed means it, the recipe's value and the settings behind it."""
    settings = {"lr": optim.lr, "weight_decay": optim.weight_decay, **optim.plugin_settings}
    params = {key: (value, f"optim.{key}") for key, value in settings.items()}
    fixed = _FIXED.get(optim.name, {})
    params |= {key: (value, f"optim.name {optim.name}") for key, value in fixed.items()}
    if optim.name in ("adamw", "muon"):  # These choose an implementation, or are checked above.
        for key in "torch_adam", "fused", "foreach", "adam_w_mode", "ns_method":
            params[key] = file.get(f"optimizer.params.{key}"), ""
    if optim.name == "muon":
        # DeepSpeed's muon_lr and adam_lr are whole rates, at the original scale. Its lr serves
        # whichever of the two is not given.
        rates = {"muon_lr": (optim.lr * settings["muon_lr"], "optim.lr times optim.muon_lr")}
        rates["adam_lr"] = params["lr"]
        given_lr = file.get("optimizer.params.lr")
        params["lr"] = given_lr, ""
        for key, rate in rates.items():
            if file.written(f"optimizer.params.{key}") is None and rate[0] != given_lr:
                params["lr"] = rate
                break
        params |= rates | {"momentum": params["muon_momentum"]}
    return params


def _check_optimizer_keys(file: DsFile, optim: OptimConfig, known: tuple[str, ...]) -> None:
    """Refuse unknown keys. Another optimiser's key is allowed only as "auto"."""
    declared = {n.removeprefix("optim.") for n in declared_settings() if n.startswith("optim.")}
    other_keys = declared - set(known)
    only_keys(file, "optimizer.params", (*known, *other_keys))
    for key in sorted(other_keys):
        if file.get(f"optimizer.params.{key}") is not None:
            raise file.refusal(f"optimizer.params.{key}", f"optim.name {optim.name} has no {key}")
    has_own_rate = optim.name == "muon" and file.get("optimizer.params.muon_lr") is not None
    if has_own_rate and optim.plugin_settings["muon_scale"] != "original":
        raise UserError(
            f"optimizer.params.muon_lr in {file.name} is a rate for DeepSpeed's scale of updates. "
            'Set optim.muon_scale to original, or write "auto" in the JSON.'
        )
