"""Which settings may change without changing what is learned."""

# Settings, and whole sections, that don't change what is learned. The data's fingerprints stand
# for its paths and labels, and the model's sizes for its name.
_FREE = {
    *("output", "ds_config", "eval", "fewshot", "log", "checkpoint"),
    *("data.train", "data.val", "data.workers", "data.timeout", "data.retries"),
    *("data.labels", "data.val_labels", "data.label_column", "data.label_field", "data.classes"),
    *("data.key_column", "data.image_field", "data.max_undecodable"),
    *("data.disk_cache", "data.disk_cache_gb", "data.augment_on"),
    *("model.name", "model.attention", "model.recompute", "model.recompute_blocks"),
    *("train.micro_batch_size", "train.compile", "train.deterministic"),
    *("train.cuda_graphs", "train.fp8"),
    *("train.stop_at", "train.max_skipped", "train.stall_timeout"),
}


def is_free(setting: str) -> bool:
    return bool(_FREE & {setting, setting.partition(".")[0]})
