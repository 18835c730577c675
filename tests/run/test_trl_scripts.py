"""A script gives the same losses and weights under TRL's trainers and under ours."""

import plain
import pytest
import torch
from ranks import Ranks, check_each
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import finetune

trl = pytest.importorskip("trl")


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


QUESTIONS = [f"the book says that it is {'true ' * number}?" for number in range(4)]
SINGLES = {
    "text": [{"text": question} for question in QUESTIONS],
    "chats": [
        {"messages": user(question) + assistant("yes") + user("is it?") + assistant("no")} for question in QUESTIONS
    ],
    "completions": [{"prompt": question, "completion": " it is false"} for question in QUESTIONS],
    "turns": [{"prompt": user(question), "completion": assistant("it is false")} for question in QUESTIONS],
}
PAIRS = {
    "texts": [{"prompt": question, "chosen": " yes it is", "rejected": " no"} for question in QUESTIONS],
    "whole": [
        {"chosen": user(question) + assistant("yes"), "rejected": user(question) + assistant("no")}
        for question in QUESTIONS
    ],
}
WITH_FLOOR = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}}
CASES = [
    ("SFT", SINGLES["text"], {"lr_scheduler_type": "cosine", "warmup_steps": 1}, {}),
    ("SFT", SINGLES["chats"], {"weight_decay": 0.1}, {"changed": True}),
    ("SFT", SINGLES["completions"], {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, {}),
    ("SFT", SINGLES["turns"], WITH_FLOOR, {"lora": True, "changed": True}),
    ("SFT", SINGLES["completions"], {"completion_only_loss": False}, {"formatted": True}),
    ("DPO", PAIRS["texts"], {"beta": 0.5}, {"reference": True}),
    ("DPO", PAIRS["whole"], {"loss_type": ["ipo"]}, {"lora": True}),
]


def _script(library, folder, model_dir, kind, records, settings, more):
    """This is a user's script. Only `library` differs between its two runs."""
    from datasets import Dataset
    from peft import LoraConfig

    model = str(model_dir)
    if more.get("changed"):
        model = AutoModelForCausalLM.from_pretrained(model_dir)
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight.mul_(3)
    usual = {"per_device_train_batch_size": 4, "learning_rate": 3e-3, "adam_epsilon": 1e-4, "logging_steps": 1}
    config = getattr(trl, f"{kind}Config")(
        str(folder), use_cpu=True, bf16=False, save_strategy="no", **usual | settings
    )
    options = {}
    if more.get("formatted"):
        records = [{"question": record["prompt"]} for record in records]
        options = {"formatting_func": lambda record: record["question"] + " yes"}
    if more.get("reference"):
        options["ref_model"] = AutoModelForCausalLM.from_pretrained(model_dir)
        options["ref_model"].model.norm.weight.data *= 2
    if more.get("lora"):
        options["peft_config"] = LoraConfig(r=2, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    trainer = getattr(library, f"{kind}Trainer")(
        model=model,
        args=config,
        train_dataset=Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(model_dir),
        **options,
    )
    trainer.train()
    trainer.save_model(str(folder / "saved"))
    ids = torch.arange(20, 40)[None]
    with torch.no_grad():
        logits = [each.eval()(ids).logits for each in (trainer.model, model) if not isinstance(each, str)]
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], logits


def _compare(folder, model_dir, number):
    from safetensors.torch import load_file

    places = [folder / f"{library.__name__}-{number}" for library in (trl, finetune)]
    wanted, found = (
        _script(library, place, model_dir, *CASES[number])
        for library, place in zip((trl, finetune), places, strict=True)
    )
    assert len(found[0]) == 3 and found[0] == pytest.approx(wanted[0], rel=2e-4), (found[0], wanted[0])
    torch.testing.assert_close(found[1], wanted[1], rtol=0, atol=1e-4)
    weights = [load_file(next((place / "saved").glob("*.safetensors"))) for place in places]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)


def _compare_all(folder, model_dir):
    check_each(range(len(CASES)), lambda number: _compare(folder, model_dir, number))


def test_a_script_gives_the_losses_and_the_weights_of_trl(tmp_path, model_dir):
    Ranks(1, _compare_all, tmp_path, model_dir).wait()


def _first_loss(folder, model_dir, settings, **options):
    config = trl.SFTConfig(str(folder), use_cpu=True, bf16=False, max_steps=1, logging_steps=1, **settings)
    trainer = finetune.SFTTrainer(str(model_dir), config, train_dataset=SINGLES["completions"], **options)
    return trainer.train().training_loss, trainer


