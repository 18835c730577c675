"""Checkpoints: their format and storage, saving, resuming, and the exported model."""
