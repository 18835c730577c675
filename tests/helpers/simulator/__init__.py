"""A simulated GPU that computes on the CPU. docs/architecture.md says what it can and cannot see.

`device.cpp` and `device.py` are the device, and `operators.py` has the operators that only CUDA has. Installing the
device changes the whole process, so tests do that only in ranks. Importing this package installs nothing.
"""

import os
from pathlib import Path

GENERATION_VARIABLE = "SIMULATED_GPU"  # Its value is the card's major compute capability: 8 for an A100, 9 for an H100.


def install():
    """Make the simulated GPU torch's accelerator in this process."""
    from simulator import device, operators

    if not device.is_installed():
        device.install(generation=int(os.environ[GENERATION_VARIABLE]))
        operators.register()


def environment(folder, generation=8):
    """Return the environment in which `import torch` installs the device, in any process and in its children.

    torch loads each `torch.backends` entry point that it finds, so this writes one into `folder`.
    """
    metadata = Path(folder) / "simulator-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: simulator\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nsim = simulator:install\n")
    paths = [str(folder), str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
    own = {GENERATION_VARIABLE: str(generation), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return os.environ | own
