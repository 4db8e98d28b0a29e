"""The only importer of DeepSpeed: its config, stepping, and the state that it shards."""

import os
import warnings

import torch

# Named before DeepSpeed is imported, or every rank prints a warning about its guess.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

# DeepSpeed calls collectives that torch is renaming. A user can do nothing about it.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
