# bookclaim-fast.yaml as a LoRA adapter, for one 80 GB GPU:
#   finetune train --recipe bookclaim-lora.yaml
# Rows of 131,072 tokens also need about 70 GiB of host memory, where most activations wait. Sweep the learning rate.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/bookclaim
output_dir: runs/bookclaim-lora

lora_r: 16
lora_alpha: 32

global_batch_size: 16
prefix_group_size: 8
num_train_epochs: 1

learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
min_lr_ratio: 0.1
adam_beta2: 0.95

bf16: true
save_minutes: 30
save_total_limit: 2
