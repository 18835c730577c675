"""The plan of a step: which rows it holds, and how their tokens go through the model.

`order` chooses the rows from the seed and the step. `trees` finds the prefixes that their documents share, and
`balance` deals the trees into micro-batches. `chunks` divides a micro-batch that is too large, and `microbatch` builds
one rank's part of it. `step` joins these. The package is pure numpy, with no torch and no process group.
"""
