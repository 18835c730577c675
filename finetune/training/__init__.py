"""Assembly, the Trainer, checkpoints, export and evaluation."""
