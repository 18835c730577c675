"""Features that pass alone fail in pairs. Each seeded draw equals the plain loop, or is refused with a reason.

A draw trains on one layout, is killed, resumes on another, and is loaded by transformers or PEFT. A second stage may
then start from it. DRAWS=500 runs more of them, and -s prints how they ended.
"""

import contextlib
import functools
import io
import json
import os
import re
import signal
import traceback
from collections import Counter
from unittest import mock

import plain
import pytest
import quantized_models
import simulator
import torch.distributed as dist
from draw_entries import train_stage
from draw_oracle import Oracle
from draws import PUBLISHED, make_draw
from families import EVEN_EXPERTS, TABLE, make_family
from parity import small_tiles
from ranks import ROOT, Ranks
from simulator import cases, device
from stand_ins import use_flash_attn

from finetune import UserError, cli
from finetune.support.launch import detect_launch
from finetune.support.world import join

DRAWS = int(os.environ.get("DRAWS", 6))
PER_LAUNCH = 3
# A launch has its ranks before the kill and after it, and maybe the generation of a simulated GPU.
LAUNCHES = [
    ((2, 1), None),
    ((1, 2), 9),
    ((2, 3), None),
    ((1, 1), 8),
    ((3, 2), None),
    ((4, 2), None),
    ((2, 1), 10),
    ((1, 2), None),
    ((2, 4), None),
    ((2, 2), 8),
    ((1, 1), None),
]
# What a refusal says, and the words of the page that lists it.
REFUSALS = {
    "Ring attention cannot run": ("models", "A ring is allowed only"),
    "tensor_parallel_size 2 is refused": ("memory", "is refused, with the sizes that work"),
    "expert_parallel_size 2 is refused": ("memory", "must divide their number"),
    "In no group do the rewards differ": ("rewards", "in which no group's rewards differ is refused"),
    "rounds to no rows": ("data", "A share that rounds to no rows is refused"),
    "the adapter's marker": ("adapters", "lacks the marker or has targets before it"),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    @functools.cache
    def make(kind, storage="float32"):
        """Return the folder that is trained, and one with the same weights in fp32."""
        folder = tmp_path_factory.mktemp(kind)
        if storage in PUBLISHED:
            return folder / "published", getattr(quantized_models, storage)(folder)
        even = EVEN_EXPERTS.get(kind, {}) if "vision" not in TABLE[kind].has else {}
        model = make_family(folder / "model", kind, **even)
        if storage == "bfloat16":
            plain.stock_model(model).bfloat16().save_pretrained(model)
        return model, quantized_models.dequantized(model, folder / "plain") if storage == "nf4" else model

    return make


def _note(draw, outcome):
    if not dist.is_initialized() or dist.get_rank() == 0:
        (draw.folder / "outcome").write_text(outcome)


def _refusal(draw, message):
    reason = next((reason for reason in REFUSALS if reason in message), None)
    return f"refused: {reason}" if reason else f"different: {draw}\n{message}"


@contextlib.contextmanager
def _as_a_rank():
    join(detect_launch(), 600, 600)  # Otherwise a script's TrainingArguments would look for torchrun's port.
    if device.is_installed():
        cases.prepare_rank()
    else:
        small_tiles()
        use_flash_attn()
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        yield


def _killed(draw):
    with _as_a_rank():
        try:
            train_stage(draw.stages[0], 0, kills=True)
        except UserError as error:
            _note(draw, _refusal(draw, str(error)))


def _finish(draw):
    """Resume the first stage, train any second one, and compare all that ran with the plain loop."""
    outcome = "equal"
    observed = []
    with device.listening() as notes:
        try:
            for stage in draw.stages:
                observed.append(train_stage(stage, -1))
        except UserError as error:
            outcome = _refusal(draw, str(error))
    assert not [note for note in notes if note.kind in device.PROBLEMS], notes
    if not dist.is_initialized() or dist.get_rank() == 0:
        oracle = Oracle(draw)
        try:
            for stage, of_stage in zip(draw.stages, observed, strict=False):
                oracle.follow(stage, of_stage)
        except Exception:  # The launch's other draws still get their turn.
            outcome = f"different: {draw}\n{traceback.format_exc(-3)}"
    _note(draw, outcome)


def _resumed(draws):
    with _as_a_rank():
        for draw in draws:
            print(draw, flush=True)
            _finish(draw)


def _is_packed(draw):
    for argv in (argv for stage in draw.stages for argv in stage.packs):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = cli.main(["pack", *argv])
        if status:
            _note(draw, _refusal(draw, said.getvalue()))
            return False
    return True


def _launches():
    for number, first in enumerate(range(0, DRAWS, PER_LAUNCH)):
        ranks, generation = LAUNCHES[number % len(LAUNCHES)]
        seeds = range(DRAWS)[first : first + PER_LAUNCH]
        yield pytest.param(seeds, ranks, generation, id=f"from-{first}", marks=[pytest.mark.sim] if generation else [])


@pytest.mark.parametrize(("seeds", "ranks", "generation"), list(_launches()))
def test_random_combinations(tmp_path, models, seeds, ranks, generation):
    env = {}
    if generation:
        device.build()
        env |= {simulator.GENERATION_VARIABLE: generation, "CUDA_VISIBLE_DEVICES": ""}
    killed = []
    for draw in filter(_is_packed, [make_draw(seed, tmp_path, ranks, models) for seed in seeds]):
        first = Ranks(ranks[0], _killed, draw, env=env).wait(ok=False)
        if not (draw.folder / "outcome").exists():
            assert -signal.SIGKILL in first.codes, f"{draw}\n{first.output()}"
            assert "The simulated device found" not in first.output(), f"{draw}\n{first.output()}"
            killed.append(draw)
    Ranks(ranks[1], _resumed, killed, env=env).wait()
    outcomes = Counter(path.read_text() for path in tmp_path.glob("*/outcome"))
    print("outcomes:", json.dumps(outcomes))
    different = [outcome for outcome in outcomes if outcome.startswith("different")]
    assert not different, "\n\n".join(different)
    assert outcomes.total() == len(seeds)
    assert outcomes["equal"], "every draw of this launch was refused, so nothing was compared"


def test_the_docs_list_each_refusal():
    for page, words in REFUSALS.values():
        assert words in re.sub(r"\s+", " ", (ROOT / "docs" / f"{page}.md").read_text())
