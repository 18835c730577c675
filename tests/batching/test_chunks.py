"""Rows and trees in chunks: the walk, its store, and the gradient against the plain loop."""

import json
import random

import numpy as np
import pytest
from callbacks import SignalInPass
from families import INSTALLED, make_family
from parity import LEVELS, assert_parity, case, small_tiles
from ranks import train, train_with
from tiny import assert_same_run, awkward_rows, book_rows, flags, metrics_of, trace_rows, tree_rows, with_markers

from finetune.batching.chunks import IDLE
from finetune.batching.step import Planner
from finetune.config.layout import Layout
from finetune.support import host, pages

TREES = [awkward_rows, lambda seed: tree_rows(seed, 10), lambda seed: trace_rows(6, seed=seed)]
MARKED = {"lora_r": 2, "alora_invocation_string": "<|im_start|><|im_end|>"}


def plan(rows, ranks=1, sequence=1, budget=10**6, **more):
    planner = Planner(Layout(ranks, sequence, 1, 1, len(rows)), budget, True, 1e-4, **more)
    rows = [[(ids.astype(np.int32), mask & (np.arange(len(ids)) > 0)) for ids, mask in row] for row in rows]
    return [planner.plan(rows, True, rank) for rank in range(ranks)]


def answers(book, count, length):
    random = np.random.default_rng(0)
    trunk, mask = random.integers(10, 300, book), np.arange(book + length) >= book
    return [[(np.r_[trunk, 10 + n, random.integers(10, 300, length - 1)], mask)] for n in range(count)]


def ancestors(chunk):
    """The places outside of a chunk that its tokens descend from."""
    inside = chunk.places
    stretches = [
        np.arange(node.start, min(node.end, below.max()))
        for node in chunk.nodes
        if len(below := inside[(inside >= node.start) & (inside < node.last)])
    ]
    return set(np.concatenate(stretches).tolist()) - set(inside.tolist())


@pytest.mark.parametrize("seed", range(60))
def test_a_walk_has_each_key_when_it_is_needed_and_each_gradient_before_it_is_used(seed):
    dice = random.Random(seed)
    rows, size, sequence = TREES[seed % 3](seed), dice.choice([7, 20, 64, 150]), dice.choice([1, 2, 3])
    more = {"marker": (2, 3)} if seed % 4 == 0 else {}
    steps = plan(with_markers(rows, seed) if more else rows, 2 * sequence, sequence, chunk_tokens=size, **more)
    for backward in (False, True):
        kinds = {
            tuple(chunk_pass.has_loss for batch in step.micro_batches for chunk_pass, _ in batch.chunk_passes(backward))
            for step in steps
        }
        assert len(kinds) == 1, "all ranks make the same collectives"
        entries = []
        for batch in (batch for step in steps for batch in step.micro_batches):
            store, done = set(), set()
            for chunk_pass, chunk in batch.chunk_passes(backward):
                assert len(chunk.places) <= size
                entries += chunk.targets.entry.tolist()
                if chunk_pass.chunk != IDLE:
                    assert ancestors(chunk) <= store and not ancestors(chunk) & done
                    if backward and chunk_pass.has_loss:
                        done |= set(chunk.places.tolist())
                    else:
                        store |= set(batch.stored[chunk_pass.chunk].tolist())
                for finished in chunk_pass.frees:
                    store -= set(batch.stored[finished].tolist())
            assert not store
        assert sorted(entries) == list(range(steps[0].work.targets))


def test_the_store_holds_one_path_and_a_leaf_that_fits_runs_once():
    (step,) = plan(answers(1000, 16, 300), chunk_tokens=700)
    assert (step.work.computed_tokens, step.work.stored_tokens) == (1000 + 16 * 300, 1000)
    (step,) = plan(answers(1000, 16, 900), chunk_tokens=200)
    (batch,), held, most = step.micro_batches, 0, 0
    for chunk_pass in batch.training:
        held += 0 if chunk_pass.has_loss else len(batch.stored[chunk_pass.chunk])
        most, held = max(most, held), held - sum(len(batch.stored[chunk]) for chunk in chunk_pass.frees)
    assert step.work.computed_tokens == 1000 + 16 * 900 and 1000 < most <= 1900


def test_a_deep_trace_takes_few_chunks():
    (step,) = plan(trace_rows(300), chunk_tokens=1000)
    assert step.work.chunks <= 2 * step.work.computed_tokens / 1000