def test_with_packing_a_batch_counts_rows_whose_examples_do_not_meet(tmp_path, model_dir):
    alone, _ = _first_loss(tmp_path / "alone", model_dir, {"per_device_train_batch_size": 4})
    packed, _ = _first_loss(tmp_path / "packed", model_dir, {"per_device_train_batch_size": 1, "packing": True})
    assert packed == pytest.approx(alone, rel=1e-5)


def test_the_same_tokens_with_other_targets_are_other_data(tmp_path, model_dir):
    answers, _ = _first_loss(tmp_path / "answers", model_dir, {})
    everything, _ = _first_loss(tmp_path / "everything", model_dir, {"completion_only_loss": False})
    assert everything != pytest.approx(answers, rel=1e-3)


@pytest.mark.parametrize("kind", ["mistral3", "gemma4"])
def test_a_model_with_a_vision_tower_gets_its_adapter_on_its_own_class(tmp_path, kind):
    from families import make_family
    from peft import LoraConfig

    model = make_family(tmp_path / "model", kind)
    _, trainer = _first_loss(tmp_path / "run", model, {}, peft_config=LoraConfig(r=2, target_modules=["q_proj"]))
    learnt = {name for name, value in trainer.model.named_parameters() if "lora_B" in name and value.any()}
    assert len(learnt) >= 3 and all("language_model" in name for name in learnt)
    with pytest.raises(finetune.UserError, match="is an adapter already"):
        _first_loss(tmp_path / "again", tmp_path / "run", {}, peft_config=LoraConfig(r=2))


def test_a_quantization_config_trains_on_the_base_in_4_bits(tmp_path, model_dir):
    from peft import LoraConfig
    from quantized_models import dequantized
    from transformers import BitsAndBytesConfig

    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lora = LoraConfig(r=2, task_type="CAUSAL_LM")
    found, trainer = _first_loss(tmp_path / "run", model_dir, {}, quantization_config=bits, peft_config=lora)
    rounded = dequantized(model_dir, tmp_path / "rounded")
    AutoTokenizer.from_pretrained(model_dir).save_pretrained(rounded)
    assert found == pytest.approx(_first_loss(tmp_path / "plain", rounded, {})[0], rel=1e-5)
    weights = [each.model.layers[0].mlp.up_proj.weight for each in (trainer.model.model, plain.stock_model(rounded))]
    torch.testing.assert_close(*weights)


def _on_two_ranks(folder, model_dir):
    from peft import LoraConfig

    args = TrainingArguments(str(folder), use_cpu=True, per_device_train_batch_size=1, eval_strategy="epoch", bf16=True)
    chats = SINGLES["chats"]
    trainer = finetune.SFTTrainer(
        str(model_dir), args, None, chats, chats, peft_config=LoraConfig(r=2, lora_dropout=0.1)
    )
    assert trainer.train().global_step == 6
    assert [line["step"] for line in trainer.state.log_history if "eval_loss" in line] == [2, 4, 6]


@pytest.mark.slow
def test_plain_training_arguments_and_lists_work_on_two_ranks(tmp_path, model_dir):
    Ranks(2, _on_two_ranks, tmp_path / "run", model_dir).wait()


def test_only_the_answers_are_targets_if_the_script_says_so(model_dir):
    from chats import targets

    from finetune.run.trl.examples import Tokenizing

    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    (example,) = Tokenizing(tokenizer, assistant_only=True).single(SINGLES["chats"][0])
    assert targets(tokenizer, example) == ["yes<|im_end|>", "no<|im_end|>"]


def test_all_that_cannot_work_is_refused_in_one_message(tmp_path, model_dir):
    changes = {"max_length": 4, "neftune_noise_alpha": 5, "optim": "adafactor", "gradient_checkpointing": False}
    config = trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, **changes)
    with pytest.raises(finetune.UserError) as refusal:
        finetune.SFTTrainer(str(model_dir), config, train_dataset=SINGLES["text"], compute_metrics=print)
    lines = str(refusal.value).splitlines()[1:]
    named = ["neftune_noise_alpha", "adafactor", "compute_metrics", "would truncate 4 record(s)"]
    assert len(lines) == 4 and all(words in line for words, line in zip(named, lines, strict=True)), lines
    assert not (tmp_path / "run").exists()
