"""`finetune pack` against `datasets.map` with `apply_chat_template`, on whole books, with the same cores.

The peer only tokenizes: it finds no targets, packs nothing and holds nothing out. Both are timed from process start.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import hardware

from finetune.support import host

PEER = """
import sys, datasets, transformers
path, name, cache, workers = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
data = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
def encode(record):
    return {"input_ids": tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"]}
data.map(encode, num_proc=int(workers), remove_columns=data.column_names, writer_batch_size=32)
"""


def measure(command: list[object]) -> tuple[float, float]:
    """Seconds, and the peak memory of the process and its children in GB, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        try:
            peak = max(peak, sum(member.memory_full_info().pss for member in (process, *process.children(True))))
            if process.wait(0.5):
                raise SystemExit(f"{command} failed")
            return time.perf_counter() - started, peak / 1e9
        except (psutil.TimeoutExpired, psutil.NoSuchProcess):
            continue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSONL with `messages`, a whole book in each")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10], help="how many times to repeat the file")
    arguments = parser.parse_args()
    print(hardware())
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            source, shards = Path(scratch) / "chats.jsonl", Path(scratch) / "shards"
            source.write_bytes(arguments.chats.read_bytes() * size)
            options = "--tokenizer", arguments.tokenizer, "--max_length", 131072, "--output_dir", shards
            ours = measure([sys.executable, "-m", "finetune", "pack", source, *options])
            peer = measure([sys.executable, "-c", PEER, source, arguments.tokenizer, scratch, host.cores()])
            tokens = json.loads((shards / "manifest.json").read_text())["counts"]["tokens"]
        print(
            f"{size}x, {tokens:,} tokens: ours {ours[0]:.0f} s, {ours[1]:.2f} GB; datasets {peer[0]:.0f} s, "
            f"{peer[1]:.2f} GB"
        )
        print(f"  {peer[0] / ours[0]:.2f}x as fast", flush=True)


if __name__ == "__main__":
    main()
