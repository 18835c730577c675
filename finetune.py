"""The entry for `torchrun finetune.py --recipe NAME`. On import, the package of the same name wins."""

import sys

from finetune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
