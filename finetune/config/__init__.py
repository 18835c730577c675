"""The recipe's schema, its files, and how it falls on a number of ranks."""
