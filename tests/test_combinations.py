"""Features that pass alone fail in pairs. Each seeded draw equals the plain loop, or is refused at start by name.

A draw trains on one layout, is stopped, and resumes on another. DRAWS=500 runs more of them.
"""

import json
import os
import random
import traceback
from collections import Counter
from pathlib import Path

import pytest
from families import INSTALLED, make_family
from parity import LEVELS, Gradients, case, compare, small_tiles
from ranks import Ranks
from stand_ins import use_flash_attn
from tiny import awkward_rows, book_rows, trace_rows, tree_rows, with_markers
from transformers import TrainerCallback

from finetune import Trainer, UserError, load_recipe

DRAWS, PER_LAUNCH = int(os.environ.get("DRAWS", 36)), 12
RANKS = [(1, 2), (2, 3), (2, 1), (3, 2), (4, 2), (2, 2)]  # before the stop, and after it
TREES = [
    lambda seed: awkward_rows(seed),
    lambda seed: tree_rows(seed, 10),
    lambda seed: trace_rows(6, seed=seed),
    lambda seed: book_rows(2, 4, 90, seed),
]


def draw_layout(dice, ranks):
    sequence = dice.choice([size for size in range(1, ranks + 1) if ranks % size == 0])
    return {
        "seq_parallel_size": sequence,
        "ring_size": 2 if sequence % 2 == 0 and dice.random() < 0.25 else 1,
        "fsdp": dice.choice(["", "full_shard", "full_shard", "shard_grad_op", "full_shard offload"]),
        "memory_level": dice.choice(LEVELS),
        "per_device_max_tokens": dice.choice([None, None, 150, 400]),
        "share_prefixes": dice.random() < 0.9,
        "chunk_tokens": dice.choice([None, None, None, 120]),
    }


def draw(seed, folder, models, ranks):
    dice, own = random.Random(seed), {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-3}
    rows, adapter = dice.choice(TREES)(seed), dice.choice([None, "lora", "activated"])
    own |= {"lora_r": 2, "use_rslora": dice.random() < 0.3} if adapter else {}
    if adapter == "activated":
        rows, own["alora_invocation_string"] = with_markers(rows, seed), "<|im_start|><|im_end|>"
    if scheme := dice.choice([None, None, "token", "batch"]):
        teacher = str(models[dice.choice(INSTALLED)])
        own |= {"teacher_name_or_path": teacher, "selection_scheme": scheme, "selection_ratio": dice.choice([0.3, 0.7])}
    else:
        own["token_scaled_loss"] = dice.random() < 0.7
    rows, settings = case(folder, models[dice.choice(INSTALLED)], rows, prefix_group_size=dice.choice([1, 2]), **own)
    return seed, rows, [settings | draw_layout(dice, count) for count in ranks]


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        self.trainer._stopper.ask("SIGTERM")


def _attempts(draws, second):
    small_tiles()
    use_flash_attn()
    for seed, rows, layouts in draws:
        print(f"rank {os.environ['RANK']}: { ({'seed': seed} | layouts[second]) }", flush=True)
        folder, seen, stop = Path(layouts[0]["output_dir"]).parent, Gradients(), Stop()
        if second and not (folder / "run").exists():
            continue
        try:
            stop.trainer = trainer = Trainer(load_recipe(**layouts[second]), [seen] if second else [seen, stop])
        except UserError as error:
            assert "Ring attention cannot run" in str(error)
            (folder / "outcome").write_text(f"refused: {str(error).partition(' of ')[0].partition('.')[0]}")
            continue
        trainer.train()
        if trainer.is_world_process_zero() and not second:
            seen.save(folder)
        elif trainer.is_world_process_zero():
            try:
                # AdamW magnifies rounding in a new adapter's B, and A's next gradient is proportional to B.
                compare(trainer, rows, seen.after(folder), in_step=True)
                (folder / "outcome").write_text("equal")
            except AssertionError:  # the launch's other draws still get their turn
                (folder / "outcome").write_text(f"seed {seed} differs: {traceback.format_exc(-1)}")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_family(tmp_path_factory.mktemp(kind), kind) for kind in INSTALLED}


@pytest.mark.parametrize("launch", range(-(-DRAWS // PER_LAUNCH)))
def test_random_combinations(tmp_path, models, launch):
    ranks, seeds = RANKS[launch % len(RANKS)], range(DRAWS)[launch * PER_LAUNCH :][:PER_LAUNCH]
    draws = [draw(seed, tmp_path, models, ranks) for seed in seeds]
    for second, count in enumerate(ranks):
        Ranks(count, _attempts, draws, second).wait()
    outcomes = Counter(path.read_text() for path in tmp_path.glob("*/outcome"))
    print(json.dumps(outcomes))
    assert not [outcome for outcome in outcomes if " differs: " in outcome]
    assert outcomes.total() == len(seeds) and outcomes["equal"] >= len(seeds) / 2
