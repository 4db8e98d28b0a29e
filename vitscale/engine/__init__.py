"""The only importer of DeepSpeed: its config, stepping, and the state that it shards."""

import os
import warnings

import torch

# DeepSpeed calls collectives that torch is renaming. A user can do nothing about it.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

if "DS_ACCELERATOR" not in os.environ:
    # Set it for the import, or every rank prints a warning about DeepSpeed's guess. Then unset it,
    # or a job that is submitted from a login node would inherit "cpu".
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
    import deepspeed  # noqa: F401

    del os.environ["DS_ACCELERATOR"]
