# The teacher reads only the passage with the evidence, and the student learns to answer alike from the whole document.
# Each record has a document, a question, an answer and a teacher_prompt. See docs/distillation.md.
model_name_or_path: Qwen/Qwen3-8B
data: evidence.csv
documents: stories
output_dir: runs/distill-evidence

objective: distill  # With no teacher_name_or_path, the teacher is the starting model.
lora_r: 16

warmup_ratio: 0.05
min_lr_ratio: 0.1
save_total_limit: 2
