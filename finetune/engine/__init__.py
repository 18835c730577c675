"""The arithmetic of a step on one rank: attention, layers, parallelism, decoding, and the fit to memory."""
