"""This package starts runs with torchrun, schedulers, job scripts and sweeps. It also has the doctor's checks."""
