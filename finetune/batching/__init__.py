"""(seed, step) -> rows -> prefix trees -> micro-batches. Pure numpy: no torch and no process group."""
