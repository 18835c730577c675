"""Starting runs: torchrun, schedulers, job scripts and sweeps, and the doctor's checks."""
