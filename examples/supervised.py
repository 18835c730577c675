"""Supervised fine-tuning in a loop of your own, which resumes where it stopped.

    python examples/supervised.py MODEL chats.jsonl runs/loop      # or under torchrun

Each line of the file is {"messages": [...]}, and its last turn is the answer to learn.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from finetune import Learner

BATCH, RATE, SAVE_STEPS = 8, 1e-5, 50
model, chats, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
learner = Learner(model, fsdp="full_shard")  # on GPUs, add bf16=True


def example(messages: list[dict[str, Any]]) -> dict[str, Any]:
    render, encode = learner.tokenizer.apply_chat_template, learner.tokenizer.encode
    prompt = encode(render(messages[:-1], tokenize=False, add_generation_prompt=True), add_special_tokens=False)
    ids = encode(render(messages, tokenize=False), add_special_tokens=False)
    return {"input_ids": ids, "mask": [position >= len(prompt) for position in range(len(ids))]}


examples = [example(json.loads(line)["messages"]) for line in chats.read_text().splitlines()]
random.Random(0).shuffle(examples)  # the same on every rank
batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]

if (folder / "state").exists():
    learner.load_state(folder / "state")
for batch in batches[learner.step :]:
    loss = learner.forward_backward(batch)
    norm = learner.optim_step(RATE * (1 - learner.step / len(batches)))
    if learner.rank == 0:
        print(f"step {learner.step}/{len(batches)}  loss {loss:.4f}  grad_norm {norm:.3g}")
    if learner.step % SAVE_STEPS == 0 or learner.step == len(batches):
        learner.save_state(folder / "state")
learner.save_model(folder / "model")
