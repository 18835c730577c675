"""Sampling from the stock model, with a book read once for all of its prompts."""
