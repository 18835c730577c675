"""This package applies parallelism to a plain model from outside. Start reading at `apply.py`.

`mesh.py` arranges the ranks. `ulysses.py` and `ring.py` divide a sequence among ranks, and `backend.py` builds the
mixers that use them. `tensor.py` and `experts.py` split a layer's weights, and `fsdp.py` shards all weights.
"""
