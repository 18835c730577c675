"""Whether each objective learns what it should, by the commands that a user types, on SmolLM2 and the demo's stories.

A right answer names the thing that the story gives, and a wrong one another. DPO gets them as pairs, and the policy
gradient as rollouts with a reward of 1 or 0. The DPO model then teaches the starting model, on wrong answers alone.
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from common import hardware

from finetune import cli
from finetune.data.stories import make_stories
from finetune.support.files import read_lines, write_lines


def finetune(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert cli.main(list(map(str, words))) == 0
    return said.getvalue()


def make_pairs(count: int, seed: int) -> list[dict[str, Any]]:
    """From the false claims. The wrong answer agrees with the claim, in the same words as the right one."""
    pairs = []
    for question, answer in (record["messages"] for record in make_stories(count, 1, seed)[1::2]):
        story, _, claim = question["content"].partition("\n\n")[2].partition("\n\nClaim: ")
        who, wrong = re.findall(r"(\w+) found the (\w+)", claim)[0]
        prompt, right = f"{story}\n\nDid {who} find the {wrong}?", answer["content"].partition(",")[0]
        pairs.append({"prompt": prompt, "chosen": f"No, {right}.", "rejected": f"Yes, {claim}"})
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder, model, pairs = Path(scratch), arguments.model, make_pairs(2 * arguments.steps, 0)
        write_lines(folder / "held-out.jsonl", make_pairs(24, 1))

        def show(name: str, which: object) -> None:
            found = json.loads(
                finetune(
                    "eval",
                    which,
                    "--data",
                    folder / "held-out.jsonl",
                    "--output_dir",
                    folder / f"eval-{name}",
                    "--json",
                )
            )["model"]["pairs"]
            print(
                f"{name}: the right answer is likelier in {found['accuracy']:.0%}, by {found['margin']:.2f}", flush=True
            )

        rollouts = [
            {"prompt": pair["prompt"], "completion": pair[side], "reward": int(side == "chosen"), "task": task}
            for task, pair in enumerate(pairs)
            for side in ("chosen", "rejected")
        ]
        show("before", model)
        for name, records, packing, own in (
            ("dpo", pairs, [], []),
            ("policy_gradient", rollouts, ["--reward_field", "reward", "--group_by", "task"], []),
            (
                "distill",
                pairs,
                ["--completion_field", "rejected", "--ignore", "chosen"],
                ["--teacher_name_or_path", folder / "dpo"],
            ),
        ):
            write_lines(source := folder / f"{name}.jsonl", records)
            finetune(
                "pack",
                source,
                "--tokenizer",
                model,
                "--max_length",
                220,
                "--output_dir",
                folder / f"{name}-data",
                *packing,
            )
            finetune(
                "train", "--model_name_or_path", model, "--tokenized_mds_train", folder / f"{name}-data",
                "--output_dir", folder / name, "--objective", name, "--max_steps", arguments.steps, "--save_steps", 0,
                "--global_batch_size", 1 if name == "distill" else 2, "--learning_rate", 1e-5,
                "--log_level", "error", *own,
            )  # fmt: skip
            first, *_, last = read_lines(folder / name / "metrics.jsonl")
            print(f"  its loss went from {first['loss']:.3f} to {last['loss']:.3f}")
            show(name, folder / name)


if __name__ == "__main__":
    main()
