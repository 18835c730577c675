"""This package turns a user's files into packed rows of tokens, and reads those rows back for a run.

`files/` reads records, and `records/` turns each record into tokens and masks. `pack.py` packs those into rows and
writes them as MDS shards. `shards/` reads and indexes the shards, and `steps.py` orders their rows into steps.
"""
