"""Each row of the table in docs/models.md, against the stock model."""

import json
import re

import numpy as np
import plain
import pytest
import torch
import transformers
from callbacks import KillAt
from configs import ACCEPTED, REFUSED
from families import ALIKE, DISTINCT, INSTALLED, LATENT, TABLE, WINDOW, make_family
from packaging.version import Version
from parity import LEVELS, assert_decodes_as, assert_parity, case, small_tiles
from ranks import train, train_with
from stand_ins import use_cuda_wrappers, use_flash_attn
from tiny import (
    assert_same_run,
    awkward_rows,
    book_rows,
    flags,
    trace_rows,
    tree_rows,
    weights_of,
)

from finetune import UserError, load_recipe
from finetune.cluster.doctor import check_recipe
from finetune.data.records.tokens import Example
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.shape import shape_of
from finetune.learner.comparison import check_training
from finetune.models.config import ModelSpec, make_spec, read_spec
from finetune.models.families import FAMILIES
from finetune.models.opening import open_model
from finetune.run.resolve import resolve
from finetune.support.launch import Launch


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_family(tmp_path_factory.mktemp(kind), kind) for kind in INSTALLED}


def test_the_table_is_true(models):
    assert {read_spec(folder).text["model_type"]: TABLE[kind].since for kind, folder in models.items()} == {
        kind: family.since for kind, family in FAMILIES.items()
    }
    for kind, folder in models.items():
        shape = shape_of(spec := read_spec(folder))
        has = shape.window, any(layer.experts for layer in shape.layers), shape.recurrence, spec.is_multimodal
        words = [word for word, x in zip(("window", "experts", "linear attention", "vision"), has, strict=True) if x]
        assert ", ".join(words) == TABLE[kind].has


@pytest.mark.parametrize("name", ACCEPTED)
def test_published_configs_are_accepted(name):
    config, billions, kinds = ACCEPTED[name]
    shape = shape_of(make_spec(config, (), training=True, untested=False))
    assert shape.parameters / 1e9 == pytest.approx(billions, abs=0.06)
    assert {layer.mixes.kind for layer in shape.layers if not layer.recurrence} == kinds


@pytest.mark.parametrize("reason", REFUSED)
def test_others_get_their_true_reason(reason):
    with pytest.raises(UserError, match=reason):
        make_spec(REFUSED[reason], (), training=True, untested=True)


def test_an_argument_of_attention_that_we_do_not_know_is_refused():
    with pytest.raises(UserError, match="its attention takes the argument 'softcap'"):
        shape_of(ModelSpec({"model_type": "gemma2", "num_hidden_layers": 2}, ""))


@pytest.mark.parity
@pytest.mark.parametrize(
    ("ranks", "levels"),
    [
        pytest.param(1, 1, marks=pytest.mark.slow),
        pytest.param(2, 1, marks=pytest.mark.core),
        pytest.param(2, 5, marks=[pytest.mark.core, pytest.mark.slow]),
    ],
)
@pytest.mark.parametrize("part", range(3))
def test_every_family(tmp_path, models, ranks, levels, part):
    cases = []
    for number, model in list(enumerate(models.values()))[part::3]:
        for seed in range(number, number + levels):
            rows = [awkward_rows(seed, 6), tree_rows(seed, 8), trace_rows(4) + book_rows(1, 3)][seed % 3]
            options = {"seq_parallel_size": 1 if levels > 1 and seed % 4 == 3 else ranks, "fsdp": "full_shard"}
            options["memory_level"] = LEVELS[(seed + ranks - 1) % len(LEVELS)]
            options["chunk_tokens"] = 150 if (seed // 3 + ranks) % 2 else None
            cases.append(case(tmp_path, model, rows, global_batch_size=len(rows), max_steps=1, **options))
    assert_parity(ranks, cases, small_tiles)


@pytest.mark.parity
@pytest.mark.core
def test_ranks_with_no_target_and_experts_with_no_token(tmp_path, models):
    # Of three ranks, the last gets only padding from the row of 4. The target is predicted from two keys: with one,
    # the gradients of queries and keys would be zero, and only rounding would be compared.
    rows = [[(np.arange(length) + 9, np.arange(length) == 2)] for length in (3, 4, 50)]
    chosen = [kind for kind in ("qwen3_moe", "mixtral", "gemma3_text", "qwen3_5_text") if kind in models]
    # With one target a step, AdamW at the usual rate magnifies rounding into the next step's gradient.
    options = {"global_batch_size": 1, "fsdp": "full_shard", "learning_rate": 3e-4}
    layouts = [{"seq_parallel_size": 3, "memory_level": "lean"}, {"seq_parallel_size": 1, "memory_level": "none"}]
    assert_parity(3, [case(tmp_path, models[kind], rows, **options, **layout) for kind in chosen for layout in layouts])


@pytest.mark.parity
def test_through_the_cuda_wrappers(tmp_path, models):
    gpu = torch.cuda.is_available()
    variants = [("gemma3_text", "flash2", gpu), ("mistral", "cudnn", True), ("qwen3_5_text", "flash2", True)]
    variants += [("gemma4", "auto" if gpu else "efficient", False), ("gpt_oss", "flash2", gpu)]
    variants += [] if gpu else [("olmo3", "flash3", False)]
    cases = [
        case(
            tmp_path,
            models[kind],
            tree_rows(1, 8),
            attention_kernel=kernel,
            bf16=bf16,
            max_steps=1,
            memory_level="lean",
        )
        for kind, kernel, bf16 in variants
    ]
    assert_parity(1, cases, use_cuda_wrappers)


@pytest.mark.parity
@pytest.mark.parametrize("kinds", [DISTINCT, pytest.param(ALIKE, marks=pytest.mark.slow)])
def test_ring(tmp_path, models, kinds):
    layout, cases = {"seq_parallel_size": 2, "ring_size": 2, "max_steps": 1, "global_batch_size": 8}, []
    for kind in kinds:
        long, short = (case(tmp_path, models[kind], book_rows(2, 4, n), **layout) for n in (90, WINDOW - 30))
        refused = {"yes": [], "within the window": [long], "no": [long, short]}[TABLE[kind].ring]
        for _, settings in refused:
            with pytest.raises(UserError, match=r"Ring attention cannot run .* Set ring_size 1"):
                resolve(load_recipe(**settings), 2, 2)
        cases += [long, short][len(refused) :][:1]
    assert_parity(2, cases, use_flash_attn)


def test_the_doctor_checks_a_hybrid_s_kernels(settings, models):
    results = check_recipe(None, settings | {"model_name_or_path": models["qwen3_5"]}, Launch())
    assert {result.status for result in results} == {"ok"}
    assert any("the delta rule" in result.detail for result in results)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("gemma3", marks=pytest.mark.core),
        pytest.param("mixtral", marks=pytest.mark.core),
        "qwen3_5",
        pytest.param("gemma4", marks=pytest.mark.slow),
    ],
)
def test_killed_resumed_elsewhere_and_exported_in_the_stored_form(cli, settings, models, tmp_path, kind):
    settings |= {"model_name_or_path": str(models[kind]), "save_steps": 1, "fsdp": "full_shard"}
    train(settings | {"output_dir": tmp_path / "unbroken"})
    train_with(settings | {"seq_parallel_size": 2}, KillAt(2), ranks=2, ok=False)
    train(settings, ranks=3)
    run = tmp_path / "run"
    assert_same_run(run, tmp_path / "unbroken", 5e-5)
    before, after = weights_of(models[kind]), weights_of(run)
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    for name in before:
        assert torch.equal(before[name], after[name]) == any(
            x in name for x in ("vis", "multi_modal", "mtp", "scalar")
        ), name
    configs = [json.loads((folder / "config.json").read_text()) for folder in (run, models[kind])]
    assert all(configs[0].get(key) == configs[1].get(key) for key in ("architectures", "model_type", "vision_config"))
    assert (run / "preprocessor_config.json").exists() == ("vision" in TABLE[kind].has)

    cli("export", run, "--output_dir", tmp_path / "again")
    torch.testing.assert_close(weights_of(tmp_path / "again"), after, rtol=0, atol=0)
    train(settings | {"init_from_checkpoint": run, "output_dir": tmp_path / "next", "max_steps": 1})
    assert weights_of(tmp_path / "next").keys() == before.keys()


