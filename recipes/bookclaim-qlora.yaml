# bookclaim-lora.yaml on a base in 4 bits, for one 24 GB card. It needs the `qlora` extra:
#   finetune train --recipe bookclaim-qlora.yaml
# `finetune plan --recipe bookclaim-qlora.yaml --gpus 1 --gpu RTX-4090` says how much host memory your rows need.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/bookclaim
output_dir: runs/bookclaim-qlora

lora_r: 16
lora_alpha: 32
load_in_4bit: true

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
