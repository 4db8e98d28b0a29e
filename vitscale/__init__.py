"""Train Vision Transformers at scale."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitscale.errors import UserError

if TYPE_CHECKING:
    from vitscale.model import create_model
    from vitscale.weights.loading import load_model

__version__ = "0.1.0"
__all__ = ["UserError", "create_model", "load_model"]

# Imported on first use, so that the command line answers without loading torch.
_LAZY = {"create_model": "vitscale.model", "load_model": "vitscale.weights.loading"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'vitscale' has no attribute {name!r}")
