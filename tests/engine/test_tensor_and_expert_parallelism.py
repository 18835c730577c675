"""Tensor and expert parallelism, on real ranks."""

import json

import numpy as np
import pytest
import torch
from callbacks import During, KillAt
from common import claims, our_trainer
from configs import QWEN_35B
from families import EVEN_EXPERTS, INSTALLED, LLAMA_8B, SIX, make_family
from parity import LEVELS, ONE_CPU_STEP, assert_parity, case, small_tiles
from quantized_models import assert_equal_to_peft, dequantized
from ranks import Ranks, train, train_with
from tiny import awkward_rows, flags, make_model, trace_rows, tree_rows, weights_of, with_markers
from torch.utils._python_dispatch import TorchDispatchMode

from finetune import Learner
from finetune.engine.dither import dithered
from finetune.estimate.timing import step_traffic
from finetune.models.rounding import Rounding
from finetune.models.shards import Shard, local, shard_of

ON_EXPERTS = {"lora_r": 2, "lora_target_parameters": "experts.gate_up_proj experts.down_proj"}
FSDP = ["full_shard", "", "full_shard offload", "shard_grad_op"]


def rows_for(number):
    return [awkward_rows(number, 6), tree_rows(number, 8), trace_rows(4)][number % 3]


def varied(number):
    chunks = {"chunk_tokens": 110} if number % 3 == 2 else {}
    return {"memory_level": LEVELS[number % 5], "fsdp": FSDP[number % 4], "max_steps": 1 + (number == 0), **chunks}


@pytest.mark.parity
@pytest.mark.parametrize(
    "kinds",
    [
        ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"],
        pytest.param(
            ["mixtral", "gemma3", "smollm3", "granite", "ministral", "mistral3", "qwen3_vl"], marks=pytest.mark.slow
        ),
    ],
)
def test_tensor_parallelism(tmp_path, kinds):
    cases = []
    for number, kind in enumerate(kind for kind in kinds if kind in INSTALLED):
        biases = {"attention_bias": True, "mlp_bias": True} if kind == "llama" else {}
        own = (
            varied(number + 1)
            | {"tensor_parallel_size": 2}
            | ({"lora_r": 2, "max_steps": 2} if number % 4 == 1 else {})
        )
        cases.append(case(tmp_path, make_family(tmp_path / kind, kind, **biases), rows_for(number), **own))
    assert_parity(2, cases, small_tiles)


@pytest.mark.parity
def test_expert_parallelism(tmp_path):
    cases = []
    for number, (kind, sizes) in enumerate(item for item in EVEN_EXPERTS.items() if item[0] in INSTALLED):
        own = varied(number) | {"expert_parallel_size": 2, "seq_parallel_size": 1 + number % 2}
        own |= ON_EXPERTS | {"max_steps": 2} if kind == "gpt_oss" else {}
        cases.append(case(tmp_path, make_family(tmp_path / kind, kind, **sizes), rows_for(number), **own))
    # One rank has no tokens at all, and with two tokens, most experts get none.
    rows = [[(np.arange(length) + 9, np.arange(length) == 2)] for length in (3, 200)]
    own = {"expert_parallel_size": 2, "global_batch_size": 1, "max_steps": 2, "learning_rate": 3e-4}
    cases.append(case(tmp_path, tmp_path / "qwen3_moe", rows, memory_level="lean", **own))
    assert_parity(2, cases, small_tiles)


