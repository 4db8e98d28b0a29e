"""Run a command on the null GPU: python -m benchmarks.null_gpu --ranks 64 vitscale pretrain ..."""

import argparse
import os

from . import environment

parser = argparse.ArgumentParser(description=__doc__)
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--ranks", type=int, default=1, help="The process is rank 0 of so many.")
mode.add_argument("--compute", action="store_true", help="Compute values, and fail on a race.")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("Give the command to run.")
ranks = None if options.compute else options.ranks
os.execvpe(options.command[0], options.command, os.environ | environment(ranks))
