"""Bring the files of earlier releases up to today's formats, as they are read.

Each function takes a file's parsed content, after its checksum was verified, and changes it in
place. Nothing is written back. Release a84cd1c wrote format 1 of every file, and 4ba36d8 wrote
format 2 (of manifests, 3). tests/released checks the tables against what those releases stored.
"""

from collections.abc import Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

from vitscale.store.metrics_file import read_metrics

Content = dict[str, Any]

# These two tables apply to every stored file, so an old name or value must never be used again.
RENAMED_SETTINGS: dict[str, str] = {}  # old dotted name: new dotted name
RENAMED_VALUES: dict[str, dict[str, str]] = {}  # new dotted name: {old value: new value}

# The settings that each release lacked, with the values that give that release's behaviour.
# These values are frozen: they must not follow a later change of a default.
ADDED_AFTER: dict[str, Content] = {
    "a84cd1c": {
        "model.drop_remainder": False,
        "model.mlp": "gelu",
        "model.head_activation": None,
        "model.registers": 0,
        "model.pre_norm": False,
        "model.final_norm": True,
        "model.antialias_positions": True,
        "model.rope_base": 100.0,
        "model.rope_rescale": 1.0,
        "model.patch_bias": True,
        "model.qkv_bias": True,
        "model.proj_bias": True,
        "objective.class_weights": 0.0,
        "data.source": "shards",
        "data.task": None,
        "data.train_list": None,
        "data.val_list": None,
        "data.weights": [],
        "data.balance": 0.0,
        "data.target_mean": [],
        "data.target_std": [],
        "data.disk_cache": None,
        "data.disk_cache_gb": 200.0,
        "data.decode_side": None,
        "data.augment_on": "auto",
        "augment.crop_by": "area",
        "augment.vertical_flip": 0.0,
        "augment.quarter_turns": False,
        "augment.rotation": 0.0,
        "augment.saturation_jitter": None,
        "augment.hue_jitter": 0.0,
        "augment.jitter_probability": 1.0,
        "augment.grey": 0.0,
        "augment.blur": 0.0,
        "augment.blur_radius": 2.0,
        "augment.solarise": 0.0,
        "augment.transform": None,
        "optim.timescale": None,
        "optim.head_lr_scale": 1.0,
        "optim.ema_warmup": False,
        "train.cooldown": 0,
        "train.early_sizes": [],
        "train.early_sizes_until": [],
        "train.patch_dropout_until": None,
        "train.cuda_graphs": False,
        "train.fp8": False,
        "finetune.final_norm": "keep",
        "finetune.normalisation": None,
        "checkpoint.milestones": [],
        "eval.knn": None,
        "eval.knn_bank": 100000,
        "eval.linear_probe": False,
        "eval.sets": [],
        "eval.set_labels": [],
        "eval.own_classes": [],
        "eval.best_by": None,
        "eval.patience": None,
        "log.diagnostics": 500,
        "log.sinks": ["tensorboard"],
    },
    "4ba36d8": {
        "objective.teacher_normalisation": None,
        "from_scratch": False,
        "model.projection": None,
        "model.head": None,
        "model.block_attention": ["global"],
        "model.window": 7,
        "model.global_blocks": [],
        "model.pad_windows": False,
        "model.decomposed_positions": False,
        "model.causal": False,
        "model.norm": "layer",
        "model.palette": None,
        "model.start_token": False,
        "model.pixel_head": False,
        "model.lora_rank": None,
        "model.lora_alpha": 16.0,
        "model.lora_unfrozen": [],
        "optim.lora_lr_scale": 10.0,
        "text.depth": 0,
        "text.width": 512,
        "text.heads": 8,
        "text.mlp_size": None,
        "text.context": 77,
        "text.causal": True,
        "text.gelu": "exact",
        "text.norm_eps": 1e-5,
        "text.loss": "softmax",
        "text.tokenizer": None,
        "text.vocabulary": 49408,
        "text.end_token": None,
        "data.white_level": None,
        "data.check_manifest": True,
        "data.short_side": None,
        "data.ignore_index": [255],
        "data.mask_format": "auto",
        "data.masks_drawn_on": "auto",
        "data.boxes_drawn_on": "auto",
        "data.wrong_sizes": "refuse",
        "augment.scale_jitter": None,
        "augment.max_class_share": 1.0,
        "optim.steps_at": ["67%", "92%"],
        "train.fused_kernels": True,
        "train.self_check": True,
        "train.max_spike": "5%",
        "eval.seen": [],
        "eval.knn_train": [],
        "eval.knn_labels": None,
        "eval.block": None,
        "eval.prompts": [],
        "eval.class_names": [],
        "eval.retrieval": [],
        "eval.stride": 2 / 3,
        "eval.scales": [1.0],
        "eval.flip": False,
        "log.send_images": False,
    },
}

# Of those, the settings that only one objective or optimiser has, with its name.
ADDED_ONLY_FOR = {
    "objective.class_weights": "supervised",
    "objective.teacher_normalisation": "distill",
}

# Checkpoints of formats 1 and 2 don't record which values came from shipped recipes and defaults.
# This lists, by format, the values that those have since changed from. A resumed run keeps only
# these. Any other difference may be a dropped flag or another recipe, and is refused.
REPLACED_PRESETS: dict[int, dict[str, list[Any]]] = {
    1: {
        "augment.crop_by": ["area"],
        "augment.crop_scale": [[0.08, 1.0]],
        "finetune.final_norm": ["keep"],
        "finetune.normalisation": [None],
        "objective.loss": ["cross_entropy"],
        "log.every": [50],
        "optim.clip": [1.0],
        "optim.ema_warmup": [False],
        "optim.final_lr": [0.0],
    },
    2: {"log.every": [50], "optim.ema_warmup": [False]},
}

