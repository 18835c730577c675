"""Attention over a stream of prefix trees: blocks on a device, the kernels that run them, and their self-check."""
