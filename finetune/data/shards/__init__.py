"""MDS shards: their format, their index, and the datasets of a run."""
