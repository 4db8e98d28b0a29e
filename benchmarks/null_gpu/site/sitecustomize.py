"""Python imports this as it starts, so the null GPU reaches a rank under any launcher."""

import os

from null_gpu import fakes

if ranks := os.environ["NULL_GPU_RANKS"]:
    fakes.install(int(ranks))
else:
    fakes.install_computing()