@pytest.mark.core
@pytest.mark.parametrize("kind", INSTALLED)
def test_eval_equals_the_stock_model(models, kind):
    stock, prompts = plain.stock_model(models[kind]), []
    loaded = open_model(str(models[kind])).load(torch.device("cpu"), torch.float32)
    if "linear attention" in TABLE[kind].has and Version(transformers.__version__) < Version("5.27"):
        with pytest.raises(UserError, match="needs a newer cache"):
            PrefixCache(loaded)
        return
    cache = PrefixCache(loaded)
    for ((ids, mask),) in book_rows(1, 3, 600):
        wanted = -plain.log_probabilities(stock, ids, mask).detach().numpy()
        assert cache.losses(Example(ids, mask)) == pytest.approx(wanted, rel=1e-4)
        assert cache.tokens_read < 1300
        prompts += [ids[:-5], ids[: 540 - len(prompts)]]
    for together in (prompts, [prompts[0][:50], prompts[0][20:25], prompts[0][:50]]):
        assert_decodes_as(stock, cache, together)


UNTESTED = {
    "cohere": {},
    "gpt_neox": {},
    "granitemoe": {"num_local_experts": 3},
    "deepseek_v2": LATENT | {"topk_method": "greedy"},
    "glm4_moe": {key: x for key, x in LATENT.items() if not re.search("lora|head", key)},
    "glm4_moe_lite": LATENT | {"v_head_dim": 24},
}


@pytest.mark.parity
def test_an_untested_family_trains_once_it_is_allowed(cli, tmp_path):
    cases, allowed = [], {"allow_untested_model": True, "seq_parallel_size": 2, "fsdp": "full_shard"}
    for kind, own in UNTESTED.items():
        rows, settings = case(tmp_path, make_family(tmp_path / kind, kind, **own), tree_rows(2, 8), max_steps=2)
        assert "--allow_untested_model true" in cli("train", *flags(settings), status=2)
        cases.append((rows, settings | allowed))
    assert_parity(2, cases)


def test_an_untested_family_that_would_be_wrong_is_refused(cli, settings, tmp_path):
    def spec(name, **values):
        (tmp_path / name).write_text(json.dumps(values))
        return read_spec(tmp_path / name, untested=True)

    # It scales queries by their place in the tensor, and not by their position.
    by_place = {"layer_types": ["full_attention"] * 4, "no_rope_layers": [0] * 4, "moe_layers": [], "attn_scale": 1.0}
    with pytest.raises(
        UserError, match=r"'llama4_text' is refused: .* differs from the stock model's .* Its loss differs"
    ):
        check_training(spec("a.json", model_type="llama4_text", num_hidden_layers=4, **by_place))
    config = spec("b.json", model_type="bloom") and tmp_path
    (tmp_path / "b.json").rename(config / "config.json")
    message = cli("train", *flags(settings | {"model_name_or_path": config, "allow_untested_model": True}), status=2)
    assert "'bloom' is refused: " in message and "transformers' attention functions" in message
