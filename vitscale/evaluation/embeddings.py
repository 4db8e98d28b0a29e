"""Features in a safetensors file, which is written and read a few rows at a time."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitscale.config import Config
from vitscale.credentials import redact_address
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text
from vitscale.data.labels.captions import captions_in
from vitscale.data.labels.classes import MAX_CLASSES
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.vetting import too_many_undecodable, unfit_images
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError
from vitscale.evaluation.inference import device_of, in_order, inference
from vitscale.evaluation.predicting import has_labels, open_whole
from vitscale.evaluation.prompts import TEXTS_AT_A_TIME
from vitscale.model import Network, new_network
from vitscale.model.text import TEXT_PREFIX
from vitscale.runtime.progress import Progress
from vitscale.store.atomic import staged
from vitscale.store.json_files import parse_json, text_checksum
from vitscale.weights.loading import build_model, build_pair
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
    embed_set(config, source, open_whole(paths, config.data), output, world)


def embed_set(
    config: Config, source: Source, samples: Dataset, output: Path, world: "World | None" = None
) -> None:
    refuse(samples.problems)
    if is_labelled := has_labels(samples):
        samples, _, _, problems = match_sets(samples, None)
        refuse(problems)
    else:
        cause = str(samples.label_problems[0]).partition(". ")[0].removesuffix(".")
        log.info("The file will have no labels, since %s.", cause)
    refuse(unfit_images(samples))
    model = encoder_of(config, source, projects=True)
    width, count = model.config.embedding_size, len(samples)
    metadata = _metadata(map(samples.file_of, range(count)), identity_of(model, config))
    if is_labelled:
        metadata |= {"task": samples.task, "class_names": json.dumps(samples.class_names)}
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
        with staged(output) as draft, draft.open("wb") as file, Progress("image") as progress:
            keys = partial(_keys, samples.key, count)
            _write_start(
                file, count, width, keys, metadata, samples.targets if is_labelled else None
            )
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
                if not indices[0]:  # The loader has forked by now, which must precede a bar.
                    progress.begin(0, count, "Encoding")
                progress.advance(indices[-1] + 1)
            file.writelines(keys())
            file.flush()
            os.fsync(file.fileno())
    log_remarks([], [samples.undecodable(sample, why) for sample, why in undecodable.items()])
    rest = f", with NaN for {len(undecodable):,} that can't be decoded" if undecodable else ""
    place = output.name if output.parent.name.endswith(".partial") else output
    log.info("Wrote %s x %d features to %s%s.", f"{len(samples):,}", width, place, rest)


def embed_texts(
    config: Config, source: Source, paths: Sequence[str], output: Path, world: "World | None" = None
) -> None:
    """Write the embedding of each line that isn't empty. The lines are the file's keys."""
    if world and not world.is_first:
        return
    by_file = [(file, _lines_of(SetSpec.of(config.data).locate(file))) for file in paths]
    texts = [text for _, lines in by_file for text in lines]
    model, device = build_pair(source, config), device_of(world)
    files = (redact_address(file) for file, lines in by_file for _ in lines)
    metadata, embed = _metadata(files, identity_of(model, config)), model.text.to(device)
    with inference(config, device), staged(output) as draft, draft.open("wb") as file:
        keys = partial(_keys, texts.__getitem__, len(texts))
        _write_start(file, len(texts), model.config.embedding_size, keys, metadata)
        for start in range(0, len(texts), TEXTS_AT_A_TIME):
            tokens = model.text.tokenize(texts[start : start + TEXTS_AT_A_TIME])
            file.write(embed(tokens.to(device)).float().cpu().numpy().tobytes())
        file.writelines(keys())
        file.flush()
        os.fsync(file.fileno())
    log.info("Wrote the embeddings of %s texts to %s.", f"{len(texts):,}", output)


def _lines_of(path: StoragePath) -> list[str]:
    if not (lines := captions_in(as_text(path, path.content()).split("\n"))):
        raise UserError(f"{path} has no text. Give one on each line.")
    return lines


def identity_of(model: Network, config: Config) -> str:
    """Return a checksum of all that decides an image's embedding."""
    settings = config.model.input_size, config.model.pool, config.data.mean, config.data.std
    weights = {n: t for n, t in model.state_dict().items() if not n.startswith(TEXT_PREFIX)}
    words = [checksum_of_all(weights), str(settings)]
    if config.model.has_pattern:
        words.append(config.model.attention_in_words)
    if (block := config.eval.block) not in (None, -1, config.model.depth - 1):
        words.append(f"block {(block or 0) % config.model.depth}")
    return text_checksum(" ".join(words).encode())


def _metadata(file_of_each_row: Iterable[str], model: str) -> dict[str, str]:
    files = [[name, sum(1 for _ in rows)] for name, rows in groupby(file_of_each_row)]
    return {
        "format": "pt",
        "embeddings_version": str(_VERSION),
        "files": json.dumps(files),
        "model": model,
    }


def _keys(key_of: Callable[[int], str], count: int) -> Iterator[bytes]:
    """Yield the keys as a JSON list. Millions wouldn't fit in the header's limit of 100 MB."""
    for row in range(count):
        yield (b"," if row else b"[") + json.dumps(key_of(row)).encode()
    yield b"]"


