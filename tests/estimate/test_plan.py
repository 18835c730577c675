"""`finetune plan`: its estimates and its suggestions."""

import importlib.metadata
import json
import types

import pytest
from families import LLAMA_8B, make_family
from ranks import train
from tiny import flags, make_tokenizer, metrics_of

from finetune import Recipe
from finetune.config.layout import Layout
from finetune.engine.attention.kernels.delta import FlaDelta
from finetune.engine.fitting import choose
from finetune.engine.memory import Demand, MemoryModel
from finetune.engine.parallel.apply import likely_kernels
from finetune.engine.shape import shape_of
from finetune.models.adapter import Adapter
from finetune.models.config import ModelSpec, read_spec

BOOK = Demand(131072, 262, 0, 131072)


@pytest.fixture
def plan(cli, tmp_path):
    """For the 8B model, of which there is only a config."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return lambda *argv, **options: cli(
        "plan", "--recipe", "bookclaim.yaml", "--model_name_or_path", tmp_path, *argv, **options
    )


def test_the_main_job(plan):
    found = json.loads(plan("--max_length", 131072, "--rows", 15600, "--json"))
    assert found["fits"] and found["steps"] == 7800 and found["longest_row"] > 131072
    assert found["host_memory"]["total"] > 16 * 8.0e9 and found["disk_bytes"] == pytest.approx(3 * 96.4e9, rel=0.01)
    parts = found["hours_by_part"]
    assert parts["arithmetic"] + parts["recomputation"] == pytest.approx(found["flops"] / (8 * 312e12 * 0.4) / 3600)
    assert found["hours"] == pytest.approx(sum(parts.values())) and min(parts["communication"], parts["offload"]) > 0
    assert (
        json.loads(plan("--max_length", 131072, "--rows", 15600, "--json", "--fsdp", "auto_wrap"))["hours"]
        < found["hours"]
    )
    assert "Drop it: --fsdp auto_wrap" in found["suggestions"][0]


def test_what_does_not_fit_gets_a_remedy_that_does(plan):
    argv = "--max_length", 131072, "--rows", 16, "--fsdp", "", "--seq_parallel_size", 1, "--memory_level", "none"
    assert "DOES NOT FIT" in plan(*argv)
    remedy = json.loads(plan(*argv, "--json"))["suggestions"][0].removeprefix("It fits with: ").split()
    assert json.loads(plan(*argv, *remedy, "--json"))["fits"]
    assert "Did you mean 'H200'" in plan("--gpu", "H2000", status=2)


def test_savings_from_book_lengths(plan, tmp_path):
    (tmp_path / "books.json").write_text(json.dumps([[91000, 32]] * 10))
    found = json.loads(plan("--books", tmp_path / "books.json", "--json"))
    for saving in found["savings"]:
        size = saving["prefix_group_size"]
        assert saving["token_saving"] == pytest.approx(size * 91150 / (91000 + size * 150), rel=0.1)
    ring = json.loads(plan("--books", tmp_path / "books.json", "--ring_size", 2, "--json"))
    assert {saving["token_saving"] for saving in ring["savings"]} == {1} and "Under a ring" in ring["suggestions"][-1]
    (tmp_path / "books.json").write_text("[[1, 0]]")
    assert "[tokens, examples] pair" in plan("--books", tmp_path / "books.json", status=2)


def test_the_plan_counts_what_training_then_does(cli, settings):
    argv = flags(settings | {"prefix_group_size": 2})
    found = json.loads(cli("plan", *argv, "--gpus", 1, "--json"))
    cli("train", *argv)
    lines = metrics_of(settings["output_dir"], None)
    assert [found[key] for key in ("tokens", "computed_tokens")] == [
        sum(line[key] for line in lines) for key in ("tokens", "computed_tokens")
    ]


def test_auto_recomputes_only_what_it_must():
    model = MemoryModel(shape_of(ModelSpec(LLAMA_8B, "")), Recipe(bf16=True), Layout(8, 8, 1, 8, 2), False, BOOK)
    plans = [choose(model, gibibytes * 2**30) for gibibytes in (200, 67, 40, 30, 25, 1)]
    assert [sorted(set(plan.levels)) for plan in plans] == [
        ["none"],
        ["light", "none"],
        ["lean", "light"],
        ["lean", "sparse"],
        ["lean", "offload"],
        ["offload"],
    ]
    faster = model.plan((*plans[1].levels[1:], "none"))
    assert model.footprint(plans[1]).peak <= 67 * 2**30 < model.footprint(faster).peak
    assert not any(plan.chunk_tokens or plan.stores_on_host for plan in plans)


def test_the_host_bounds_a_row_in_chunks(plan):
    one = "--gpus", 1, "--lora_r", 16, "--fsdp", "", "--max_length", 10**6, "--rows", 2, "--json"
    found = json.loads(plan(*one, "--host_memory", "512G"))
    assert found["fits"] and found["chunk_tokens"] and found["longest_row"] > 10**6
    stored = found["host_memory"]["stored keys"] + found["gpu_memory"]["stored keys"]
    assert stored == pytest.approx(10**6 * 32 * 2048 * (2 + 4), rel=0.03)
    assert not json.loads(plan(*one, "--host_memory", "256G"))["fits"]


def test_a_card_that_the_weights_all_but_fill_takes_chunks_and_offloads_them():
    shape, claims = shape_of(ModelSpec(LLAMA_8B, "bfloat16", Adapter({"r": 16}))), Demand(131072, 1600, 0, 131072)
    model = MemoryModel(shape, Recipe(bf16=True, lora_r=16), Layout(1, 1, 1, 1, 1), False, claims)
    found = choose(model, 20 * 2**30, 96e9)
    assert found.chunk_tokens and set(found.levels) == {"offload"} and model.footprint(found).peak <= 20 * 2**30
    assert set(choose(model, 22 * 2**30, 96e9).levels) == {"lean"}


def test_pinned_memory_and_determinism_are_counted(plan):
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    qwen_7b = shape_of(ModelSpec(LLAMA_8B | sizes | {"num_hidden_layers": 28, "vocab_size": 152064}, ""))
    model = MemoryModel(qwen_7b, Recipe(bf16=True, fsdp="full_shard offload"), Layout(8, 8, 1, 8, 2), False, BOOK)
    host = model.footprint(model.plan(("lean",) * 28)).host
    mebibytes = 28 * (2 * 8 + 2 * 1 + 3 * 64) + 2 * 512  # a rank's shards take 6.1, 0.9, 32.4 and 259.9
    assert host["weights"] == host["gradients"] == pytest.approx(mebibytes * 2**20, rel=1e-4)
    assert host["optimizer state"] == qwen_7b.parameters

    argv = "--max_length", 131072, "--rows", 4, "--memory_level", "lean", "--json"
    usual, exact = (json.loads(plan(*argv, "--trainer_args", f"full_determinism={x}")) for x in ("false", "true"))
    one_more_copy = 131072 * 4 * 128 * 4  # of the queries' gradient, for 4 heads in fp32
    assert 20 * one_more_copy < exact["gpu_memory"]["total"] - usual["gpu_memory"]["total"] <= 32 * one_more_copy
    assert "full_determinism makes" in exact["suggestions"][-1] and "full_determinism" not in str(usual["suggestions"])


def test_idle_ranks_save_no_time_and_are_named(plan, settings):
    def on(nodes, *more):
        return json.loads(
            plan("--max_length", 131072, "--rows", 64, "--fsdp", "auto_wrap", "--nodes", nodes, "--json", *more)
        )

    one, two, sixteen = on(1), on(2), on(16)
    arithmetic = [found["hours_by_part"]["arithmetic"] for found in (one, two, sixteen)]
    assert arithmetic[0] / 2 == pytest.approx(arithmetic[1]) == arithmetic[2]
    assert "idle" not in str(two["suggestions"])
    (warning,) = (text for text in sixteen["suggestions"] if "112 of the 128 ranks are idle" in text)
    flags = warning.partition("steps: ")[2].partition(".")[0].split()
    better = on(16, *flags)
    assert flags == ["--seq_parallel_size", "64", "--ring_size", "2"] and "idle" not in str(better["suggestions"])
    assert better["hours_by_part"]["arithmetic"] == pytest.approx(arithmetic[0] / 16)
    assert "1 of the 2 ranks are idle" in train(settings | {"global_batch_size": 1, "max_steps": 1}, 2).output()


def test_a_gpu_that_is_not_listed(plan):
    argv = "--max_length", 131072, "--rows", 4, "--memory_level", "lean", "--json"
    listed, own = (json.loads(plan(*argv, *more)) for more in ([], ["--gpu_memory", "40G", "--gpu_tflops", 156]))
    assert own["gpu_memory_usable"] == int(0.85 * 40 * 2**30)
    assert own["hours_by_part"]["arithmetic"] == pytest.approx(2 * listed["hours_by_part"]["arithmetic"])


def test_the_longest_row_is_one_that_fits_and_says_how(plan):
    shallow = "--config_overrides", "num_hidden_layers=2", "--gpus", 1, "--gpu", "RTX-4090", "--rows", 4, "--json"
    found = json.loads(plan("--max_length", 11000, *shallow))
    assert found["fits"] and found["longest_row"] >= found["micro_batch_tokens"]
    books = "--max_length", 131072, "--rows", 4
    free, bound = (json.loads(plan(*books, "--json", *x)) for x in ([], ["--host_memory", "300G"]))
    assert "offload" in free["longest_row_memory_level"] and free["longest_row_host_memory"] > 2**40
    assert 131072 < bound["longest_row"] < free["longest_row"] and bound["longest_row_host_memory"] <= 300 * 2**30
    assert "of 100.0 GiB: DOES NOT FIT" in plan(*books, "--host_memory", "100G")


def test_offloaded_activations_take_time(plan):
    argv = "--max_length", 131072, "--rows", 2, "--json", "--memory_level"
    lean, parked = (json.loads(plan(*argv, level))["hours_by_part"] for level in ("lean", "offload"))
    each_way = 2 * 131072 / 8 * 31 * (2 * 4096 * 2 + 32 * 4)  # a layer's input, attention output and log-sum-exp
    assert not lean["offloaded activations"]
    assert parked["offloaded activations"] == pytest.approx(2 * each_way / 12e9 / 3600)


@pytest.mark.parametrize(
    ("generation", "triton", "wanted"), [(9, "3.6.0", "torch"), (9, "3.7.1", "fla"), (8, "3.6.0", "fla")]
)
def test_the_plan_follows_the_kernel_that_will_run(monkeypatch, tmp_path, generation, triton, wanted):
    spec = read_spec(make_family(tmp_path, "qwen3_5_text", linear_key_head_dim=48, linear_value_head_dim=36))
    monkeypatch.setattr(FlaDelta, "missing", classmethod(lambda cls: None))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: [types.SimpleNamespace(version=triton)])
    shape, recipe = shape_of(spec), Recipe(bf16=True)
    assert likely_kernels(shape, recipe, Layout(1, 1, 1, 1, 1), generation)[1] == wanted
    models = [MemoryModel(shape, recipe, Layout(1, 1, 1, 1, 1), False, Demand(), (name,)) for name in ("torch", "fla")]
    plain, fast = (model.parked(("offload",) * 3, 2**14) for model in models)
    assert plain - fast == 2**14 * (6 * 48 * 36 * 4 // 4096 - 6 * 48 * 36 * 4 // 16384), (
        "the first layer keeps a state every 4,096 tokens, and not 16,384"
    )


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("bookclaim-fast.yaml", []),
        ("bookclaim-alora.yaml", ["--gpus", 1, "--tokenizer_name", "."]),
        ("bookclaim-lora.yaml", ["--gpus", 1, "--max_length", 2**20, "--rows", 2, "--host_memory", "512G"]),
    ],
)
def test_large_blocks_avoid_flash_attention_2_on_hopper(cli, tmp_path, monkeypatch, recipe, more):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "books.json").write_text(json.dumps([[tokens, 24] for tokens in (36_001, 58_313, 91_000, 125_777)]))
    make_tokenizer().save_pretrained(tmp_path)
    data = [] if "--max_length" in more else ["--books", "books.json"]

    def plan(*flags):
        return json.loads(cli("plan", "--recipe", recipe, "--model_name_or_path", ".", *data, *more, *flags, "--json"))

    best = plan("--gpu", "H100")
    slower = plan("--gpu", "H100", "--attention_kernel", "flash2")
    assert set(best["attention_kernels"]) == {"cudnn", "flash2"} and best["attention_kernels"]["cudnn"] > 0.9
    assert slower["attention_kernels"] == {"flash2": 1} and slower["hours"] > 1.2 * best["hours"]
    assert "Set attention_kernel auto" in str(slower["suggestions"])
    assert "FlashAttention-2" not in str(best["suggestions"])


def test_short_rows_stay_on_flash_attention_2_and_the_plan_says_so(plan):
    said = plan("--gpu", "B200", "--max_length", 2000, "--rows", 64)
    assert "100.0% on flash2" in said and "The `flash4` extra" in said
