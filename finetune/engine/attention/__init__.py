"""This package mixes the tokens of a stream of prefix trees, by softmax attention or by a recurrence.

A layer calls a mixer (`mixer.py`). The mixer runs planned blocks of tokens (`blocks.py`) through a kernel (`kernels/`).
`choice.py` picks that kernel, which must first pass a self-check on the real device (`selfcheck.py`).
"""
