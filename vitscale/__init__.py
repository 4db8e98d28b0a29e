"""Train Vision Transformers at scale."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitscale.errors import UserError

if TYPE_CHECKING:
    from vitscale.api import embed, evaluate, export, knn, linear_probe, predict, save_model, train
    from vitscale.config import Config
    from vitscale.config.plugins import register
    from vitscale.config.section import Section
    from vitscale.data.dataset import DataSource
    from vitscale.data.device import Batch
    from vitscale.data.draws import RandomKey
    from vitscale.data.views import View
    from vitscale.model import create_model
    from vitscale.objectives.base import Head, Objective, Scores
    from vitscale.optim.base import Optimizer, TensorShard, Treatment, Update
    from vitscale.testing import check_plugin
    from vitscale.training.sinks.base import Sink
    from vitscale.weights.formats import Converted, WeightFormat, make_card
    from vitscale.weights.loading import load_model
    from vitscale.weights.sources import Source

__version__ = "0.2.0"
__all__ = [
    "Batch",
    "Config",
    "Converted",
    "DataSource",
    "Head",
    "Objective",
    "Optimizer",
    "RandomKey",
    "Scores",
    "Section",
    "Sink",
    "Source",
    "TensorShard",
    "Treatment",
    "Update",
    "UserError",
    "View",
    "WeightFormat",
    "check_plugin",
    "create_model",
    "embed",
    "evaluate",
    "export",
    "knn",
    "linear_probe",
    "load_model",
    "make_card",
    "predict",
    "register",
    "save_model",
    "train",
]

# Imported on first use, so that the command line answers without loading torch.
_LAZY = {
    "api": ("embed", "evaluate", "export", "knn", "linear_probe", "predict", "save_model", "train"),
    "config": ("Config",),
    "config.plugins": ("register",),
    "config.section": ("Section",),
    "data.dataset": ("DataSource",),
    "data.device": ("Batch",),
    "data.draws": ("RandomKey",),
    "data.views": ("View",),
    "model": ("create_model",),
    "objectives.base": ("Head", "Objective", "Scores"),
    "optim.base": ("Optimizer", "TensorShard", "Treatment", "Update"),
    "testing": ("check_plugin",),
    "training.sinks.base": ("Sink",),
    "weights.formats": ("Converted", "WeightFormat", "make_card"),
    "weights.loading": ("load_model",),
    "weights.sources": ("Source",),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"vitscale.{module}"), name)
    raise AttributeError(f"module 'vitscale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
