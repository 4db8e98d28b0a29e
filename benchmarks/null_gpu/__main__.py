"""Run a command on the null GPU: python -m benchmarks.null_gpu --ranks 64 vitscale pretrain ..."""

import argparse
import os

from . import environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, default=1, help="The process is rank 0 of so many.")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("Give the command to run.")
os.execvpe(options.command[0], options.command, os.environ | environment(options.ranks))
