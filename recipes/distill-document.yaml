# The teacher reads the document, and the student reads only the question, so that the document moves into an adapter.
# Each record has a document, a question and an answer. See docs/distillation.md.
model_name_or_path: Qwen/Qwen3-8B
data: questions.csv
documents: stories
documents_for: teacher
output_dir: runs/distill-document

objective: distill  # With no teacher_name_or_path, the teacher is the starting model.
beta: 0  # The forward KL makes the student cover all that the teacher finds likely.
lora_r: 16
num_train_epochs: 4

warmup_ratio: 0.05
min_lr_ratio: 0.1
save_total_limit: 2
