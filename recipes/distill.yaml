# A small model that learns a larger one's distribution, on one node of 8 GPUs. docs/distillation.md shows how to make the shards.
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
tokenized_mds_train: data/bookclaim
tokenized_mds_validation: data/bookclaim/validation
output_dir: runs/distill

objective: distill
teacher_name_or_path: meta-llama/Llama-3.1-8B-Instruct

global_batch_size: 16
prefix_group_size: 16
num_train_epochs: 1

learning_rate: 1e-5  # a usual value for this size of model, not a tuned one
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
