"""Train Vision Transformers at scale."""

import lazy_loader

__version__ = "0.2.0"

# __init__.pyi lists the public names. Each is imported on first use, so --help needs no torch.
_lazily, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "Treatment":
        raise ImportError("vitscale.Treatment is called ParamOptions. See CHANGELOG.md.")
    return _lazily(name)
