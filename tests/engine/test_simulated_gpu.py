"""The product on the simulated GPU: the CPU's bits, with no tensor in the wrong place and no race."""

import gc
import json
import os
import re
import sys
import time
from collections import Counter
from unittest import mock

import pytest
import simulator
import torch
from families import INSTALLED, make_family
from parity import LEVELS
from plain_objectives import OWN
from quantized_models import LORA_ON_EXPERTS, PUBLISHED
from ranks import ROOT, TORCHRUN, Ranks, run
from simulator import cases, device
from simulator.cases import ask, doctor, job, learn, on_card, resume, score, teach, train, train_online
from tiny import book_chats, book_rows, flags, metadata_of, metrics_of, write_jsonl

from finetune import Learner, Trainer
from finetune.data.records.prompts import Prompt
from finetune.engine import dither
from finetune.engine.attention import blocks, isolated_check
from finetune.engine.decoding.sampler import Sampling
from finetune.engine.layers.experts import BUCKETS
from finetune.run.steps import Steps
from finetune.sampling.episodes import Episode, Player
from finetune.support.pages import HostPages

pytestmark = pytest.mark.sim

LORA = {"lora_r": 2}
QLORA = LORA | {"load_in_4bit": True}
ALORA = LORA | {"alora_invocation_string": "<|im_start|><|im_end|>"}
SHARD = {"fsdp": "full_shard"}
OFFLOAD = {"fsdp": "full_shard offload"}
ULYSSES = SHARD | {"seq_parallel_size": 2}
CHUNKS = {"chunk_tokens": 60}
PARKED = CHUNKS | {"memory_level": "offload"}
SAMPLES = {"sample_prompts": ["is it true?", "why not?"], "sample_max_new_tokens": 3}
TEACHER = {"objective": "distill", "teacher_name_or_path": "other"}
UNUSUAL = ["qwen3_moe", "qwen3_5_text", "gpt_oss", "gemma4", "deepseek_v3"]

