"""Reinforcement learning in one process: sample, rate, and step toward the better replies to each question.

    python examples/on_policy.py HuggingFaceTB/SmolLM2-135M-Instruct runs/sums --seed 0

The reward is 1 for a reply that ends by itself, with the right sum as its last number.
"""

import argparse
import random
import re
from functools import partial
from typing import Any

import torch

from finetune import Learner

QUESTIONS, REPLIES, LONGEST, RATE = 4, 8, 12, 4e-4

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("output_dir")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()
learner = Learner(arguments.model, lora_r=8, seed=arguments.seed)  # on a GPU, add bf16=True


def sample(sums: list[tuple[int, int]]) -> tuple[list[dict[str, Any]], torch.Tensor]:
    """The replies, and their rewards as (questions, replies)."""
    replies = learner.generate([f"What is {a} + {b}?" for a, b in sums], REPLIES, LONGEST)
    rewards = [
        reply["finish_reason"] == "stop"
        and re.findall(r"\d+", reply["text"])[-1:] == [str(sum(sums[reply["prompt_index"]]))]
        for reply in replies
    ]
    return replies, torch.tensor(rewards).float().view(-1, REPLIES)


def policy_gradient(advantages: torch.Tensor, log_probs: list[torch.Tensor]) -> torch.Tensor:
    """The replies are the present weights' own, so there is no ratio to clip."""
    return -(advantages * torch.stack([each.sum() for each in log_probs])).sum() / sum(map(len, log_probs))


every = random.Random(0).sample([(a, b) for a in range(1, 10) for b in range(1, 10)], 81)
held_out, training, dice = every[:16], every[16:], random.Random(arguments.seed)
before = sample(held_out)[1].mean()
while learner.step < arguments.steps:
    replies, rewards = sample(dice.sample(training, QUESTIONS))
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    learner.forward_backward(replies, partial(policy_gradient, advantages.flatten()))
    learner.optim_step(RATE)
    print(f"step {learner.step}  reward {rewards.mean():.2f}  {replies[0]['text']!r}", flush=True)
print(f"On held-out questions, the reward went from {before:.2f} to {sample(held_out)[1].mean():.2f}.")
learner.save_model(arguments.output_dir)
