"""Kill a two-rank run with SIGKILL at seeded moments. It must still end with an unbroken run's weights and metrics.

python tests/helpers/chaos.py --kills 30
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from families import make_family
from ranks import start, train
from tiny import assert_same_run, book_rows, make_model, write_rows

from finetune.run.folder import RunFolder


def _phase(run, steps, since):
    """What this attempt is doing, by the traces that it leaves."""
    folder = RunFolder(run)
    if folder.metadata().get("pid") != since:
        return "start"
    if any(run.glob(".checkpoint-*.partial")):
        return "save"
    if (run / f"checkpoint-{steps}").exists():
        return "export" if any(run.glob(f".{run.name}.*.partial")) else "end"
    return "step"


def survive(folder, kills, seed, kind="plain"):
    """Returns how many kills landed in each phase."""
    rng, run, steps, landed = random.Random(seed), folder / "run", 2 * kills + 2, Counter()
    data = str(write_rows(folder / "data", book_rows(length=70)))
    family = "qwen3_moe" if kind == "experts" else "llama"
    settings = {
        "model_name_or_path": make_family(folder / "model", family, vocab_size=40_000, hidden_size=64),
        "tokenized_mds_train": data,
        "tokenized_mds_validation": data, "max_eval_rows": 2, "eval_steps": 3, "global_batch_size": 4,
        "max_steps": steps,
        "fsdp": "full_shard", "seq_parallel_size": 2, "save_steps": 2, "save_total_limit": 2, "learning_rate": 1e-3,
    }  # fmt: skip
    if kind == "adapter":  # with the head, so that saving takes long enough to be hit
        settings |= {"lora_r": 4, "lora_modules_to_save": "lm_head"}
    if kind == "selective":
        settings["teacher_name_or_path"] = make_model(folder / "teacher", seed=1)
    train(settings | {"output_dir": folder / "unbroken"}, 2)
    exports = max(1, kills // 8)
    aims = [("save", "step", "start", "save", "step")[n % 5] for n in range(kills - exports)] + ["export"] * exports
    for number, aim in enumerate(aims):
        ranks = start(settings | {"output_dir": run, "async_save": rng.random() < 0.3}, 2)
        leader, deadline = ranks.processes[0].pid, time.time() + 300
        try:
            while _phase(run, steps, leader) != aim or (aim != "start" and len(RunFolder(run).metrics()) < 2 * number):
                assert time.time() < deadline and ranks.processes[0].is_alive(), ranks.output()
                time.sleep(0.001)
            time.sleep(rng.uniform(0, {"start": 1.0, "step": 0.3, "save": 0.02, "export": 0}[aim]))
        finally:
            ranks.kill()
        landed[_phase(run, steps, leader)] += 1
    train(settings | {"output_dir": run}, 2)
    assert_same_run(run, folder / "unbroken")
    assert not list(run.glob(".*partial")) and not list(run.glob("damaged-*"))
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=["plain", "adapter", "selective", "experts"], default="plain")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HOME=scratch, OMP_NUM_THREADS="1")
        print(
            "Bit-identical, after kills in:",
            dict(survive(Path(scratch), arguments.kills, arguments.seed, arguments.kind)),
        )
