"""Train the same seeded runs under two commits, and say whether any bit of a loss or a weight differs.

    python scripts/compare_commits.py main      # against the working tree
    python scripts/compare_commits.py A B

A refactor must leave all of them as they were. The models and data come from this checkout's `tests/`.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FIGURES = ("step", "loss", "grad_norm", "eval_loss", "kept_share", "computed_tokens")
# Each rank runs this, in the commit's own folder.
TRAIN = """
import json, sys
from finetune import Trainer, load_recipe
for settings in json.loads(sys.argv[1]):
    Trainer(load_recipe(**settings)).train()
"""


def make_cases(folder: Path) -> dict[str, dict[str, Any]]:
    sys.path.insert(0, str(ROOT / "tests/helpers"))
    from families import make_family
    from tiny import awkward_rows, tree_rows, with_markers, write_rows

    models = {kind: str(make_family(folder / kind, kind)) for kind in ("llama", "gemma3_text", "qwen3_moe", "qwen3_5")}
    rows = {"trees": tree_rows(0), "awkward": awkward_rows(0), "marked": with_markers(tree_rows(1))}
    data = {name: str(write_rows(folder / name, own)) for name, own in rows.items()}

    def case(model: str, rows: str, **own: Any) -> dict[str, Any]:
        places = {"tokenized_mds_train": data[rows], "tokenized_mds_validation": data[rows], "cache_dir": str(folder)}
        usual = {"global_batch_size": 4, "max_steps": 3, "learning_rate": 3e-3, "fsdp": "full_shard"}
        return {"model_name_or_path": models[model], **places, **usual, "log_level": "error", **own}

    return {
        "micro-batches": case("llama", "awkward", per_device_max_tokens=300, token_scaled_loss=False),
        "Ulysses in bf16": case("gemma3_text", "trees", seq_parallel_size=2, bf16=True, memory_level="lean"),
        "experts, offloaded": case("qwen3_moe", "trees", fsdp="full_shard offload", export_dtype="bfloat16"),
        "linear attention": case("qwen3_5", "trees", seq_parallel_size=2, memory_level="sparse"),
        "LoRA": case("llama", "awkward", lora_r=2, bf16=True, memory_level="light"),
        "activated LoRA": case("llama", "marked", lora_r=2, alora_invocation_string="<|im_start|><|im_end|>"),
        "a teacher": case("llama", "trees", teacher_name_or_path=models["gemma3_text"], bf16=True),
    }


def results_under(commit: str | None, cases: dict[str, dict[str, Any]], folder: Path) -> dict[str, Any]:
    """With no commit, under the working tree."""
    folder.mkdir()
    if commit:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    runs = {name: folder / "runs" / str(number) for number, name in enumerate(cases)}
    settings = json.dumps([own | {"output_dir": str(runs[name])} for name, own in cases.items()])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, "-c", TRAIN, settings]
    subprocess.run(command, cwd=folder if commit else ROOT, env=environment, check=True, timeout=1800)

    def result(run: Path) -> dict[str, Any]:
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        weights = b"".join(path.read_bytes() for path in sorted(run.glob("*.safetensors")))
        return {"metrics": [list(map(x.get, FIGURES)) for x in lines], "weights": hashlib.sha256(weights).hexdigest()}

    return {name: result(run) for name, run in runs.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", help="(default: the working tree)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = make_cases(Path(scratch))
        old, new = (results_under(getattr(arguments, side), cases, Path(scratch, side)) for side in ("old", "new"))
    for name in cases:
        differing = [part for part in old[name] if old[name][part] != new[name][part]]
        print(f"{name}: {' and '.join(differing) + ' DIFFER' if differing else 'the same'}")
    return int(old != new)


if __name__ == "__main__":
    sys.exit(main())
