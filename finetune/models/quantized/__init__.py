"""Quantized weights: their formats, how files store them, and how a layer holds them while an adapter trains."""
