"""This package reads and writes MDS shards, and makes a run's datasets from them.

`mds.py` has the format, `listing.py` finds a folder's shards, and `reader.py` gives their rows. `index.py` scans those
rows once, and `mixture.py` puts shards and index together as a `Dataset`.
"""
