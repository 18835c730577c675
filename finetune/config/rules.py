"""Which release's rules a run goes on under. A checkpoint stores only its step, so what decides the steps must stay."""

# Prefix groups are found from the tokens alone, and count an opening that all documents have.
FIRST_RULES = 1
# A model is known by a sample of its weights, and a script not at all. Only four columns of the shards are read. A
# mixture shares out rows, and never the loss. A scaled rope implies no lengths. `all-linear` gives way to any name.
# Weights are cast to the nearest bf16 while the model computes.
SECOND_RULES = 2
RULES = 3  # those of a new run
