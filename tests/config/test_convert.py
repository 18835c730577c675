"""Other trainers' configs become recipes, and a recipe's mistakes come all at once."""

import json

import pytest
import yaml
from tiny import book_chats, metrics_of, write_jsonl

from finetune import Recipe, load_recipe
from finetune.support.errors import UserError

AXOLOTL = {
    "base_model": "org/model",
    "datasets": [{"path": "chats.jsonl", "type": "chat_template", "field_messages": "dialogue"}],
    "output_dir": "out",
    "sequence_len": 4096,
    "sample_packing": True,
    "adapter": "qlora",
    "load_in_4bit": True,
    "lora_r": 4,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "lora_target_linear": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "num_epochs": 2,
    "optimizer": "adamw_bnb_8bit",
    "lr_scheduler": "cosine",
    "learning_rate": 2e-4,
    "warmup_steps": 0.1,
    "bf16": "auto",
    "deepspeed": "zero3.json",
    "wandb_project": None,
    "my_own_key": "a\nlearning_rate: 1",
    "hf_token": "hunter2hunter2",
}


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(config, status=0):
        (tmp_path / "theirs.yml").write_text(yaml.safe_dump(config))
        output = cli("convert", "theirs.yml", "--output", "recipe.yaml", status=status)
        return output if status else (load_recipe("recipe.yaml"), (tmp_path / "recipe.yaml").read_text())

    return run


def test_an_axolotl_config_keeps_its_meaning_and_every_key_is_accounted_for(convert):
    recipe, text = convert(AXOLOTL)
    assert (recipe.model_name_or_path, recipe.data, recipe.load_in_4bit) == ("org/model", ["chats.jsonl"], True)
    assert (recipe.lora_r, recipe.lora_alpha, recipe.learning_rate, recipe.warmup_ratio) == (4, 16, 2e-4, 0.1)
    assert (recipe.per_device_train_batch_size, recipe.num_train_epochs) == (8, 2)
    assert recipe.data_options == {"messages_field": "dialogue", "max_length": "4096", "validation_fraction": "0"}
    _, changed, carried, not_needed = text.partition("\n\n")[0].split("\n#\n")
    for key in AXOLOTL:
        assert sum(f"#   {key}: " in part for part in (changed, carried, not_needed)) == 1, key
    assert all(key in changed for key in ("optimizer", "sample_packing", "my_own_key"))
    assert recipe.lora_dropout == 0.05
    assert "deepspeed" in not_needed and "hunter2" not in text


@pytest.mark.parametrize(("on_inputs", "masks"), [(True, False), (False, None)])
def test_training_on_the_prompts_is_carried_over(convert, on_inputs, masks):
    assert convert(AXOLOTL | {"train_on_inputs": on_inputs})[0].apply_instruct_masks is masks


def test_a_llamafactory_config_finds_its_data_and_keeps_its_defaults(convert, tmp_path):
    (tmp_path / "data").mkdir()
    listed = {"mine": {"file_name": "pairs.json", "columns": {"prompt": "ask", "chosen": "chosen"}}}
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(listed))
    config = {"model_name_or_path": "org/model", "stage": "dpo", "dataset": "mine", "lora_target": "all"}
    recipe, _ = convert(config | {"pref_beta": 0.3, "pref_loss": "ipo", "eval_steps": 5})
    assert (recipe.objective, recipe.beta, recipe.loss_type) == ("dpo", 0.3, ["ipo"])
    assert (recipe.data, recipe.data_options["prompt_field"]) == (["data/pairs.json"], "ask")
    assert (recipe.lora_r, recipe.lora_target_modules, recipe.eval_steps) == (8, ["all-linear"], None)
    assert (recipe.num_train_epochs, recipe.lr_scheduler_type, recipe.learning_rate) == (3, "linear", 5e-5)


def test_a_converted_trl_config_trains(convert, cli, model_dir):
    write_jsonl("chats.jsonl", book_chats(2, 4))
    config = {"model_name_or_path": str(model_dir), "dataset_name": "chats.jsonl", "output_dir": "out"}
    recipe, _ = convert(config | {"per_device_train_batch_size": 4, "lora_r": 2, "use_liger_kernel": True})
    assert recipe.lora_r is None
    cli("train", "--recipe", "recipe.yaml")
    rates = [line["learning_rate"] for line in metrics_of("out")]
    assert rates == pytest.approx([2e-5 * (6 - step) / 6 for step in range(6)])


@pytest.mark.parametrize(
    ("more", "named"),
    [({"rl": "kto"}, "kto"), ({"reward_model": True}, "a reward model"), ({"image_size": 512}, "images")],
)
def test_another_method_is_refused_by_name(convert, tmp_path, more, named):
    assert named in convert(AXOLOTL | more, status=2)
    assert not (tmp_path / "recipe.yaml").exists()


def test_nothing_is_overwritten_and_train_points_to_convert(convert, cli):
    convert(AXOLOTL)
    assert "recipe.yaml exists" in convert(AXOLOTL, status=2)
    assert "finetune convert theirs.yml --output" in cli("train", "--recipe", "theirs.yml", status=2)


def test_all_of_a_recipe_s_mistakes_come_at_once_with_their_way_forward():
    mistakes = {"fp16": True, "lerning_rate": 1, "optim": "muon", "bf16": "auto", "warmup_steps": 0.1, "seed": -1}
    with pytest.raises(UserError) as refusal:
        load_recipe(**mistakes, lr_scheduler_type="cosine_with_min_lr", lora_dropout=1, skip_bad="maybe")
    message = str(refusal.value)
    advice = ["Set bf16", "'learning_rate'", "AdamW", "true or false", "warmup_ratio", "at least 0", "min_lr_ratio"]
    assert all(words in message for words in advice), message
    assert len(message.splitlines()) == 11 and "Input should" not in message


def test_the_recipe_class_gives_the_same_advice():
    with pytest.raises(ValueError, match="no prefix could be shared"):
        Recipe(neftune_noise_alpha=5)
    with pytest.raises(UserError, match=r"^Bad setting: data: it needs names.*SFTTrainer"):
        load_recipe(data=[{"text": "a"}, {"text": "b"}])
