"""What the ranks' server imports and warms up, so that no rank has to."""

import gc
from contextlib import suppress
from importlib import import_module

import pytest  # noqa: F401
import timm  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
from PIL import Image
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

import vitscale.api
import vitscale.training.loop  # noqa: F401
from vitscale.config import load_config
from vitscale.planning.trace import run_flops

# DeepSpeed imports these only as a run starts. The engine must have been imported first.
for name in "comm.mori", "module_inject.auto_ep_layer", "runtime.zero.muon.muon_optimizer":
    with suppress(ModuleNotFoundError):  # They differ between its versions.
        import_module(f"deepspeed.{name}")
# The operations of the tests' usual model, whose results on fake tensors are cached.
sizes = {"image_size": 16, "patch_size": 4, "depth": 2, "width": 20, "heads": 2, "num_classes": 7}
for extra in {}, {"drop_path": 0.4, "layer_scale": 0.5, "patch_dropout": 0.25}:
    run_flops(load_config([], {f"model.{name}": value for name, value in (sizes | extra).items()}))
Image.init()
# Otherwise a rank's first full collection would walk and copy all of these objects.
gc.freeze()
gc.unfreeze = lambda: None  # A loader calls it once it has started its workers.
