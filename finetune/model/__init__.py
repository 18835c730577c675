"""Hugging Face models run over a stream of prefix trees: loading, attention, recomputation, loss and costs."""
