"""The main job by the commands that a user types, on bookclaim-fast.yaml.

Pack, plan, train, kill, resume, export, eval.

The model has random weights and a tokenizer trained on the spot, so nothing is downloaded.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from common import ON_GPU, SHAPES, Results, make_config
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from finetune.cluster.launch import train_command
from finetune.config.files import dump_recipe, load_recipe
from finetune.data.files.inputs import Inputs
from finetune.data.records.conversations import to_conversation
from finetune.data.records.fields import Fields
from finetune.models.checkpoint.format import list_checkpoints
from finetune.support.files import read_json, read_lines, write_lines
from finetune.support.gpus import recognise

TEMPLATE = (
    "{% for m in messages %}<|head|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant\n{% endif %}"
)
STEPS, CLAIMS = 4, 8


def invent_books(path: Path, tokens: int) -> Path:
    """Three books that nearly fill a row, of words that each become one token."""
    rng, words = random.Random(0), ["".join(letters) for letters in itertools.product("bdklmnst", "aeiou", "lnrs")]
    records = []
    for book in (" ".join(rng.choices(words, k=tokens - 64)) for _ in range(3)):
        for word in rng.sample(words, CLAIMS):
            answer = f"<answer>{str(word in book[:400]).upper()}</answer>"
            records.append({"prompt": f"{book}\nIs {word} on the first page?", "completion": answer})
    write_lines(path, records)
    return path


def make_model(folder: Path, shape: str, data: Path) -> None:
    config, backend = make_config(shape), Tokenizer(models.BPE())
    config.tie_word_embeddings, config.bos_token_id, config.eos_token_id = True, 0, 1  # tied, as in Llama 3.2
    chats = (to_conversation(record.value, Fields()) for record in Inputs([str(data)], None, Fields()))
    openings = {chat.messages[-2]["content"][:4096]: chat for chat in chats}  # one for each book
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.train_from_iterator(
        [message["content"] for chat in itertools.islice(openings.values(), 20) for message in chat.messages],
        trainers.BpeTrainer(
            vocab_size=min(config.vocab_size, 32768), special_tokens=["<|head|>", "<|end|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False,
        ),
    )  # fmt: skip
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def finetune(*words: object) -> str:
    command = [sys.executable, "-m", "finetune", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_until_killed(command: list[str], run: Path) -> int:
    """Kill the run without warning once it has a checkpoint. Returns that checkpoint's step."""
    process = psutil.Popen(command)
    while not list_checkpoints(run):
        if process.poll() is not None:
            sys.exit("Training ended before its first checkpoint.")
        time.sleep(0.005)
    for member in (process, *process.children(recursive=True)):
        member.kill()
    process.wait()
    return int(read_json(list_checkpoints(run)[0] / "manifest.json")["step"])


def step_figures(run: Path) -> dict[str, Any]:
    lines = [line for line in read_lines(run / "metrics.jsonl") if "loss" in line]
    if [line["step"] for line in lines] != list(range(1, STEPS + 1)):
        sys.exit(f"The steps are not each there once: {lines}")
    keys = "loss", "tokens", "computed_tokens", "step_seconds", "tokens_per_second", "mfu", "peak_memory_bytes"
    return {key: [line[key] for line in lines] for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--tokens", type=int, default=131072, help="in a row")
    parser.add_argument("--data", type=Path, help="chats about at least two books (default: invented ones)")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    ranks = torch.cuda.device_count() or 1
    results = Results(
        arguments.json, shape=arguments.shape, tokens=arguments.tokens, ranks=ranks, real_books=bool(arguments.data)
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HOME"] = scratch
        model, shards, run, recipe = (Path(scratch, name) for name in ("model", "shards", "run", "recipe.yaml"))
        data = arguments.data or invent_books(Path(scratch, "books.jsonl"), arguments.tokens)
        make_model(model, arguments.shape, data)
        options = "--max_length", arguments.tokens, "--too_long", "cut_middle", "--validation_fraction", 0.2
        print(finetune("pack", data, "--tokenizer", model, "--output_dir", shards, *options), flush=True)
        results.add(packed=read_json(shards / "manifest.json")["counts"])

        settings = {
            "model_name_or_path": model, "tokenized_mds_train": shards, "output_dir": run, "report_to": "none",
            "global_batch_size": CLAIMS, "max_steps": STEPS, "save_steps": STEPS // 2, "save_total_limit": 1,
            "learning_rate": 3e-4, "warmup_ratio": 0, "seq_parallel_size": ranks, "bf16": ON_GPU,
        }  # fmt: skip
        recipe.write_text(dump_recipe(load_recipe("bookclaim-fast.yaml", **settings).model_dump()))
        gpu = recognise(torch.cuda.get_device_name()) if ON_GPU else None
        plan = json.loads(
            finetune("plan", "--recipe", recipe, "--gpus", ranks, *(["--gpu", gpu.name] if gpu else []), "--json")
        )
        results.add(
            planned_for=plan["gpu"], planned_level=plan["memory_level"], planned_peak=plan["gpu_memory"]["total"]
        )

        results.add(killed_after_step=train_until_killed(train_command(recipe, ranks), run))
        subprocess.run(train_command(recipe, ranks), check=True)
        snapshot, steps = read_json(run / "metadata.json"), step_figures(run)
        results.add(**{key: snapshot[key] for key in ("kernel", "resumed_from_step", "exported_update")}, steps=steps)
        peak, planned = max(steps["peak_memory_bytes"]), plan["gpu_memory"]["total"]
        results.add(measured_peak=peak, measured_peak_is="a GPU's tensors" if ON_GPU else "the whole CPU process")

        finetune("export", run, "--output_dir", again := Path(scratch, "exported"))
        same = (again / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
        results.add(export_is_the_same=same)
        held_out = "--data", shards / "validation.jsonl", "--limit", 4, "--max_new_tokens", 16, "--json"
        summary = json.loads(finetune("eval", run, "--base_model", model, *held_out))
        before, after = (summary[role]["loss"] for role in ("base_model", "model"))
        results.add(held_out_loss={"before": before, "after": after})

    print(f"Kernel: {snapshot['kernel']}")
    print(
        f"Resumed from step {snapshot['resumed_from_step']}; {steps['tokens_per_second'][-1]:,.0f} tokens/s; MFU "
        f"{steps['mfu'][-1]}"
    )
    print(
        f"Planned {planned / 2**30:.2f} GiB on {plan['gpu']}; measured {peak / 2**30:.2f} in "
        f"{results.values['measured_peak_is']}"
    )
    print(f"Held-out loss {before:.3f} -> {after:.3f}; `finetune export` gave {'the same' if same else 'OTHER'} bytes")
    if not (same and after < before and snapshot["resumed_from_step"] == results.values["killed_after_step"]):
        sys.exit("The main job did not end as it should.")


if __name__ == "__main__":
    main()
