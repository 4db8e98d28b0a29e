"""`vitscale embed` as a script, for the deepspeed launcher, torchrun and srun."""

import sys

from vitscale.cli import main

if __name__ == "__main__":
    main(["embed", *sys.argv[1:]])
