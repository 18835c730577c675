"""Models on disk: opening one by any name, its config, adapter and weights, its checkpoints, and its export."""
