"""The promise: every step equals the plain loop, on every layout and at every memory level."""

import functools
import itertools

import numpy as np
import pytest
import torch
from parity import assert_parity, case, check, small_tiles
from ranks import Ranks, start
from stand_ins import use_cuda_wrappers, use_flash_attn
from tiny import awkward_rows, book_rows, make_model, trace_rows, tree_rows

from finetune.engine.attention.choice import KERNELS, kernel_need
from finetune.engine.attention.kernels.cudnn import Cudnn
from finetune.engine.layers.llama import LlamaSplit

pytestmark = pytest.mark.parity
core = functools.partial(pytest.param, marks=pytest.mark.core)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "llama": make_model(new("llama"), rope_scaling=dict(LLAMA3), attention_bias=True, mlp_bias=True),
        "mistral": make_model(new("mistral"), "mistral", sliding_window=4096),
        "qwen2": make_model(new("qwen2"), "qwen2", tie_word_embeddings=True),
        "qwen3": make_model(new("qwen3"), "qwen3", rope_scaling=dict(YARN), max_position_embeddings=512, head_dim=16),
        "nine": make_model(
            new("nine"), hidden_size=36, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True
        ),
    }


@pytest.mark.parametrize(("ranks", "sequence"), [core(1, 1), (2, 1), core(2, 2), slow(4, 2), slow(8, 8)])
def test_layouts(tmp_path, models, ranks, sequence):
    books, awkward = book_rows(), awkward_rows(ranks + sequence)
    variants = [
        (
            "llama",
            books,
            {"fsdp": "auto_wrap offload", "memory_level": "lean", "prefix_group_size": 4, "warmup_ratio": 0.3},
        ),
        ("mistral", awkward, {"fsdp": "", "gradient_checkpointing": False, "token_scaled_loss": False}),
        (
            "qwen2",
            awkward,
            {"fsdp": "full_shard", "memory_level": "light", "share_prefixes": False, "max_grad_norm": 0},
        ),
        ("qwen3", books, {"fsdp": "shard_grad_op", "memory_level": "offload", "apply_instruct_masks": False}),
        ("nine", awkward, {"fsdp": "full_shard offload", "memory_level": "sparse", "per_device_max_tokens": 400}),
        ("llama", books, {"fsdp": "full_shard", "memory_level": "light", "bf16": True}),
        ("nine", awkward, {"fsdp": "", "memory_level": "sparse", "bf16": True}),
    ]
    cases = [case(tmp_path, models[name], rows, seq_parallel_size=sequence, **more) for name, rows, more in variants]
    assert_parity(ranks, cases, small_tiles)


@pytest.mark.parametrize(("ranks", "seeds"), [(1, range(16)), slow(2, range(100, 110)), (3, range(200, 204))])
def test_random_documents(tmp_path, models, ranks, seeds):
    cases = []
    for seed in seeds:
        random = np.random.default_rng(seed)
        options = {
            "seq_parallel_size": [1, ranks],
            "fsdp": ["", "full_shard"],
            "memory_level": ["none", "light", "lean", "sparse", "offload"],
            "per_device_max_tokens": [None, None, 300],
            "token_scaled_loss": [True, False],
        }
        chosen = {key: values[random.integers(len(values))] for key, values in options.items()}
        model = list(models.values())[seed % len(models)]
        cases.append(case(tmp_path, model, awkward_rows(seed), global_batch_size=8, max_steps=2, **chosen))
    assert_parity(ranks, cases, small_tiles)


@pytest.mark.parametrize("ranks", [1, 2])
def test_deep_random_trees(tmp_path, models, ranks):
    cases = []
    for seed, level in enumerate(["none", "light", "lean", "sparse", "offload"]):
        rows = tree_rows(seed + 10 * ranks) if seed % 2 == ranks % 2 else trace_rows(9, seed=seed) + tree_rows(seed, 7)
        options = {"seq_parallel_size": ranks, "memory_level": level, "fsdp": "full_shard", "global_batch_size": 16}
        cases.append(case(tmp_path, list(models.values())[seed], rows, max_steps=2, **options))
    assert_parity(ranks, cases, small_tiles)


