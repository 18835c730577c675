"""This package holds `finetune eval` and `finetune generate`, and in `report/`, `finetune report`.

An evaluation finds a model's loss and its answers on held-out records. `task.py` drives these steps:

1. `questions.py` turns the records into questions in the model's tokens.
2. `predict.py` gets the model's losses and replies, and keeps them on disk.
3. `answers.py` judges each reply.
4. `score.py` sums the judged predictions up, and `describe.py` prints that summary.
"""
