"""Python imports this as it starts, so the fakes reach a rank under any launcher."""

import os

from null_gpu import fakes

fakes.install(int(os.environ["NULL_GPU_RANKS"]))
