"""Catch settings that would have no effect, since they show that another experiment was meant.

What the user wrote is refused. What a shipped recipe wrote, or a later layer overruled, is dropped.
"""

import logging
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from vitscale.config.built_in import BUILT_IN
from vitscale.config.duration import to_steps
from vitscale.config.loading import dotted_settings
from vitscale.config.run import BOX_SETTINGS, MASK_SETTINGS, WINDOW_SETTINGS, Config, TrainConfig
from vitscale.config.text import TextConfig
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_OF_OUR_TRANSFORM = (
    "crop_scale",
    "crop_ratio",
    "crop_by",
    "crop_padding",
    "scale_jitter",
    "flip",
    "vertical_flip",
    "quarter_turns",
    "rotation",
    "rand_augment",
    "three_augment",
    "color_jitter",
    "erase",
    "saturation_jitter",
    "hue_jitter",
    "grey",
    "blur",
    "solarise",
)
_OF_OUR_SOURCES = ("labels", "val_labels", "label_column", "key_column", "disk_cache")
_OF_PATTERNS = {  # Each setting, with the patterns that it affects.
    "window": ("window", "strided", "neighbourhood"),
    "global_blocks": ("window", "strided", "neighbourhood", "axial"),
    "pad_windows": ("window",),
}
_OF_FINE_TUNING = ("model.freeze", "model.lora_rank", "finetune.head", "finetune.final_norm")


class _Idle(NamedTuple):
    name: str
    cause: str  # The setting that leaves it without an effect.
    needs: str


def without_idle_settings(config: Config, begun: Mapping[str, Any]) -> Config:
    """Reset the settings that have no effect to their defaults, or refuse them if they were meant.

    `begun` has the settings of the run's checkpoint, if any. Those stay as they are.
    """
    now, usual, refusals = dotted_settings(config), dotted_settings(Config()), []

    def is_new(name: str) -> bool:
        return now[name] != usual[name] and (name not in begun or begun[name] != now[name])

    for name, cause, needs in _idle_settings(config):
        if is_new(name) and config.origins.shows_intent(name, cause):
            refusals.append(f"{name} has no effect without {needs}. Add that, or leave it out.")
        elif is_new(name):
            config = _with_default(config, name)
    given = [name for name in _OF_FINE_TUNING if is_new(name)]
    if given and not (config.init or config.from_scratch):
        refusals.append(
            f"{given[0]} is for fine-tuning, but there is no --init to start from. Give one or, "
            "if random weights are meant, add --from_scratch true."
        )
    if config.model.projection and not config.text.depth:
        refusals.append("model.projection is trained only with a text tower. Leave it unset.")
    if config.init and config.from_scratch:
        refusals.append("from_scratch and init contradict each other. Leave one out.")
    if refusals:
        raise UserError("\n".join(refusals))
    return config


def with_fitting_warmup(config: Config, steps_per_epoch: int, begun: Mapping[str, Any]) -> Config:
    """Refuse a warm-up that outlasts the run. If a shipped recipe gave it, take the default."""
    train = config.train
    total = to_steps(train.duration, steps_per_epoch)
    warmup = to_steps(train.warmup, steps_per_epoch, total)
    if warmup <= total or begun.get("train.warmup") == train.warmup:
        return config
    outlasts = f"The warm-up of {warmup:,} steps would outlast the run of {total:,}"
    if "train.warmup" in config.origins.by_user:
        raise UserError(
            f"{outlasts}, so the learning rate would never reach its peak. Shorten train.warmup, "
            "as to 5%, or lengthen train.duration."
        )
    log.info("%s, so it is cut to %s.", outlasts, TrainConfig().warmup)
    return config.with_train(warmup=TrainConfig().warmup)