def _write_start(
    file: IO[bytes],
    count: int,
    width: int,
    keys: Callable[[], Iterator[bytes]],
    metadata: dict[str, str],
    labels_of: Callable[[np.ndarray], np.ndarray] | None = None,
) -> None:
    """Write the header and the labels. safetensors' own writer needs all tensors in memory."""
    tensors = {}
    if labels_of:
        first = labels_of(np.arange(1))
        kind = "I64" if first.ndim == 1 else "F32"
        tensors["labels"] = kind, first.itemsize, [count, *first.shape[1:]]
    tensors["features"] = "F32", 4, [count, width]
    tensors["keys"] = "U8", 1, [sum(map(len, keys()))]
    header, end = dict[str, object](__metadata__=metadata), 0
    for name, (dtype, size, shape) in tensors.items():
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    if labels_of:
        for start in range(0, count, _LABELS_AT_A_TIME):
            file.write(labels_of(np.arange(start, min(count, start + _LABELS_AT_A_TIME))).tobytes())


@dataclass(frozen=True)
class Embeddings:
    """A safetensors file of `features` and one of `labels` for each row, from any program."""

    path: Path
    width: int
    labels: Tensor
    class_names: list[str] | None
    model: str | None

    @classmethod
    def open(cls, path: Path, needs_labels: bool = True) -> Self:
        """Open the file. Unless it `needs_labels`, each row's label is its own number."""
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                if int(metadata.get("embeddings_version", _VERSION)) > _VERSION:
                    raise ValueError("it is from a newer vitscale. Upgrade to open it")
                if lacking := {"features", "labels" if needs_labels else "keys"} - {*names}:
                    fix = "Embed labelled data" if needs_labels else "Make it with `vitscale embed`"
                    raise ValueError(f"it has no {min(lacking)}. {fix}")
                shape = file.get_slice("features").get_shape()
                labels = file.get_tensor("labels") if needs_labels else torch.arange(shape[0])
            if labels.ndim != 1 or labels.is_floating_point():
                raise ValueError("it hasn't one class for each sample")
            if len(shape) != 2 or not 0 < len(labels) == shape[0]:
                raise ValueError(f"it has {len(labels):,} labels for features of shape {shape}")
            class_names = parse_json(metadata.get("class_names", "null").encode())
            classes = len(class_names or range(MAX_CLASSES))
            if needs_labels and not 0 <= labels.min() <= labels.max() < classes:
                raise ValueError("its labels are out of range")
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            verb = "score" if needs_labels else "use"
            raise UserError(f"Can't {verb} {path}: {error}.") from error
        return cls(path, shape[1], labels.long().clone(), class_names, metadata.get("model"))

    @property
    def label_names(self) -> list[str]:
        """The classes' names, or else their numbers."""
        return self.class_names or list(map(str, range(int(self.labels.max()) + 1)))

    def names(self) -> tuple[list[str], list[str]]:
        """Return each row's key, and the folder or shard that it came from."""
        try:
            with safe_open(self.path, "np") as file:
                keys = json.loads(file.get_tensor("keys").tobytes())
                places = (file.metadata() or {}).get("files")
                runs = parse_json(places.encode()) if places else [("", len(keys))]
            if not len(keys) == sum(count for _, count in runs) == len(self.labels):
                raise ValueError("it hasn't a key for each row")
            return list(map(str, keys)), [name for name, count in runs for _ in range(count)]
        except (SafetensorError, ValueError, TypeError, LookupError) as error:
            raise UserError(f"Can't read the names in {self.path}: {error}.") from error

    def parts(self, rows: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features and labels. The file is reopened each time, or it would stay resident."""
        for start in range(0, len(self.labels), rows):
            with safe_open(self.path, "pt") as file:
                features = file.get_slice("features")[start : min(start + rows, len(self.labels))]
            yield features.to(device).float(), self.labels[start : start + rows].to(device)

    def decoded_parts(self, rows: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Do the same, without the rows of images that couldn't be decoded."""
        for features, labels in self.parts(rows, device):
            if (kept := features.sum(dim=1).isfinite()).any():
                yield (features, labels) if kept.all() else (features[kept], labels[kept])


def decoded_rows(
    files: Sequence[Embeddings], rows: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield features with their rows' numbers, which run on from one file to the next."""
    start = 0
    for file in files:
        numbered = replace(file, labels=torch.arange(start, start := start + len(file.labels)))
        parts = numbered.decoded_parts(rows, device)
        if not (first := next(parts, None)):
            raise UserError(f"{file.path} has no finite features.")
        yield from chain([first], parts)


def require_one_model(files: Sequence[Embeddings]) -> None:
    """Raise unless the files' features can be compared."""
    for first, second in pairwise(files):
        if first.width != second.width:
            raise UserError(
                f"{first.path} has {first.width} features and {second.path} has {second.width}. "
                "Embed both with one model."
            )
        if first.model and second.model and first.model != second.model:
            raise UserError(
                f"{first.path} and {second.path} are of different models, image sizes or "
                "normalisations, or from different blocks, so their features can't be compared. "
                "Embed both with one model."
            )
