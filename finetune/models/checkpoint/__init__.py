"""Checkpoint folders: their manifest, their tensor files, and how the ranks write one together."""
