"""A run's assembly, the Trainer, and what one step does."""
