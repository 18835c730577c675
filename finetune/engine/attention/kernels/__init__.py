"""The one place where devices compute differently.

A kernel is one file here, and one entry in `attention/choice.py`.
"""
