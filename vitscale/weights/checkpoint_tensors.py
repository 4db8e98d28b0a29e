"""A checkpoint's tensors: whole, in fp32, by kind and parameter name, each with a checksum."""

import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitscale.weights.checkpoint import Checkpoint, DamagedCheckpoint, Stored
from vitscale.weights.tensor_file import write_tensor_file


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
    return zlib.crc32(tensor.numpy().data)
