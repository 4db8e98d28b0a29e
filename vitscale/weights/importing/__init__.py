"""Weights from timm, transformers and Google. What can't be represented exactly is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vitscale.errors import UserError
from vitscale.weights.importing import from_npz, from_timm, from_transformers
from vitscale.weights.importing.files import CONFIG, find_weights, read_json, read_tensors
from vitscale.weights.source import Source


def import_weights(name: str, path: Path, hints: Mapping[str, Any]) -> Source:
    file = find_weights(path) if path.is_dir() else path
    if file is None:
        raise UserError(
            f"No model at {name}. Give a run folder, a checkpoint, a model's folder, a weights "
            "file or a Hugging Face id."
        )
    try:
        if file.suffix.lower() == ".npz":
            return from_npz.open_npz(name, file)
        config = read_json(file.with_name(CONFIG)) or {}
        if "architecture" in config:  # transformers' wrapper of timm has it too
            return from_timm.open_described(name, config, file)
        if "model_type" in config:
            return from_transformers.open_folder(name, config, file)
        return from_timm.open_bare(name, read_tensors(file), hints)
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"Can't make sense of {name}: {error!r}") from error
