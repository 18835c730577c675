# Learning rate x batch, with eight claims of a book together in each step.
recipe: bookclaim-fast.yaml
output_dir: sweeps/bookclaim
overrides:
  tokenized_mds_validation: data/bookclaim/validation
  eval_steps: 100
  max_eval_rows: 256
grid:
  learning_rate: [1e-6, 3e-6, 1e-5]
  global_batch_size: [16, 32]
