"""Run any command on two simulated GPUs.

PYTHONPATH=tests/helpers python -m simulator torchrun --nproc-per-node 2 finetune.py --recipe bookclaim.yaml
"""

import subprocess
import sys
import tempfile

from simulator import environment

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=environment(folder)).returncode)
