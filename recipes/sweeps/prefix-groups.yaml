# Does grouping a book's claims cost quality at your scale? The same examples and steps, at very different compute.
recipe: bookclaim-fast.yaml
output_dir: sweeps/prefix-groups
overrides:
  tokenized_mds_validation: data/bookclaim/validation
  eval_steps: 100
  max_eval_rows: 256
grid:
  prefix_group_size: [1, 4, 16]
