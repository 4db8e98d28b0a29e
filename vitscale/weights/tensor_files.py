"""Our safetensors files: a checkpoint's parts, with checksums, and a model folder."""

import errno
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vitscale.errors import UserError, storage_failure
from vitscale.files import make_durable, staged, write_text
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Checkpoint, DamagedCheckpoint, Stored


def write_tensor_file(
    path: Path, tensors: dict[str, Tensor], about: dict[str, str] | None = None
) -> None:
    """It copies nothing and releases the GIL, so it can run beside training. Raises OSError."""
    try:
        save_file(tensors, path, metadata={"format": "pt", **(about or {})})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
    make_durable(path)


# A checkpoint's tensors: whole, in fp32, by kind and parameter name, each with a checksum.


def write_tensors(path: Path, tensors: dict[str, dict[str, Tensor]]) -> dict[str, Stored]:
    """Write tensors, given by kind and then name, into one file. Raises OSError."""
    by_key = {f"{kind}/{name}": t for kind, named in tensors.items() for name, t in named.items()}
    if by_key:
        write_tensor_file(path, by_key)
    return {key: Stored(file=path.name, crc32=_checksum(t)) for key, t in by_key.items()}


def stored_kinds(checkpoint: Checkpoint, name: str) -> set[str]:
    """Those that the parameter `name` must have."""
    kinds = checkpoint.kinds | {"weights"}
    return kinds & {"weights", "ema"} if name in checkpoint.header.frozen else kinds


def read_mapped(checkpoint: Checkpoint, kind: str, name: str) -> Tensor:
    """A tensor mapped from its file, so that only the part that is used is read."""
    key = f"{kind}/{name}"
    stored = checkpoint.header.tensors.get(key)
    if stored is None:
        raise DamagedCheckpoint(checkpoint.path, f"it lacks {key}")
    path = checkpoint.path / stored.file
    try:
        # Opened first, because safetensors reports every failure to open as a missing file.
        with path.open("rb"), safe_open(path, "pt") as file:
            return file.get_tensor(key)
    except (FileNotFoundError, SafetensorError) as error:
        raise DamagedCheckpoint(
            checkpoint.path, f"{stored.file} can't be read ({error})"
        ) from error


def read_checked(checkpoint: Checkpoint, kind: str, name: str) -> Tensor:
    tensor, key = read_mapped(checkpoint, kind, name), f"{kind}/{name}"
    stored = checkpoint.header.tensors[key]
    if _checksum(tensor) != stored.crc32:
        raise DamagedCheckpoint(checkpoint.path, f"{key} in {stored.file} fails its checksum")
    return tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


# A finished model: its weights in safetensors, beside its card.

WEIGHTS = "model.safetensors"
CARD = "vitscale.json"


def write_model(folder: Path, weights: dict[str, Tensor], card: ModelCard) -> None:
    try:
        folder.mkdir(exist_ok=True)
        write_text(folder / CARD, card.model_dump_json(indent=2))
        with staged(folder / WEIGHTS) as draft:
            write_tensor_file(draft, weights)
    except OSError as error:
        raise storage_failure(f"Can't write the model to {folder}", error) from error


def read_card(folder: Path) -> ModelCard:
    with _reading(folder):
        return ModelCard.model_validate_json((folder / CARD).read_bytes())


def read_weights(folder: Path) -> dict[str, Tensor]:
    with _reading(folder):
        return load_file(folder / WEIGHTS)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValidationError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged, or from a newer vitscale: {error}") from error
