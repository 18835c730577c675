"""The engine does the arithmetic of a step on one rank: attention, layers, parallelism, decoding and memory plans."""
