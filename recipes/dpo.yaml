# Pairs of a chosen and a rejected answer, on one node of 8 GPUs. docs/preferences.md shows how to make the shards.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/pairs
tokenized_mds_validation: data/pairs/validation
output_dir: runs/dpo

objective: dpo
beta: 0.1

global_batch_size: 16
prefix_group_size: 16
num_train_epochs: 1

learning_rate: 5e-7  # a usual value for this size of model, not a tuned one
lr_scheduler_type: cosine
warmup_ratio: 0.05
min_lr_ratio: 0.1
adam_beta2: 0.95

bf16: true
seq_parallel_size: 8
fsdp: full_shard

save_steps: 200
save_total_limit: 2
eval_steps: 200
disable_tqdm: true
