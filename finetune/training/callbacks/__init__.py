"""What watches a run: the progress display, the profiler and wandb."""
