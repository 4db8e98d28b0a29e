"""The formats that weights are stored in."""

from vitscale.weights.model_folder import load_model

__all__ = ["load_model"]