# a84cd1c stored these whichever objective and optimiser were chosen: (default, who uses it).
_ALWAYS_STORED = {
    "objective.loss": ("cross_entropy", ["supervised"]),
    "objective.smoothing": (0.0, ["supervised"]),
    "objective.mask_ratio": (None, ["mae", "masked_patch"]),
    "objective.normalise_pixels": (True, ["mae"]),
    "objective.decoder_depth": (None, ["mae"]),
    "objective.decoder_width": (None, ["mae"]),
    "objective.decoder_heads": (None, ["mae"]),
    "optim.betas": ([0.9, 0.999], ["adamw", "lamb"]),
    "optim.eps": (1e-8, ["adamw", "lamb"]),
    "optim.momentum": (0.9, ["sgd"]),
}

# A config.yaml has no version. It is told from a hand-written recipe by listing all of these.
_IN_EVERY_SAVED_CONFIG = {"ds_config", "init", "init_ema", "model.norm_eps", "fewshot.ridge"}

_ASSUMED_FALL = 3  # A first loss that wasn't saved is taken to be this many times the latest.


def header(content: Content, path: Path) -> None:
    """Upgrade the checkpoint.json at `path`."""
    version, stored = content.get("format_version", 1), _renamed(content["settings"])
    settings = content["settings"] = _without_unused(_completed(stored))
    card(content["card"])
    if version in REPLACED_PRESETS:
        replaced = REPLACED_PRESETS[version].items()
        values = {n: settings[n] for n, olds in replaced if n in settings and settings[n] in olds}
        content["presets"] = {"values": values}
        _estimate_health(content, path.parent.parent.parent / "metrics.jsonl")
    elif "presets" in content:
        added = {name: value for name, value in settings.items() if name not in stored}
        content["presets"]["values"] = added | _renamed(content["presets"]["values"])


def _estimate_health(header: Content, metrics: Path) -> None:
    """Estimate the loss history. Format 1 has none, and format 2 only a mean and a variance."""
    health = header.setdefault("health", {})
    if not health.get("loss_mean"):
        lines = (line for line in read_metrics(metrics) if line["step"] <= header["step"])
        losses = (line["loss"] for line in lines if line.get("loss"))
        health["loss_mean"] = max(islice(losses, 3), default=0)
    if mean := health["loss_mean"]:
        health["first_loss"] = _ASSUMED_FALL * mean
        health["lowest_loss"] = mean
        health["spread_at_lowest"] = 2 * health.get("loss_variance", 0) ** 0.5


def card(content: Content) -> None:
    """Upgrade a model card, which is a model folder's vitscale.json or part of a header."""
    settings = _completed(_renamed(_dotted({"model": content["model"]})))
    model = content["model"] = to_sections(settings)["model"]
    if training := content.get("training"):
        training["settings"] = _renamed(training["settings"])
    names = content.get("class_names")
    if content.get("format_version") == 1 and names:  # It left a head's spare rows unnamed.
        names += [f"unused {row}" for row in range(len(names), model.get("num_classes") or 0)]


def job(content: Content) -> None:
    """Upgrade a submission's job.json."""
    settings = _completed(_renamed(_dotted(content["config"])))
    content["config"] = to_sections(_without_unused(settings))


def recipe(settings: Content) -> Content:
    """Return a recipe's settings, by dotted name, upgraded if it is a run's config.yaml."""
    is_saved = settings.keys() >= _IN_EVERY_SAVED_CONFIG
    return _without_unused(_renamed(settings)) if is_saved else settings


def manifest_may_repeat_classes(version: int) -> bool:
    """Return whether a manifest may give two classes one name, as format 1 could."""
    return version == 1


def _renamed(settings: Content) -> Content:
    renamed = {RENAMED_SETTINGS.get(name, name): value for name, value in settings.items()}
    # Before there was a model.head, the source shards read folders of images too.
    if renamed.get("data.source") == "shards" and "model.head" not in renamed:
        renamed["data.source"] = "auto"
    for name, new_values in RENAMED_VALUES.items():
        if isinstance(value := renamed.get(name), str):
            renamed[name] = new_values.get(value, value)
    return renamed


def _completed(settings: Content) -> Content:
    """Return the settings together with those that were added since they were stored."""
    completed = dict(settings)
    chosen = settings.get("objective.name"), settings.get("optim.name")
    for added in ADDED_AFTER.values():
        for name, value in _renamed(added).items():
            applies = name not in ADDED_ONLY_FOR or ADDED_ONLY_FOR[name] in chosen
            if applies and name not in completed:
                completed[name] = deepcopy(value)
    return completed


def _without_unused(settings: Content) -> Content:
    """Drop the defaults that a84cd1c stored for objectives and optimisers that weren't chosen."""
    if not settings.keys() >= _ALWAYS_STORED.keys():
        return settings
    chosen = settings.get("objective.name"), settings.get("optim.name")
    unused = {
        name
        for name, (default, users) in _ALWAYS_STORED.items()
        if settings[name] == default and not any(user in chosen for user in users)
    }
    return {name: value for name, value in settings.items() if name not in unused}


def _dotted(config: Content) -> Content:
    settings: Content = {}
    for key, value in config.items():
        if isinstance(value, dict):
            settings |= {f"{key}.{field}": inner for field, inner in value.items()}
        else:
            settings[key] = value
    return settings


def to_sections(settings: Mapping[str, Any]) -> Content:
    """Nest settings that are given by dotted name, as a recipe does."""
    config: Content = {}
    for name, value in settings.items():
        section, _, field = name.rpartition(".")
        (config.setdefault(section, {}) if section else config)[field] = value
    return config
