# bookclaim.yaml with eight claims of a book in each step, so that the book is computed once for all eight.
# A step still holds about two books. The run takes fewer, larger steps, so its learning rate needs a sweep:
#   finetune sweep bookclaim.yaml
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/bookclaim
output_dir: runs/bookclaim-fast
apply_instruct_masks: true
token_scaled_loss: true

global_batch_size: 16
prefix_group_size: 8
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
fsdp: auto_wrap  # offload would cost an estimated 10 to 20% of a step, to save under 2 GiB a GPU
gradient_checkpointing: true

save_steps: 200
save_total_limit: 2
logging_steps: 1
disable_tqdm: true
report_to: wandb
