"""Run folders and what acts on them: snapshots, schedulers, sweeps and reports. Never imports torch."""
