"""For each family and each kind of result: what the run validated is what every usual loader gives, or that fails."""

import json

import pytest
import torch
import transformers
from families import INSTALLED, make_family
from ranks import Ranks
from safetensors.torch import load_file, save_file
from tiny import chat, flags, make_adapter, make_model, metrics_of, weights_of, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, TrainerCallback

from finetune import Trainer, cli, load_recipe
from finetune.data.shards.mixture import open_dataset

peft = pytest.importorskip("peft")

ROPE = {"config_overrides": {"rope_theta": 50.0}}
MARKER = {"alora_invocation_string": "<|im_start|>assistant"}
QUICK = "llama", "gemma3", "qwen3_5", "gpt_oss", "deepseek_v3"
RESULTS = {
    "whole, rounded to bf16": {"export_dtype": "bfloat16", **ROPE},
    "rsLoRA": {"lora_r": 4, "use_rslora": True},
    "LoRA with another rope": {"lora_r": 2, **ROPE},
    "activated": {"lora_r": 2, **MARKER},
    "activated with another rope": {"lora_r": 2, **MARKER, **ROPE},
}
RECORD = chat("the book says:\n\n1. yes\n2. no " * 4, "it is true, that the book says no")
END_OF_TURN = 3


def _loss(model, ids, mask):
    ids, mask = torch.tensor(ids).long(), torch.tensor(mask)
    with torch.no_grad():
        logits = model.float().eval()(input_ids=ids[None]).logits[0]
    return torch.nn.functional.cross_entropy(logits[:-1][mask[1:]], ids[1:][mask[1:]]).item()


def _loaders(base, run, own):
    """Each way to load the result. `own` is the checkpoint's own class, which is the one that servers build."""
    fp32 = {"dtype": torch.float32}
    return {
        "its own class": lambda: own.from_pretrained(run, **fp32),
        "AutoModelForCausalLM": lambda: AutoModelForCausalLM.from_pretrained(run, **fp32),
        "AutoPeftModelForCausalLM": lambda: peft.AutoPeftModelForCausalLM.from_pretrained(run, **fp32),
        "on the base": lambda: peft.PeftModel.from_pretrained(own.from_pretrained(base, **fp32), run),
        "from adapter/": lambda: peft.PeftModel.from_pretrained(
            own.from_pretrained(run / "adapter/base"), run / "adapter"
        ),
    }


def _train_and_load(base, folder, results):
    data, has_tower = folder / "data", "text_config" in json.loads((base / "config.json").read_text())
    argv = write_jsonl(folder / "chats.jsonl", [RECORD]), "--tokenizer", base, "--max_length", 256, "--output_dir", data
    assert cli.main(["pack", *map(str, argv), "--workers", "1"]) == 0
    ((ids, mask),) = open_dataset(str(data), folder).documents(0)
    for result in results:
        run, seen = folder / result.replace(" ", "-"), []

        class Runs(TrainerCallback):
            def on_train_end(self, args, state, control, model, seen=seen, **kwargs):
                seen.extend([_loss(model, ids, mask), model.generation_config.eos_token_id])

        settings = {"max_steps": 2, "learning_rate": 0.02, "lr_scheduler_type": "constant", "dataloader_num_workers": 0}
        places = {"tokenized_mds_train": data, "tokenized_mds_validation": data, "output_dir": run}
        Trainer(load_recipe(model_name_or_path=base, **places, **settings, **RESULTS[result]), [Runs()]).train()
        validated, loaded = metrics_of(run)[-1]["eval_loss"], []
        assert END_OF_TURN in seen[1] and ("bf16" in result or seen[0] == pytest.approx(validated, rel=1e-4)), result

        for name, load in _loaders(
            base, run, AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        ).items():
            try:
                model = load()
            except (OSError, ValueError):
                continue
            if "activated" in result and not isinstance(model, peft.PeftModel):
                continue  # transformers' own loader knows no activated adapter, whoever wrote it
            assert _loss(model, ids, mask) == pytest.approx(validated, rel=1e-4), (result, name)
            assert name == "on the base" or END_OF_TURN in model.generation_config.eos_token_id, (result, name)
            loaded.append(name)
        assert loaded, result
        tokenizer = AutoTokenizer.from_pretrained(run / "adapter" if result == "activated with another rope" else run)
        text = tokenizer.apply_chat_template(RECORD["messages"], tokenize=False)
        assert tokenizer.encode(text, add_special_tokens=False) == ids.tolist(), result
        assert cli.main(["eval", str(run), "--data", str(folder / "chats.jsonl"), "--max_new_tokens", "1"]) == 0
        summary = json.loads((run / "eval/chats/summary.json").read_text())
        assert summary["model"]["loss"] == pytest.approx(validated, rel=1e-4), result
        transformers.logging.set_verbosity_error()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in INSTALLED]
)
def test_every_loader_gives_the_validated_model_or_fails(tmp_path, kind):
    results = list(RESULTS)
    if kind not in ("llama", "gemma3", "qwen3_5"):  # the others take turns
        results = results[INSTALLED.index(kind) % 3 :: 3]
    Ranks(1, _train_and_load, make_family(tmp_path / "base", kind), tmp_path, results).wait()


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_rslora_is_folded_into_alpha(cli, settings, tmp_path):
    cli("train", *flags(settings | {"lora_r": 4, "lora_alpha": 3, "use_rslora": True, "max_steps": 1}))
    stored = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert stored["lora_alpha"] == 6 and not stored.get("use_rslora")


