"""From a recipe to a run that is ready: where it starts, what identifies it, its checks, and its weights."""
