# bookclaim-lora.yaml as an activated LoRA, for one 80 GB GPU. The book and the claim run forward only.
#   finetune train --recipe bookclaim-alora.yaml
# The adapter cannot be merged; serve it with PEFT or llama.cpp. Sweep the learning rate.
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
tokenized_mds_train: data/bookclaim
output_dir: runs/bookclaim-alora

lora_r: 32
lora_alpha: 64
# The header of the answer, in Llama 3's template. With ChatML it is "<|im_start|>assistant".
alora_invocation_string: "<|start_header_id|>assistant<|end_header_id|>"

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
