"""`vitscale submit` as a script."""

import sys

from vitscale.cli import main

if __name__ == "__main__":
    main(["submit", *sys.argv[1:]])