ONE_RANK = {
    "chunks-parked": on_card(9, job(train, **PARKED)),
    "alora-parked": job(train, **ALORA, **PARKED, lora_dropout=0.2),
    "dpo-offload": job(train, objective="dpo", **OFFLOAD),
    "resume-offload": job(resume, **OFFLOAD),
    "parked-qwen3_5_text": job(train, kind="qwen3_5_text", rows="awkward", max_steps=1, **PARKED),
    "qlora-gpt_oss": job(train, kind="gpt_oss", **QLORA, **LORA_ON_EXPERTS, **SAMPLES),
    "idle-experts-on-blackwell": on_card(10, job(train, kind="qwen3_moe")),
    "ask-deepseek_v3": job(ask, kind="deepseek_v3"),
    "eval-offload": job(score, **OFFLOAD),
    "teacher-prompt": job(teach, **LORA),
}
TWO_RANKS = {
    "ulysses-4bit": job(train, **ULYSSES, **QLORA, memory_level="sparse"),
    "ulysses-parked": job(train, **ULYSSES, **PARKED),
    "online-tools": job(train_online, tools="online:tide", max_turns=2, kl_coefficient=0.1, **OFFLOAD),
    "spread-experts": job(train, kind="qwen3_moe", expert_parallel_size=2, **SHARD, **SAMPLES),
}
MORE_ON_ONE_RANK = {
    **{f"level-{level}": job(train, memory_level=level) for level in LEVELS},
    "fp32": job(train, bf16=False),
    "awkward": job(train, rows="awkward"),
    "portable": job(train, attention_kernel="portable"),
    "offload": job(train, **OFFLOAD, **SAMPLES),
    "offload-fp32": job(train, bf16=False, **OFFLOAD),
    "offload-micro-batches": job(train, per_device_max_tokens=200, share_prefixes=False, **OFFLOAD),
    "offload-lora": job(train, **OFFLOAD, **LORA),
    "offload-4bit": job(train, **OFFLOAD, **QLORA),
    "chunks": job(train, **CHUNKS),
    "lora": job(train, **LORA),
    "lora-head": job(train, lora_modules_to_save="lm_head embed_tokens", **LORA),
    "alora": job(train, **ALORA),
    "4bit": job(train, memory_level="sparse", **QLORA),
    "extras": job(train, dataloader_num_workers=1, cuda_empty_cache=True, profile_steps=1, memory_level="auto"),
    "selective": job(train, objective="selective", teacher_name_or_path="other", selection_ratio=0.5),
    "distill": job(train, **TEACHER),
    "distill-offload": job(train, dataloader_num_workers=1, **TEACHER, **OFFLOAD),
    "dpo": job(train, objective="dpo"),
    "dpo-lora": job(
        train, objective="dpo", reference_name_or_path="other", per_device_max_tokens=130, **LORA, **CHUNKS
    ),
    "dpo-workers": job(train, kind="gemma3_text", objective="dpo", dataloader_num_workers=1, **PARKED),
    "policy-gradient": job(train, objective="policy_gradient"),
    "online-4bit": job(train_online, kl_coefficient=0.1, **QLORA),
    "own-loss": job(train, objective=OWN),
    **{f"family-{kind}": job(train, kind=kind, **SAMPLES) for kind in INSTALLED},
    **{f"hopper-{kind}": on_card(9, job(train, kind=kind, **SAMPLES)) for kind in UNUSUAL},
    **{f"chunks-parked-{kind}": job(train, kind=kind, rows="awkward", **PARKED) for kind in UNUSUAL},
    **{f"4bit-{kind}": job(train, kind=kind, **QLORA, **SAMPLES) for kind in UNUSUAL},
    **{f"offload-{kind}": job(train, kind=kind, **OFFLOAD, **SAMPLES) for kind in UNUSUAL},
    **{f"published-{kind}": job(train, kind=kind, **LORA) for kind in PUBLISHED},
    **{f"ask-{kind}": job(ask, kind=kind) for kind in ["llama", *UNUSUAL[:-1]]},
    "ask-alora": job(ask, alora_invocation_string="<|im_start|>", **LORA),
    "ask-4bit": job(ask, **QLORA),
    "resume": job(resume),
    "resume-4bit": job(resume, **QLORA),
    "learner": job(learn),
    "learner-offload": job(learn, **OFFLOAD),
    "learner-4bit": job(learn, **QLORA),
    "learner-hybrid": job(learn, kind="qwen3_5_text"),
    "eval-sharded": job(score, **SHARD),
    "doctor": doctor,
    "deterministic": job(train, trainer_args={"full_determinism": True}),  # Last, since it changes the process.
}
MORE_ON_TWO_RANKS = {
    "ulysses": job(train, **ULYSSES, **SAMPLES),
    "replicas": job(train, fsdp=""),
    "shards": job(train, rows="awkward", memory_level="sparse", **SHARD),
    "shard_grad_op": job(train, fsdp="shard_grad_op"),
    "ulysses-offload": job(train, **ULYSSES | OFFLOAD, **SAMPLES),
    "ulysses-alora": job(train, **ULYSSES, **ALORA),
    "ulysses-dpo": job(train, objective="dpo", **ULYSSES),
    "tensor": job(train, tensor_parallel_size=2, **SHARD, **SAMPLES),
    "tensor-offload": job(train, tensor_parallel_size=2, **OFFLOAD),
    "tensor-lora": job(train, tensor_parallel_size=2, **SHARD, **LORA),
    "ring": job(train, ring_size=2, **ULYSSES),
    "distill": job(train, **SHARD, **TEACHER),
    **{f"ulysses-{kind}": job(train, kind=kind, **ULYSSES) for kind in UNUSUAL},
    "spread-experts-4bit": job(train, kind="gpt_oss", expert_parallel_size=2, **ULYSSES, **QLORA, **LORA_ON_EXPERTS),
    "replicas-4bit": job(train, fsdp="", **QLORA),
    "shards-4bit-fp32": job(train, bf16=False, **SHARD, **QLORA),
    **{f"shards-{kind}": job(train, kind=kind, **SHARD, **LORA) for kind in ("mxfp4", "fp8", "nf4")},
    "resume": job(resume, **ULYSSES),
    "learner": job(learn, **ULYSSES),
    "doctor": doctor,
}
JOBS = {1: ONE_RANK | MORE_ON_ONE_RANK, 2: TWO_RANKS | MORE_ON_TWO_RANKS}


def on_simulated_gpus(ranks, function, *arguments):
    device.build()
    env = {simulator.GENERATION_VARIABLE: 8, "CUDA_VISIBLE_DEVICES": ""}
    Ranks(ranks, function, *arguments, env=env).wait(timeout=580)


def _run_jobs(folder, names):
    cases.prepare_rank()
    bench = cases.Bench(folder)
    report = []
    for name in names:
        started = time.time()
        problems = cases.problems_of(bench, name, JOBS[bench.ranks][name])
        print(f"{name}: {'FAILED' if problems else 'the same bits'} in {time.time() - started:.0f} s", flush=True)
        report += [f"{name}: {problem}" for problem in problems]
    assert not report, "\n".join(report)


