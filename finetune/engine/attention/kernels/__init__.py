"""The kernels are the one place where devices compute differently.

A new attention kernel needs a `Kernel` in this package, an entry in `KERNELS` in `attention/choice.py`, and its name
among the choices of the recipe's `attention_kernel`. docs/architecture.md lists what the tests and estimates need.
"""
