"""This package resolves a recipe into a run, and has the training loop, the run's folder and the Trainer."""
