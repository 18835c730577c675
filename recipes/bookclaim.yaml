# Llama-3.1-8B-Instruct judging claims about whole books, on one node of 8 A100-80GB.
# These are the values of the BookClaim run (CLIPPER, arXiv 2502.14854). docs/data.md shows how to make the shards.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/bookclaim
output_dir: runs/bookclaim
apply_instruct_masks: true
token_scaled_loss: true

# That run's name says 16, but its flags give 1 x 2 accumulation x 8 GPUs / 8 sequence-parallel.
global_batch_size: 2
num_train_epochs: 1

learning_rate: 1e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
min_lr_ratio: 0.1
optim: adamw_torch
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0

bf16: true
seq_parallel_size: 8
fsdp: auto_wrap offload
gradient_checkpointing: true
cuda_empty_cache: true

save_steps: 200
save_total_limit: 2  # each takes 96 GB, and there would be 39
logging_steps: 1
disable_tqdm: true
report_to: wandb
