#!/usr/bin/env bash
# Build the wheel, install it apart from the checkout, and check that it finds its recipes and templates.
# Its dependencies are borrowed from the given Python, which saves installing torch again.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m pip wheel --quiet --no-deps --wheel-dir dist "$root"
"$python" -m venv env
env/bin/pip install --quiet --no-deps dist/*.whl
site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" >"$(env/bin/python -c "$site")/borrowed.pth"
env/bin/python -c 'import finetune, sys; assert finetune.__file__.startswith(sys.prefix), finetune.__file__'

export HF_HOME=$scratch/cache WANDB_MODE=disabled
PYTHONPATH=$root/tests/helpers env/bin/python -c 'import tiny; tiny.make_model("model"); tiny.write_jsonl("chats.jsonl", tiny.book_chats())'
env/bin/finetune pack chats.jsonl --tokenizer model --max_length 512 --output_dir data/bookclaim --validation_fraction 0.25
env/bin/finetune submit --recipe bookclaim.yaml --model_name_or_path model --scheduler slurm --dry_run 2>/dev/null | grep '#SBATCH --gres'
env/bin/finetune sweep bookclaim.yaml --model_name_or_path model --dry_run
env/bin/finetune train --recipe bookclaim.yaml --model_name_or_path model
env/bin/finetune report runs/bookclaim --html report.html | tail -n 1