def _launches(ranks, names, count=1, marks=()):
    """Deal jobs to several launches. The environment's SIM_JOBS, a regular expression, chooses among them."""
    chosen = [name for name in names if re.fullmatch(os.environ.get("SIM_JOBS", ".*"), name)]
    parts = filter(None, (chosen[start::count] for start in range(count)))
    return [pytest.param(ranks, part, id=f"{ranks}-from-{part[0]}", marks=marks) for part in parts]


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        *_launches(1, ONE_RANK),
        *_launches(2, TWO_RANKS),
        *_launches(1, MORE_ON_ONE_RANK, 4, pytest.mark.slow),
        *_launches(2, MORE_ON_TWO_RANKS, 2, pytest.mark.slow),
    ],
)
def test_jobs_give_the_bits_of_the_cpu(tmp_path, ranks, names):
    on_simulated_gpus(ranks, _run_jobs, tmp_path, names)


def _plant_faults(folder):
    cases.prepare_rank()
    bench = cases.Bench(folder)
    offsets_on_host = mock.patch.object(
        blocks, "to_device", lambda values, _, dtype=None: torch.tensor(values, dtype=dtype)
    )
    read_before_arrival = mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu", non_blocking=True))
    no_wait_for_copies = mock.patch.object(HostPages, "wait", lambda pages, event: None)
    for name, plant, settings, wanted in [
        ("race", no_wait_for_copies, {"memory_level": "offload"}, "on another stream"),
        ("early-read", read_before_arrival, {}, "not finite"),
        ("placement", offsets_on_host, {}, "fault: _flash_attention_forward got a tensor on cpu"),
    ]:
        with plant:
            problems = cases.problems_of(bench, name, job(train, max_steps=1, **settings))
        assert any(wanted in problem for problem in problems), (name, problems)
        assert not any(problem.startswith("on the cpu") for problem in problems), "the CPU cannot see these"


def test_planted_faults_are_caught(tmp_path):
    on_simulated_gpus(1, _plant_faults, tmp_path)


def _fork_workers_beside_garbage(folder):
    cases.prepare_rank()
    bench = cases.Bench(folder)
    gc.disable()  # So that the first Trainer's pinned memory is still garbage when the second one's worker forks.
    Trainer(bench.recipe(folder / "first", max_steps=1, **PARKED)).train()
    plan = Steps.plan
    trainer_process = os.getpid()

    def collect_and_plan(steps, step):
        if os.getpid() != trainer_process:
            gc.collect()
        return plan(steps, step)

    with mock.patch.object(Steps, "plan", collect_and_plan):
        assert Trainer(bench.recipe(folder / "second", dataloader_num_workers=1)).train().global_step == 2


def test_a_loader_worker_frees_no_pinned_memory(tmp_path):
    on_simulated_gpus(1, _fork_workers_beside_garbage, tmp_path)


def _learner(folder, kind, config, **settings):
    model = make_family(folder / "-".join(map(str, [kind, *config.values()]))[:100], kind, **config)
    usual = {"bf16": True, "memory_level": "lean", "per_device_max_tokens": 2**14, "log_level": "error"}
    return Learner(model, **usual | settings)


def _examples(book, claims=4):
    return [{"input_ids": ids, "mask": mask} for ((ids, mask),) in book_rows(1, claims, book)]


def _count(action):
    """Count the notes of each kind, and the launches of each operator."""
    with device.counting() as notes:
        action()
    counts = Counter()
    for note, count in notes.items():
        counts[note.kind] += count
        counts[note.description] += count
    return counts


def _per_layer(folder, kind, config_for, examples, **settings):
    """Count what one more layer adds to a micro-batch. `config_for` gives the config for a number of layers."""
    counts = []
    for layers in (2, 3):
        learner = _learner(folder, kind, {"num_hidden_layers": layers} | config_for(layers), **settings)
        learner.forward_backward(_examples(20))  # Caches on the device fill here.
        counts.append(_count(lambda learner=learner: learner.forward_backward(examples)))
    return counts[1] - counts[0]


def _hybrid(layers):
    """Keys over 32 wide go through the delta rule as those of real models do."""
    return {"layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"], "linear_key_head_dim": 40}


