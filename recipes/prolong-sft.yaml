# ProLong's published SFT stage (arXiv 2410.02660): 250 steps of 64 rows of 64K tokens of UltraChat.
model_name_or_path: princeton-nlp/Llama-3-8B-ProLong-512k-Base
tokenized_mds_train: data/prolong-ultrachat-64K
output_dir: runs/prolong-sft
apply_instruct_masks: true
token_scaled_loss: true

global_batch_size: 64
max_steps: 250
per_device_max_tokens: 65536

learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
min_lr_ratio: 0.1
optim: adamw_torch
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1
max_grad_norm: 1.0

bf16: true
fsdp: auto_wrap
gradient_checkpointing: true
cuda_empty_cache: true

save_steps: 250
save_total_limit: 2
logging_steps: 1
disable_tqdm: true
report_to: wandb
