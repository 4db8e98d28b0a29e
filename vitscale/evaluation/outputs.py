"""Keeping a command's outputs from replacing the files that it reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from vitscale.config import Config
from vitscale.config.run import by_name
from vitscale.data.io.images import has_image_suffix
from vitscale.data.labels.metadata import is_metadata
from vitscale.data.sources.discovery import is_shard_name
from vitscale.data.sources.side_files import MANIFEST
from vitscale.store.atomic import refuse_to_overwrite
from vitscale.store.run_folder import BEST

_MODEL_FILE = "model*.safetensors", "part-*.safetensors", "*.bin", "*config.json", "checkpoint.json"


def claim_outputs(
    config: Config,
    outputs: Iterable[Path | None],
    overwrite: bool,
    given: Iterable[str | Path] = (),
) -> None:
    """Refuse an output that is an input of `config` or `given`, or exists without `overwrite`."""
    data, named = config.data, by_name((*config.eval.sets, *config.eval.set_labels))
    sets = [*data.train, *data.val, *config.fewshot.train, *config.fewshot.val, *given]
    sets += config.eval.knn_train
    sets += [path for paths in named.values() for path in paths]
    tables = data.labels, data.val_labels, data.classes, data.train_list, data.val_list
    model = config.init and config.init.removesuffix(BEST)
    others = config.eval.knn_labels, model, config.ds_config, *config.plugins
    for output in filter(None, outputs):
        name, inputs = output.name, [*sets, *tables, *others]
        is_data = has_image_suffix(name) or is_metadata(name) or name == MANIFEST
        is_of_model = name == MANIFEST or any(map(output.match, _MODEL_FILE))
        # A pattern may name a shard without naming its folder.
        is_read = is_shard_name(name) or _is_within(output, sets if is_data else ())
        if is_read or _is_within(output, [model] if model and is_of_model else ()):
            inputs.append(output)
        refuse_to_overwrite(output, overwrite, inputs)


def _is_within(path: Path, folders: Iterable[str | Path]) -> bool:
    resolved = (os.path.realpath(os.path.expanduser(folder)) for folder in folders)  # noqa: PTH111
    return any(map(path.resolve().is_relative_to, resolved))
