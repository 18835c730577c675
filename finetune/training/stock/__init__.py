"""All that depends on the stock Trainer: its methods, its arguments, and the optimizers that it lets users bring."""
