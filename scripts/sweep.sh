#!/usr/bin/env bash
# A sweep of learning rate x batch in one line. Further arguments go to `finetune sweep`:
#   scripts/sweep.sh bookclaim-fast.yaml sweeps/lr 1e-6,3e-6 16,32 --tokenized_mds_validation data/bookclaim/validation
set -euo pipefail
if [ $# -lt 4 ] || ! [[ $3$4 =~ ^[0-9eE.,+-]+$ ]]; then
  echo "usage: $0 RECIPE OUTPUT_DIR RATE,RATE,... BATCH,BATCH,... [flags]" >&2
  exit 2
fi
file=$(mktemp)
trap 'rm -f "$file"' EXIT
quote="'"
printf "recipe: '%s'\ngrid: {learning_rate: [%s], global_batch_size: [%s]}\n" "${1//$quote/$quote$quote}" "$3" "$4" >"$file"
finetune sweep "$file" --output_dir "$2" "${@:5}"
