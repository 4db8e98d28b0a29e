"""`vitscale finetune` as a script, for the deepspeed launcher, torchrun and srun."""

import sys

from vitscale.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
