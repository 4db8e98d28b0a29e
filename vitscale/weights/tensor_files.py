"""Read and write checksummed safetensors files: a checkpoint's parts, and a model folder."""

import errno
import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vitscale.errors import Damaged, storage_failure
from vitscale.store.access import set_mode
from vitscale.store.atomic import make_durable, remove_abandoned_drafts, staged, staged_folder
from vitscale.store.json_files import text_checksum
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import (
    BUFFER,
    HEADER,
    SHARED,
    Checkpoint,
    DamagedCheckpoint,
    Stored,
)


def write_tensor_file(
    path: Path, tensors: dict[str, Tensor], about: dict[str, str] | None = None
) -> None:
    """Write a safetensors file durably, or raise OSError.

    This copies nothing and releases the GIL, so it can run beside training.
    """
    path.touch()
    mode = path.stat().st_mode  # safetensors would let only the owner read.
    try:
        save_file(tensors, path, metadata={"format": "pt", **(about or {})})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number)) from error
    set_mode(path, stat.S_IMODE(mode))
    make_durable(path)


_LARGEST_WEIGHT = 1e19  # The square of a larger value overflows fp32.


def not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that hold a NaN, or a value that would overflow a norm."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor.numel()}
    return [
        n for n, a in arrays.items() if not -_LARGEST_WEIGHT < a.min() <= a.max() < _LARGEST_WEIGHT
    ]


# A checkpoint's tensors: whole, in fp32, by kind and parameter name, each with a checksum.


def write_tensors(path: Path, tensors: dict[str, dict[str, Tensor]]) -> dict[str, Stored]:
    """Write tensors, given by kind and then name, into one file. Raises OSError."""
    by_key = {f"{kind}/{name}": t for kind, named in tensors.items() for name, t in named.items()}
    if by_key:
        write_tensor_file(path, by_key)
    return {
        key: Stored(
            file=path.name,
            crc32=_checksum(tensor),
            dtype=_dtype(tensor),
            shape=tuple(tensor.shape) if key.startswith(f"{BUFFER}/") else None,
        )
        for key, tensor in by_key.items()
    }


def write_frozen(checkpoints: Path, tensors: dict[str, Tensor]) -> dict[str, Stored]:
    """Write the weights that all of a run's checkpoints share. Raises OSError."""
    checkpoints.mkdir(exist_ok=True)
    remove_abandoned_drafts(checkpoints, name := Path(SHARED).name)
    with staged(checkpoints / name) as draft:
        written = write_tensors(draft, {"weights": tensors})
    return {key: stored.model_copy(update={"file": SHARED}) for key, stored in written.items()}


def stored_kinds(checkpoint: Checkpoint, name: str) -> set[str]:
    """Return the kinds of tensor, such as weights or exp_avg, that a parameter must have."""
    kinds = {"weights"} | (set() if f"weights/{name}" in checkpoint.shared else checkpoint.kinds)
    return kinds & {"weights", "ema"} if name in checkpoint.header.frozen else kinds


def read_mapped(checkpoint: Checkpoint, kind: str, name: str) -> Tensor:
    """Map a tensor from its file, so that only the part that is used is read."""
    key = f"{kind}/{name}"
    stored = checkpoint.header.tensors.get(key)
    if stored is None:
        raise DamagedCheckpoint(checkpoint.path, f"{HEADER} lacks {key}")
    with _part(checkpoint, stored.file) as file:
        tensor = file.get_tensor(key)
    shape = checkpoint.header.shapes.get(name) if stored.shape is None else stored.shape
    if (_dtype(tensor), tensor.shape) != (stored.dtype, shape):
        raise DamagedCheckpoint(
            checkpoint.path, f"{key} in {stored.file} has another type or shape than in {HEADER}"
        )
    return tensor


def check_listed(checkpoint: Checkpoint, part: Path) -> None:
    """Refuse a file with tensors that the header doesn't list, since they would start afresh."""
    with _part(checkpoint, part.name) as file:
        if unlisted := set(file.keys()) - checkpoint.header.tensors.keys():
            raise DamagedCheckpoint(
                checkpoint.path, f"{part.name} has {min(unlisted)}, which {HEADER} lacks"
            )


@contextmanager
def _part(checkpoint: Checkpoint, name: str) -> Iterator[Any]:
    path = checkpoint.path / name
    try:
        if name not in checkpoint.open_parts:
            # Open it first, because safetensors reports every failure to open as a missing file.
            with path.open("rb"):
                checkpoint.open_parts[name] = safe_open(path, "pt")
        yield checkpoint.open_parts[name]
    except (FileNotFoundError, SafetensorError) as error:
        what = f"{name}, which has the run's frozen weights," if name == SHARED else name
        raise DamagedCheckpoint(checkpoint.path, f"{what} can't be read ({error})") from error


def read_checked(checkpoint: Checkpoint, kind: str, name: str) -> Tensor:
    """Read a whole tensor, and verify its checksum."""
    tensor, key = read_mapped(checkpoint, kind, name), f"{kind}/{name}"
    stored = checkpoint.header.tensors[key]
    if _checksum(tensor) != stored.crc32:
        raise DamagedCheckpoint(checkpoint.path, f"{key} in {stored.file} fails its checksum")
    return tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


# A finished model: its weights in safetensors, beside its card.

WEIGHTS = "model.safetensors"
CARD = "vitscale.json"
_TERMS = "lora.safetensors"  # The weights have these merged in already.


def write_model(
    folder: Path,
    weights: dict[str, Tensor],
    card: ModelCard,
    overwrite: bool = False,
    terms: dict[str, Tensor] | None = None,
) -> None:
    """Write a model folder. It appears once it is whole."""
    card = card.model_copy(update={"weights_checksum": checksum_of_all(weights)})
    if card.lora:
        card.lora = card.lora.model_copy(update={"checksum": checksum_of_all(terms or {})})
    try:
        with staged_folder(folder, overwrite) as draft:
            if terms:
                write_tensor_file(draft / _TERMS, terms)
            write_tensor_file(draft / WEIGHTS, weights)
            card.write(draft / CARD)
            if card.tokenizer:
                card.tokenizer.store_in(draft)
    except OSError as error:
        raise storage_failure(f"Can't write the model to {folder}", error) from error


def read_card(folder: Path) -> ModelCard:
    return ModelCard.read(folder / CARD).with_tokenizer_in(folder)


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Read a model folder's weights, and verify them against its card."""
    return _read_verified(folder / WEIGHTS, read_card(folder).weights_checksum)


def read_terms(folder: Path) -> dict[str, Tensor]:
    """Read the low-rank terms that a LoRA run's model folder has beside its weights."""
    lora = read_card(folder).lora
    return _read_verified(folder / _TERMS, lora.checksum) if lora else {}


def _read_verified(path: Path, expected: str | None) -> dict[str, Tensor]:
    fix = "Restore it, or run its training's command again."
    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise Damaged(f"{path} is damaged: {error}. {fix}") from error
    if expected and expected != checksum_of_all(weights):
        raise Damaged(
            f"{path} is damaged: it fails its checksum. {fix} To change weights on purpose, save "
            "them with vitscale.save_model."
        )
    return weights


def checksum_of_all(weights: Mapping[str, Tensor]) -> str:
    lines = (f"{n} {_dtype(t)} {list(t.shape)} {_checksum(t)}" for n, t in weights.items())
    return text_checksum("\n".join(sorted(lines)).encode())
