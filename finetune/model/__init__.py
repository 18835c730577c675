"""A Hugging Face model run over a stream of prefix trees: config, weights, layers, recomputation and head."""
