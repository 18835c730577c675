"""A training run: resolving a recipe, the loop, the run's folder, and the Trainer."""