@pytest.mark.parity
@pytest.mark.parametrize("ranks", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_all_at_once(tmp_path, ranks):
    model = make_family(tmp_path / "model", "qwen3_moe", num_experts=8)
    sizes = {"seq_parallel_size": 2, "tensor_parallel_size": 2, "max_steps": 1}
    activated = {"lora_r": 2, "alora_invocation_string": "<|im_start|><|im_end|>", "expert_parallel_size": 2}
    cases = [
        case(tmp_path, model, tree_rows(1, 8), **varied(2) | sizes, expert_parallel_size=4),
        case(tmp_path, model, with_markers(tree_rows(2, 8)), **varied(3) | sizes | activated),
    ]
    if ranks > 4:
        cases.append(case(tmp_path, model, tree_rows(3, 8), **sizes, expert_parallel_size=8, fsdp="hybrid_shard"))
    assert_parity(ranks, cases, small_tiles, per_node=4)


@pytest.mark.parity
def test_spread_experts_in_4_bits(tmp_path):
    model = make_family(tmp_path / "model", "qwen3_moe", **SIX)
    own = ON_EXPERTS | {"load_in_4bit": True, "expert_parallel_size": 2, "memory_level": "sparse", "max_steps": 2}
    Ranks(
        2,
        assert_equal_to_peft,
        [(case(tmp_path, model, tree_rows(0, 6), **own), dequantized(model, tmp_path / "plain"))],
    ).wait()


def test_a_checkpoint_resumes_on_any_layout_and_exports_the_same_bytes(cli, settings, tmp_path):
    model = make_family(tmp_path / "model", "qwen3_moe", **SIX, intermediate_size=40)
    settings |= {"model_name_or_path": model, "save_steps": 1, "export_dtype": "bfloat16", "fsdp": "full_shard"}
    train(settings | {"output_dir": tmp_path / "unbroken"})
    train_with(settings | {"tensor_parallel_size": 2, "expert_parallel_size": 2}, KillAt(2), ranks=4, ok=False)
    train_with(settings | {"expert_parallel_size": 3}, KillAt(3), ranks=3, ok=False)
    train(settings | {"tensor_parallel_size": 2, "fsdp": ""}, ranks=2)
    for run in ("run", "unbroken"):
        cli(
            "export",
            tmp_path / run / "checkpoint-3",
            "--output_dir",
            tmp_path / f"{run}-32",
            "--export_dtype",
            "float32",
        )
    torch.testing.assert_close(weights_of(tmp_path / "run-32"), weights_of(tmp_path / "unbroken-32"), rtol=0, atol=5e-5)
    cli("export", tmp_path / "run/checkpoint-3", "--output_dir", tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()


def _dither(model, path):
    learner = Learner(model, bf16=True, fsdp="full_shard", tensor_parallel_size=1 + path.exists())
    with dithered(learner._engine, offloaded=False):
        found = {name: (shard_of(p).spans, local(p).clone()) for name, p in learner.model.named_parameters()}
    if not path.exists():
        torch.save({name: values for name, (_, values) in found.items()}, path)
    for name, wanted in torch.load(path).items():
        assert torch.equal(found[name][1], wanted[found[name][0]]), name
    ids = torch.arange(5, 40)[None]
    with torch.no_grad():  # a callback may call the stock model
        logits = learner.model(ids).logits[0, :-1].float()
    stock = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(learner.forward([{"input_ids": ids[0]}])[0], stock, rtol=0, atol=0.1)


def test_bf16_computes_with_the_same_weights_on_any_layout(model_dir, tmp_path):
    for ranks in (1, 2):
        Ranks(ranks, _dither, model_dir, tmp_path / "weights.pt").wait()


class Sent(TorchDispatchMode):
    """The bytes that this rank, one of two, hands to the other."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, groups = function.__name__, [x for x in args if isinstance(x, torch.ScriptObject)]
        if function.namespace == "c10d" and torch.distributed.ProcessGroup.unbox(groups[0]).size() > 1:
            if "alltoall" in name:
                self.total += args[1].nbytes * (1 - args[4][torch.distributed.get_rank()] / max(1, sum(args[4])))
            elif "allreduce" in name:
                self.total += args[0][0].nbytes
            else:
                self.total += args[1].nbytes / (2 if "reduce_scatter" in name else 1)
        return function(*args, **(kwargs or {}))


def _count_bytes(folder, model):
    found = {}
    for name, own in {
        "fsdp": {},
        "experts": {"expert_parallel_size": 2},
        "tensor": {"tensor_parallel_size": 2},
    }.items():
        here, sent = folder / f"{name}-{torch.distributed.get_rank()}", Sent()
        settings = own | ONE_CPU_STEP | {"fsdp": "full_shard", "memory_level": "light", "output_dir": folder / name}
        trainer = our_trainer(here, model, claims(2, 1, 10), [During(sent)], **settings)
        trainer.train()
        found[name] = sum(trainer._learner.world.all_reduce([sent.total])) / 2
        planned = step_traffic(trainer._run, trainer._learner.memory, 2)
        assert sum(planned.values()) == pytest.approx(found[name], rel=0.1), (name, planned)
    assert found["experts"] <= found["fsdp"] / 2


def test_traffic_is_as_planned_and_spread_experts_halve_it(tmp_path):
    sizes = {"hidden_size": 64, "vocab_size": 4096, "num_experts": 32, "moe_intermediate_size": 128}
    model = make_model(tmp_path / "model", "qwen3_moe", **sizes, num_experts_per_tok=2, num_hidden_layers=4)
    Ranks(2, _count_bytes, tmp_path, model, env={"CUDA_VISIBLE_DEVICES": ""}).wait()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"tensor_parallel_size": 4}, "has 2 key heads. Sizes that work: 1, 2."),
        ("olmo2", {"tensor_parallel_size": 2}, "exact only for llama"),
        ("llama", {"tensor_parallel_size": 2, "lora_r": 2, "load_in_4bit": True}, "a quantized base"),
        ("llama", {"expert_parallel_size": 2}, "has no experts"),
        ("deepseek_v3", {"expert_parallel_size": 4}, "has 6 experts. Sizes that work: 1, 2."),
        ("llama", {"tensor_parallel_size": 8, "nodes": 2}, "must lie within one. Sizes that do: 1, 2, 4."),
    ],
)
def test_refusals(cli, settings, tmp_path, kind, changes, message):
    own = settings | changes | {"model_name_or_path": make_family(tmp_path / kind, kind)}
    assert message in cli("plan", *flags(own), "--gpus", 4, status=2)


def test_the_plan_recommends_them_only_where_they_win(cli, tmp_path):
    def advice(config, *argv):
        (tmp_path / "config.json").write_text(json.dumps(config))
        plan = cli(
            "plan", "--model_name_or_path", tmp_path, "--bf16", "--fsdp", "full_shard", "--rows", 64, "--json", *argv
        )
        return " ".join(json.loads(plan)["suggestions"])

    assert "_parallel_size" not in advice(LLAMA_8B, "--max_length", 131072, "--seq_parallel_size", 8)
    assert "less time with: --expert_parallel_size" in advice(
        QWEN_35B, "--max_length", 16384, "--seq_parallel_size", 8, "--nodes", 2
    )


def test_any_block_of_a_matrix_is_rounded_as_in_the_whole():
    whole, rounding = torch.randn(6, 10, generator=torch.Generator().manual_seed(0)), Rounding(torch.bfloat16, True)
    block = Shard((6, 10), (3, 5), (3, 5))
    assert torch.equal(rounding.apply("w", whole[block.spans], block), rounding.apply("w", whole)[block.spans])