def _idle_settings(config: Config) -> Iterator[_Idle]:
    optim, data, augment = config.optim, config.data, config.augment
    if not config.init:
        yield _Idle("init_ema", "init", "an --init")
    if optim.schedule != "rsqrt":
        yield _Idle("optim.timescale", "optim.schedule", "optim.schedule rsqrt")
    if optim.schedule != "step":
        yield _Idle("optim.steps_at", "optim.schedule", "optim.schedule step")
    if optim.is_open_ended and not config.train.cooldown:
        yield _Idle("optim.final_lr", "optim.schedule", "a train.cooldown")
    if config.model.positions != "rope":
        yield _Idle("model.rope_rescale", "model.positions", "model.positions rope")
    if not config.model.lora_rank:
        for name in "model.lora_alpha", "model.lora_unfrozen", "optim.lora_lr_scale":
            yield _Idle(name, "model.lora_rank", "a model.lora_rank")
    patterns = set(config.model.block_attention)
    for field, users in _OF_PATTERNS.items():
        if patterns.isdisjoint(users):
            needs = f"model.block_attention {' or '.join(users)}"
            yield _Idle(f"model.{field}", "model.block_attention", needs)
    if config.objective.name in BUILT_IN["objective.name"].keys() - {"next_pixel"}:
        yield _Idle("model.pixel_head", "objective.name", "objective.name next_pixel")
    if config.objective.name in BUILT_IN["objective.name"].keys() - {"contrastive"}:
        for field in TextConfig.model_fields:
            yield _Idle(f"text.{field}", "objective.name", "objective.name contrastive")
    if config.objective.name != "contrastive" and config.finetune.head != "zero_shot":
        for field in "prompts", "class_names":
            yield _Idle(
                f"eval.{field}", "objective.name", "a text tower or finetune.head zero_shot"
            )
    if not config.eval.prompts:
        yield _Idle("eval.retrieval", "eval.prompts", "eval.prompts")
        if config.finetune.head != "zero_shot":
            yield _Idle("eval.class_names", "eval.prompts", "eval.prompts")
    if not (augment.mixup or augment.cutmix):
        yield _Idle("augment.mix_probability", "augment.mixup", "augment.mixup or augment.cutmix")
    if augment.scale_jitter:
        for field in "crop_scale", "crop_ratio", "crop_by", "crop_padding":
            yield _Idle(f"augment.{field}", "augment.scale_jitter", "augment.scale_jitter null")
    else:
        yield _Idle("augment.max_class_share", "augment.scale_jitter", "an augment.scale_jitter")
    if not config.model.head:
        for name in *MASK_SETTINGS, *WINDOW_SETTINGS:
            yield _Idle(name, "model.head", "a segmentation head as model.head")
        for name in BOX_SETTINGS:
            yield _Idle(name, "model.head", "a detection head as model.head")
    if not (config.model.head or augment.scale_jitter):
        yield _Idle("data.short_side", "model.head", "a segmentation head as model.head")
    if not config.eval.knn_train:
        yield _Idle("eval.knn_labels", "eval.knn_train", "an eval.knn_train")
    if config.eval.knn == 0 and not config.eval.linear_probe:
        yield _Idle("eval.knn_train", "eval.knn", "an eval.knn above 0, or eval.linear_probe")
    if not config.fewshot.every:
        for field in "train", "val":
            yield _Idle(f"fewshot.{field}", "fewshot.every", "a fewshot.every")
    if not data.val:
        for field in "val_labels", "val_list":
            yield _Idle(f"data.{field}", "data.val", "a data.val")
    if augment.transform:
        for field in _OF_OUR_TRANSFORM:
            yield _Idle(f"augment.{field}", "augment.transform", "augment.transform null")
    if data.source not in BUILT_IN["data.source"]:
        for field in _OF_OUR_SOURCES:
            yield _Idle(f"data.{field}", "data.source", f"data.source {Config().data.source}")


def _with_default(config: Config, name: str) -> Config:
    *section, field = name.split(".")
    update = {field: reduce(getattr, name.split("."), Config())}
    if section:
        update = {section[0]: getattr(config, section[0]).model_copy(update=update)}
    return config.model_copy(update=update)
