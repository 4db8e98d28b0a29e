"""The free settings: those that a resumed run may change, since they don't alter what it learns."""

from vitscale.config.loading import dotted_settings
from vitscale.config.plugins import SEAMS_WITH_SETTINGS, chosen
from vitscale.config.run import Config

# Settings, and whole sections, that don't change what is learned. The data's fingerprints stand
# for its paths and labels, and the model's sizes for its name.
_FREE = {
    "output",
    "ds_config",
    "plugins",
    "from_scratch",
    "eval",
    "fewshot",
    "log",
    "checkpoint",
    "data.train",
    "data.val",
    "data.workers",
    "data.timeout",
    "data.retries",
    "data.labels",
    "data.val_labels",
    "data.label_column",
    "data.label_field",
    "data.classes",
    "data.key_column",
    "data.image_field",
    "data.max_undecodable",
    "data.white_level",
    "data.task",
    "data.train_list",
    "data.val_list",
    "data.check_manifest",
    "data.source",
    "data.disk_cache",
    "data.disk_cache_gb",
    "data.augment_on",
    "model.name",
    "model.attention",
    "model.recompute",
    "model.recompute_blocks",
    "model.head_activation",
    "text.tokenizer",  # A run keeps its own copy, and refuses another that differs.
    "finetune.normalisation",  # It acts through data.mean and data.std.
    "train.micro_batch_size",
    "train.compile",
    "train.deterministic",
    "train.fused_kernels",
    "train.cuda_graphs",
    "train.self_check",
    "train.stop_at",
    "train.max_skipped",
    "train.max_spike",
    "train.stall_timeout",
}


def is_free(name: str) -> bool:
    return bool(_FREE & {name, name.partition(".")[0]})


def free_settings(config: Config) -> set[str]:
    """Return the run's free settings, including those that its plug-ins list in `Settings.free`."""
    idle = [] if config.optim.ema else ["optim.ema_warmup"]
    return {*filter(is_free, dotted_settings(config)), *idle} | {
        f"{seam.partition('.')[0]}.{name}"
        for seam in SEAMS_WITH_SETTINGS
        for plugin in chosen(config, seam).values()
        for name in plugin.Settings.free
    }