def _count_in_training(folder):
    isolated_check.check_in_child = isolated_check._check_here
    found = {}
    for name, settings in {"dense": {}, "dense, in chunks on the host": PARKED | {"chunk_tokens": 300}}.items():
        found[name] = _per_layer(folder, "llama", lambda _: {}, _examples(1024), **settings)
        assert found[name]["launch"] and not found[name]["wait"], name

    def qwen(experts):
        return lambda _: {"num_experts": experts, "mlp_only_layers": []}

    def gpt_oss(layers):
        return {"num_local_experts": 128, "layer_types": ["full_attention"] * layers}

    for name, kind, config in [
        ("32", "qwen3_moe", qwen(32)),
        ("128", "qwen3_moe", qwen(128)),
        ("stock", "gpt_oss", gpt_oss),
    ]:
        counts = found[f"experts, {name}"] = _per_layer(folder, kind, config, _examples(512))
        assert counts["wait"] == 2 and not counts["_grouped_mm"] and 0 < counts["bmm"] <= 8 * BUCKETS, (name, counts)
    with mock.patch.object(device.card, "major", 9):
        counts = found["experts on Hopper"] = _per_layer(folder, "qwen3_moe", qwen(128), _examples(512))
        assert (counts["_grouped_mm"], counts["wait"]) == (7, 0)

    parked = PARKED | {"chunk_tokens": 300}
    counts = found["linear, in chunks on the host"] = _per_layer(
        folder, "qwen3_5_text", _hybrid, _examples(1024), **parked
    )
    assert counts["upload"] and counts["download"] and not counts["wait"]

    learner = _learner(
        folder,
        "qwen3_5_text",
        {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2, "linear_key_head_dim": 40},
    )
    short, long = (
        _count(lambda book=book: learner.forward_backward(_examples(book, 1)))["launch"] for book in (100, 4196)
    )
    found["linear, for each 1,024 tokens"] = Counter(launch=(long - short) / 2 / 4)
    assert 0 < (long - short) / 2 / 4 <= 914 / 4

    touched = set()
    add_noise = dither.add_noise

    def record_device(name, shard, values):
        touched.add(values.device.type)
        add_noise(name, shard, values)

    with mock.patch.object(dither, "add_noise", record_device):
        _learner(folder, "llama", {}, **OFFLOAD).forward_backward(_examples(100))
    assert touched == {"sim"}, "offloaded weights get their noise on the device"
    for name, counts in found.items():
        print(name, {kind: counts[kind] for kind in ("launch", "wait", "upload", "download", "bmm")})


def _per_decoded_token(learner):
    episodes = [Episode(Prompt(None, each["input_ids"].astype("int32")), (n,)) for n, each in enumerate(_examples(100))]
    player = Player(learner.chat_encoder, frozenset())
    counts = [_count(lambda n=tokens: learner.play(episodes, player, Sampling(n, 1.0, 0.9))) for tokens in (3, 3, 4)]
    return counts[2] - counts[1]


def _count_in_decoding(folder):
    isolated_check.check_in_child = isolated_check._check_here
    lora = _per_decoded_token(_learner(folder, "llama", {}, **LORA))
    in_4bit = _per_decoded_token(_learner(folder, "llama", {}, **QLORA))
    assert lora["wait"] == 1 and lora["launch"] == in_4bit["launch"], "no weight is dequantized again"
    for kind in ("gemma3_text", "qwen3_5_text"):
        assert _per_decoded_token(_learner(folder, kind, {}))["wait"] == 1, kind
    print("a decoded token", lora["launch"], lora["wait"])


@pytest.mark.parametrize("count", [_count_in_training, _count_in_decoding])
def test_launches_and_waits(tmp_path, count):
    on_simulated_gpus(1, count, tmp_path)


def test_the_card_s_command_runs_on_two_devices_with_nothing_patched(settings, tmp_path):
    device.build()
    own = settings | {"max_steps": 2, "report_to": "none"}
    env = simulator.environment(tmp_path / "site") | {"CUDA_VISIBLE_DEVICES": ""}
    launch = *TORCHRUN, "--standalone", "--nproc-per-node", 2, ROOT / "finetune.py"
    said = run(*launch, "--recipe", "bookclaim.yaml", *flags(own), env=env)
    assert "The simulated device found" not in said and "passed over" not in said, said
    assert metadata_of(own["output_dir"])["kernel"].startswith("flash2"), json.dumps(metadata_of(own["output_dir"]))
    assert [line["step"] for line in metrics_of(own["output_dir"])] == [1, 2]


@pytest.mark.slow
def test_one_command_on_a_chat_file_uses_both_devices_in_bf16(model_dir, tmp_path):
    device.build()
    data = write_jsonl(tmp_path / "chats.jsonl", book_chats(8, 8))
    own = {"model": model_dir, "data": data, "output_dir": tmp_path / "run", "max_steps": 2, "global_batch_size": 8}
    env = simulator.environment(tmp_path / "site") | {"CUDA_VISIBLE_DEVICES": ""}
    said = run(sys.executable, "-m", "finetune", "train", *flags(own), env=env)
    assert "The simulated device found" not in said and "bf16 true: " in said, said
    metadata = metadata_of(own["output_dir"])
    assert (metadata["state"], metadata["layout"]["ranks"]) == ("finished", 2)
    assert metadata["kernel"].startswith("flash2")