def test_reported_faults_of_other_trainers(tmp_path, models):
    def row(*lengths, targets=None):
        ids = np.arange(sum(lengths)) * 7 % 300
        mask = np.ones(len(ids), bool) if targets is None else np.isin(np.arange(len(ids)), targets)
        cuts = np.cumsum(lengths)[:-1]
        return list(zip(np.split(ids, cuts), np.split(mask, cuts), strict=True))

    faults = [
        [row(6, 6, 4)],  # the middle document straddles the ranks
        [row(16, targets=[8])],  # the only target is the first token of a rank's slice
        [row(16, targets=[9])],  # or is predicted by it
        [row(17, targets=[1])],  # one rank holds no target, and the length does not divide
        [row(2)],  # as many tokens as ranks
        [row(9), row(9, targets=[]), row(1)],  # whole steps with no target skip AdamW, and the schedule goes on
    ]
    cases = [
        case(
            tmp_path, models["nine"], rows, seq_parallel_size=size, fsdp="full_shard", global_batch_size=1, max_steps=4
        )
        for rows in faults
        for size in ((2, 1) if len(rows) > 1 else (2,))
    ]
    assert_parity(2, cases)


def test_hybrid_sharding(tmp_path, models):
    options = {"fsdp": "hybrid_shard offload", "seq_parallel_size": 2, "per_device_max_tokens": 300}
    assert_parity(4, [case(tmp_path, models["nine"], awkward_rows(5), **options)], per_node=2)


def large_blocks_everywhere():
    """So that cuDNN takes the blocks of tiny documents, and stand-ins take the place of kernels that cannot run."""
    Cudnn.__init__.__defaults__ = (torch.ops.aten, 0)
    use_cuda_wrappers()


def test_one_rank(tmp_path, model_dir):
    """`make quick` runs this. It stays in the test's own process, which saves starting ranks."""
    check(*case(tmp_path, model_dir, [*book_rows(2, 2), *awkward_rows(0, 4)], per_device_max_tokens=400))


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_kernels(tmp_path, models, ranks):
    real = torch.cuda.device_count() >= ranks
    need = real and kernel_need(torch.device("cuda"), torch.bfloat16, 4, 2, 16)
    kernels = [
        name for name in ("flash2", "flash3", "flash4", "cudnn") if not real or not KERNELS[name].objection(need)
    ]
    variants = [("nine", "lean", "full_shard", False), ("qwen3", "none", "", True)]
    cases = [
        case(
            tmp_path, models[name], awkward_rows(seed), seq_parallel_size=ranks, bf16=bf16 or real, memory_level=level,
            fsdp=fsdp, attention_kernel=kernel,
        )
        for seed, (kernel, (name, level, fsdp, bf16)) in enumerate(itertools.product(kernels, variants))
    ]  # fmt: skip
    # At the same weights, a gradient shows the kernel's own error. In bf16, three free steps drift as much again.
    assert_parity(ranks, cases, large_blocks_everywhere, in_step=True)


def _compiled(cases):
    small_tiles()
    for rows, settings in cases:
        check(rows, settings)
    for stage in (LlamaSplit.project, LlamaSplit.finish):
        compilations = len(torch._dynamo.eval_frame._debug_get_cache_entry_list(stage.__code__))
        assert 2 <= compilations <= 3, f"{stage}: {compilations}; forward and backward take one each"


@pytest.mark.slow
def test_torch_compile_over_20_steps_of_different_lengths(tmp_path, models):
    rows = [row for length in range(20, 220, 10) for row in book_rows(1, 1, length, seed=length)]
    options = {"global_batch_size": 1, "max_steps": 20, "learning_rate": 1e-4, "memory_level": "sparse"}
    Ranks(1, _compiled, [case(tmp_path, models["qwen3"], rows, torch_compile=True, **options)]).wait()


@pytest.mark.parametrize(("ranks", "sequence", "ring"), [core(2, 2, 2), slow(4, 4, 4), (4, 4, 2), slow(4, 2, 2)])
def test_ring(tmp_path, models, ranks, sequence, ring):
    layout = {"seq_parallel_size": sequence, "ring_size": ring, "fsdp": "full_shard"}
    cases = [
        case(tmp_path, models["nine"], awkward_rows(ranks), memory_level="lean", per_device_max_tokens=500, **layout),
        case(tmp_path, models["llama"], book_rows(), memory_level="none", **layout),
        case(tmp_path, models["llama"], book_rows(), memory_level="light", bf16=True, **layout),
    ]
    assert_parity(ranks, cases, use_flash_attn)


def test_ring_is_refused_without_flash_attn(settings):
    message = start(settings | {"seq_parallel_size": 2, "ring_size": 2}, 2, env={"CUDA_VISIBLE_DEVICES": ""}).refusal()
    assert "flash-attn" in message and "set ring_size 1" in message
