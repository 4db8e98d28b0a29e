"""Features in a safetensors file, which is written and read a few rows at a time."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitscale.config import Config
from vitscale.data.labels.classes import MAX_CLASSES
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.vetting import too_many_undecodable, unfit_images
from vitscale.errors import UserError
from vitscale.evaluation.inference import device_of, in_order, inference
from vitscale.evaluation.predicting import has_labels, open_whole
from vitscale.model import Network, new_network
from vitscale.store.atomic import staged
from vitscale.store.json_files import parse_json, text_checksum
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source
from vitscale.weights.tensor_files import checksum_of_all

if TYPE_CHECKING:
    from vitscale.engine.world import World

log = logging.getLogger(__name__)

_VERSION = 1
_LABELS_AT_A_TIME = 1024


def encoder_of(config: Config, source: Source | None, projects: bool = False) -> Network:
    """Return the model without its classifier. `projects` keeps a projection that it has."""
    if source:
        asked, stored = config.model, source.card.model
        projection = stored.projection if projects else None
        kept = {"pre_logits": stored.pre_logits, "projection": projection}
        for name in kept.keys() & asked.model_fields_set:
            if not getattr(asked, name):  # The user has turned this layer off.
                kept[name] = getattr(asked, name)
        return build_model(source, config.model.without_head(**kept))
    if not config.from_scratch:
        raise UserError(
            "Give the model as --init or, to score random weights, add --from_scratch true."
        )
    torch.manual_seed(config.train.seed)
    return new_network(config.model.without_head())


def embed(
    config: Config, source: Source, paths: Sequence[str], output: Path, world: "World | None" = None
) -> None:
    """Write each image's features to `output`. With a `world`, all ranks call it together."""
    samples = open_whole(paths, config.data)
    refuse(samples.problems)
    if is_labelled := has_labels(samples):
        samples, _, _, problems = match_sets(samples, None)
        refuse(problems)
    else:
        log.info("The file will have no labels. %s", samples.label_problems[0])
    refuse(unfit_images(samples))
    model = encoder_of(config, source, projects=True)
    width = model.config.projection or model.num_features
    metadata = _metadata(samples, is_labelled) | {"model": _identity(model, config)}
    model.to(device_of(world))
    until = {} if config.eval.block is None else {"block": config.eval.block}

    def compute(batch: Batch) -> list[Tensor]:
        return [model(batch.images, output="embedding", **until).float()]

    with inference(config, device_of(world)) as precision:
        log.info("Encoding %s images in %s.", f"{len(samples):,}", precision)
        outputs, undecodable = in_order(compute, samples, config, world), dict[int, str]()
        if world and not world.is_first:
            list(outputs)  # This rank computes its share, but only rank 0 receives any.
            return
        with staged(output) as draft, draft.open("wb") as file:
            _write_start(file, samples, width, is_labelled, metadata)
            for indices, (features,), bad in outputs:
                if not features.isfinite().all():
                    raise UserError(
                        f"The features of {source.name} are not finite. Check data.mean and "
                        "data.std, or use an earlier checkpoint."
                    )
                features[[sample - indices[0] for sample in bad]] = math.nan
                undecodable |= bad
                refuse(too_many_undecodable(samples, undecodable) if bad else [])
                file.write(features.numpy().tobytes())
            file.writelines(_keys(samples))
            file.flush()
            os.fsync(file.fileno())
    log_remarks([], [samples.undecodable(sample, why) for sample, why in undecodable.items()])
    rest = f", with NaN for {len(undecodable):,} that can't be decoded" if undecodable else ""
    log.info("Wrote %s x %d features to %s%s.", f"{len(samples):,}", width, output, rest)


def _identity(model: Network, config: Config) -> str:
    settings = config.model.input_size, config.model.pool, config.data.mean, config.data.std
    words = [checksum_of_all(model.state_dict()), str(settings)]
    if config.model.has_pattern:
        words.append(config.model.attention_in_words)
    if (block := config.eval.block) not in (None, -1, config.model.depth - 1):
        words.append(f"block {(block or 0) % config.model.depth}")
    return text_checksum(" ".join(words).encode())


def _metadata(samples: Dataset, is_labelled: bool) -> dict[str, str]:
    runs = groupby(map(samples.file_of, range(len(samples))))
    metadata = {"format": "pt", "embeddings_version": str(_VERSION)}
    metadata["files"] = json.dumps([[name, sum(1 for _ in rows)] for name, rows in runs])
    labels = {"task": samples.task, "class_names": json.dumps(samples.class_names)}
    return metadata | labels if is_labelled else metadata


def _keys(samples: Dataset) -> Iterator[bytes]:
    """Yield the keys as a JSON list. Millions wouldn't fit in the header's limit of 100 MB."""
    for sample in range(len(samples)):
        yield (b"," if sample else b"[") + json.dumps(samples.key(sample)).encode()
    yield b"]"


def _write_start(
    file: IO[bytes], samples: Dataset, width: int, is_labelled: bool, metadata: dict[str, str]
) -> None:
    """Write the header and the labels. safetensors' own writer needs all tensors in memory."""
    count, first = len(samples), samples.targets(np.arange(1))
    labels = "I64" if first.ndim == 1 else "F32", first.itemsize, [count, *first.shape[1:]]
    tensors = {"labels": labels} if is_labelled else {}
    tensors["features"] = "F32", 4, [count, width]
    tensors["keys"] = "U8", 1, [sum(map(len, _keys(samples)))]
    header, end = dict[str, object](__metadata__=metadata), 0
    for name, (dtype, size, shape) in tensors.items():
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for start in range(0, count if is_labelled else 0, _LABELS_AT_A_TIME):
        file.write(
            samples.targets(np.arange(start, min(count, start + _LABELS_AT_A_TIME))).tobytes()
        )


@dataclass(frozen=True)
class Embeddings:
    """A safetensors file of `features` and one of `labels` for each row, from any program."""

    path: Path
    width: int
    labels: Tensor
    class_names: list[str] | None
    model: str | None

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                if int(metadata.get("embeddings_version", _VERSION)) > _VERSION:
                    raise ValueError("it is from a newer vitscale. Upgrade to open it")
                if lacking := {"features", "labels"}.difference(names):
                    raise ValueError(f"it has no {min(lacking)}. Embed labelled data")
                shape, labels = file.get_slice("features").get_shape(), file.get_tensor("labels")
            if labels.ndim != 1 or labels.is_floating_point():
                raise ValueError("it hasn't one class for each sample")
            if len(shape) != 2 or not 0 < len(labels) == shape[0]:
                raise ValueError(f"it has {len(labels):,} labels for features of shape {shape}")
            class_names = parse_json(metadata.get("class_names", "null").encode())
            if not 0 <= labels.min() <= labels.max() < len(class_names or range(MAX_CLASSES)):
                raise ValueError("its labels are out of range")
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            raise UserError(f"Can't score {path}: {error}.") from error
        return cls(path, shape[1], labels.long().clone(), class_names, metadata.get("model"))

    def parts(self, rows: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features and labels. The file is reopened each time, or it would stay resident."""
        for start in range(0, len(self.labels), rows):
            with safe_open(self.path, "pt") as file:
                features = file.get_slice("features")[start : min(start + rows, len(self.labels))]
            yield features.to(device).float(), self.labels[start : start + rows].to(device)