def test_a_tree_is_kept_whole_only_where_that_costs_less():
    def computed(rows, budget, ranks=1):
        work = plan(rows, ranks, budget=budget, keeps_trees=True)[0].work
        return work.computed_tokens, work.stored_tokens

    assert computed(answers(1000, 16, 100), 1200) == (2600, 1000)
    assert computed(answers(1000, 16, 100), 2600) == (2600, 0)
    assert computed(answers(100, 16, 1000), 4100) == (16400, 0), "so short a trunk is cheaply repeated"
    assert computed(answers(1000, 16, 100), 1200, ranks=8) == (9600, 0), "and so is any, by ranks that would idle"
    assert computed(answers(5000, 1, 100), 1200) == (5100, 0), "a row is never cut for the budget alone"


def prepare():
    small_tiles()
    pages.PAGE_BYTES = 1000


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4))])
def test_chunks_equal_the_plain_loop(tmp_path, ranks):
    kinds, cases = [kind for kind in ("gemma3_text", "qwen3_5_text", "llama", "qwen3_moe") if kind in INSTALLED], []
    models = [make_family(tmp_path / kind, kind) for kind in kinds]
    for number in range({1: 8, 2: 6, 4: 2}[ranks]):
        dice, seed = random.Random(10 * ranks + number), 10 * ranks + number
        rows, adapter = TREES[number % 3](seed), [{}, MARKED, {"lora_r": 2}][(number + number // 4) % 3]
        own = {"chunk_tokens": dice.choice([30, 53, 100]), "memory_level": LEVELS[seed % 5], "max_steps": 1}
        own |= {"seq_parallel_size": min(ranks, 2 if ranks == 4 else 1 + number // 2 % 2), "fsdp": "full_shard"}
        rows = with_markers(rows, seed) if adapter is MARKED else rows
        cases.append(case(tmp_path, models[number % len(models)], rows, **own, **adapter))
    cases.append(case(tmp_path, models[0], answers(200, 4 * ranks, 20), per_device_max_tokens=1, max_steps=1))
    if ranks == 1:
        cases.append(case(tmp_path, models[-2], book_rows(), chunk_tokens=64, bf16=True, memory_level="offload"))
    assert_parity(ranks, cases, prepare)


def test_a_row_is_cut_only_when_it_would_not_fit(cli, settings, tmp_path, monkeypatch):
    _, own = case(tmp_path, settings["model_name_or_path"], answers(3000, 1, 50), max_steps=1, log_level="info")
    own |= {"global_batch_size": 1, "tokenized_mds_validation": own["tokenized_mds_train"]}
    assert "Chunks" not in cli("train", *flags(own))
    monkeypatch.setattr(host, "memory", lambda: 3 * 4_800_000)
    assert "run forward twice" in cli("train", *flags(own | {"output_dir": tmp_path / "cut"}))
    assert_same_run(tmp_path / "cut", own["output_dir"], 1e-5)
    assert metrics_of(tmp_path / "cut", ["computed_tokens"]) == metrics_of(own["output_dir"], ["computed_tokens"])


def test_the_plan_says_what_chunks_cost(cli, settings):
    arguments = [*flags(settings), "--gpus", 1, "--chunk_tokens", 50]
    found = json.loads(cli("plan", *arguments, "--json"))
    assert found["chunk_tokens"] == 50 and found["gpu_memory"]["stored keys"] and found["hours_by_part"]["chunks"]
    assert 0.1 < found["flops_by_part"]["chunks"] / found["flops_by_part"]["arithmetic"] < 1 / 3
    assert "at most 50 tokens at once" in cli("plan", *arguments)
    ring = ["--gpus", 2, "--seq_parallel_size", 2, "--ring_size", 2]
    assert "Ring attention cannot run in chunks" in cli("plan", *arguments, *ring, status=2)


def test_a_signal_is_obeyed_within_a_chunk_and_the_run_resumes_without_them(settings, tmp_path):
    output = train_with(settings | {"chunk_tokens": 30}, SignalInPass(3), ranks=2).output(0)
    assert "pass 3" in output and "pass 4" not in output and "Stopped by SIGTERM after step 1" in output
    train(settings)
    train(settings | {"output_dir": tmp_path / "unbroken"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 1e-5)
