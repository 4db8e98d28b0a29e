"""Other libraries' files, read without running anything in them."""

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vitscale.errors import UserError
from vitscale.weights.source import Tensors

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def find_weights(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Can't read {path}: {error}") from error


def parts_of(index: Path) -> list[str]:
    """The files of a checkpoint that is saved in parts. They must lie beside its index."""
    return sorted({Path(part).name for part in (read_json(index) or {})["weight_map"].values()})


def read_tensors(file: Path) -> Tensors:
    if file.name.endswith(".index.json"):
        parts = (read_tensors(file.with_name(part)) for part in parts_of(file))
        return {name: tensor for part in parts for name, tensor in part.items()}
    try:
        content = load_file(file) if file.suffix.lower() == ".safetensors" else _unpickle(file)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} is no weights file, or holds more than tensors, which could run code. "
            "Save its state dict alone, with safetensors."
        ) from error
    except Exception as error:  # torch.load fails in a new way for each kind of damage
        raise UserError(f"Can't read the weights in {file}: {error}") from error
    for key in "state_dict", "model":  # where training scripts put it
        content = content.get(key, content) if isinstance(content, dict) else content
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise UserError(f"{file} holds no state dict.")
    return {n.removeprefix("module.").replace("_orig_mod.", ""): t for n, t in content.items()}


def _unpickle(file: Path) -> Any:
    with torch.serialization.safe_globals([argparse.Namespace]):  # timm's and DeiT's flags
        return torch.load(file, map_location="cpu", weights_only=True)