def test_an_export_keeps_what_other_tools_read_and_what_the_source_has_in_fp32(cli, settings, tmp_path):
    base = make_model(tmp_path / "base", dtype=torch.bfloat16)
    weights, fine = load_file(base / "model.safetensors"), "model.norm.weight"
    save_file(weights | {fine: (exact := weights[fine].float() + 1e-4)}, base / "model.safetensors", {"format": "pt"})
    (base / "tokenizer.model").write_bytes(b"pieces and scores")
    own = settings | {"model_name_or_path": base, "max_steps": 2}
    cli("train", *flags(own))
    cli("export", tmp_path / "run", "--output_dir", tmp_path / "again")
    cli("train", *flags(own | {"lora_r": 2, "output_dir": tmp_path / "lora"}))
    cli("export", tmp_path / "lora", "--merge", "--output_dir", tmp_path / "merged")
    for name in ("run", "again", "merged"):
        assert [key for key, x in weights_of(tmp_path / name).items() if x.dtype == torch.float32] == [fine]
        assert (tmp_path / name / "tokenizer.model").read_bytes() == b"pieces and scores"
    assert torch.equal(weights_of(tmp_path / "merged")[fine], exact)


@pytest.mark.parametrize("more", [{}, {"max_position_embeddings": 2048}])
def test_yarn_scales_from_the_sources_length(cli, settings, tmp_path, more):
    base, yarn = make_model(tmp_path / "base", max_position_embeddings=512), {"rope_type": "yarn", "factor": 4.0}
    own = {"model_name_or_path": base, "max_steps": 1, "config_overrides": {"rope_scaling": yarn, **more}}
    cli("train", *flags(settings | own))
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert (config["rope_scaling"]["original_max_position_embeddings"], config["max_position_embeddings"]) == (
        512,
        2048,
    )


def test_a_merge_keeps_the_generation_settings_and_the_alpha_pattern(cli, tmp_path):
    base = make_family(tmp_path / "base", "gemma3")
    (base / "generation_config.json").write_text('{"eos_token_id": [1, 3], "do_sample": true, "temperature": 0.6}')
    pattern = {"model.language_model.layers.1.self_attn.q_proj": 40}
    config = peft.LoraConfig(
        r=2, init_lora_weights=False, target_modules=r".*language_model.*q_proj", alpha_pattern=pattern
    )
    (adapted := peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)).save_pretrained(
        tmp_path / "a"
    )
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "a")
    cli("export", tmp_path / "a", "--merge", "--output_dir", tmp_path / "merged")
    merged, document = (
        AutoModelForImageTextToText.from_pretrained(tmp_path / "merged"),
        (list(range(20, 60)), [True] * 40),
    )
    assert _loss(merged, *document) == pytest.approx(_loss(adapted, *document), rel=1e-5)
    assert (merged.generation_config.eos_token_id, merged.generation_config.temperature) == ([1, 3], 0.6)


@pytest.mark.parametrize(
    ("family", "stray"),
    [
        ("llama", {"logit_scale": 0.25, "final_logit_softcapping": 1.0}),
        ("mistral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("mixtral", {"sliding_window": 9, "layer_types": ["full_attention"] * 3}),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, family, stray):
    _edit((base := make_family(tmp_path / "base", family)) / "config.json", **stray)
    Ranks(1, _train_and_load, base, tmp_path, ["rsLoRA"]).wait()


@pytest.mark.skipif("gemma4_text" not in INSTALLED, reason="needs Gemma 4")
@pytest.mark.parametrize(("targets", "adapted_layers"), [(None, {0, 1}), ("q_proj", set()), ("all-linear", {0, 1, 2})])
def test_keys_that_also_make_values_are_adapted_only_on_request(cli, settings, tmp_path, targets, adapted_layers):
    own = {"model_name_or_path": make_family(tmp_path / "base", "gemma4_text"), "lora_r": 2, "max_steps": 1}
    output = cli("train", *flags(settings | own | ({"lora_target_modules": targets} if targets else {})))
    stored = " ".join(load_file(tmp_path / "run/adapter_model.safetensors"))
    assert {layer for layer in range(3) if f"layers.{layer}.self_attn.k_proj" in stored} == adapted_layers
    assert ("Serve this family's adapter merged" in output) == (targets == "all-linear")


def test_a_folder_that_loads_as_another_model_is_refused(cli, settings, tmp_path):
    tied = make_model(tmp_path / "tied", tie_word_embeddings=True)
    weights = load_file(tied / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][200] += 1
    save_file(weights, tied / "model.safetensors", {"format": "pt"})
    assert "tie_word_embeddings to false" in cli("train", *flags(settings | {"model_name_or_path": tied}), status=2)
    both = make_adapter(base := make_model(tmp_path / "both"), base)
    assert "adapter beside its weights" in cli("train", *flags(settings | {"model_name_or_path": both}), status=2)


@pytest.mark.parametrize("export_dtype", ["bfloat16", "float32"])
def test_validation_in_bf16_sees_updates_too_small_for_the_nearest_value(cli, settings, tmp_path, export_dtype):
    base = make_model(tmp_path / "base", dtype=torch.bfloat16, hidden_size=128, initializer_range=0.3)
    own = {"model_name_or_path": base, "learning_rate": 2e-5, "adam_epsilon": 1e-12, "lr_scheduler_type": "constant"}
    own |= {"tokenized_mds_validation": settings["tokenized_mds_train"], "trainer_args": {"eval_on_start": True}}
    own |= {"global_batch_size": 12, "max_steps": 4, "warmup_ratio": 0, "export_dtype": export_dtype}
    gains = []
    for bf16 in (False, True):
        cli("train", *flags(settings | own | {"bf16": bf16, "output_dir": (run := tmp_path / str(bf16))}))
        gains.append(metrics_of(run)[0]["eval_loss"] - metrics_of(run)[-1]["eval_loss"])
    assert gains[1] == pytest.approx(gains[0], rel=0.25)
