"""Ranks, and the parallelism that is applied to a plain model from outside."""
