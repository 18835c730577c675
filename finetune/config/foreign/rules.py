"""This module translates a whole config. Most keys are in `table.py`. Those whose value matters have a rule here."""

import re
from collections.abc import Callable
from typing import Any

from finetune.config.foreign import datasets, table
from finetune.config.foreign.translation import CARRIED, CHANGED, NOT_NEEDED, Translation
from finetune.config.recipe import LORA_KEYS, Recipe
from finetune.config.values import choices_of
from finetune.support.errors import UserError

Rule = Callable[[Translation, str], None]

EXACT_ADAMW = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_PLUGINS_FOR_SPEED = re.compile(r"liger|cut_cross_entropy|kernels", re.IGNORECASE)
_DPO_KEYS = ("beta", "loss_type", "loss_weights", "label_smoothing", "reference_name_or_path")
# For each key that names a method, these are the values that there is a method for.
_METHODS = {
    "rl": ("dpo", "ipo"),
    "stage": ("sft", "pt", "dpo"),
    "pref_loss": ("sigmoid", "hinge", "ipo"),
    "adapter": ("lora", "qlora"),
    "finetuning_type": ("lora", "full"),
}


def _is_on(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "none", "no", "0", "0.0")


def looked_up(patterns: dict[str, str], key: str) -> str | None:
    return next((text for pattern, text in patterns.items() if re.fullmatch(pattern, key)), None)


def _refuse_other_methods(source: dict[str, Any]) -> None:
    found: dict[str, str] = {}  # Each method is named with the first key that asks for it.
    for key, value in source.items():
        if not _is_on(value):
            continue
        if key in _METHODS and str(value).lower() not in _METHODS[key]:
            found.setdefault(str(value).lower(), f"{value} ({key})")
        elif method := looked_up(table.OTHER_METHODS, key):
            found.setdefault(method.lower(), f"{method} ({key})")
    if found:
        raise UserError(
            f"The config asks for {' and '.join(found.values())}. Only plain fine-tuning and DPO of text can be "
            "converted, on all weights or with a LoRA."
        )


def _uses_lora(source: dict[str, Any], trainer: str) -> bool:
    if trainer == table.LLAMAFACTORY:
        return str(source.get("finetuning_type", "lora")).lower() == "lora"
    return _is_on(source.get("adapter")) or _is_on(source.get("use_peft"))


def _is_dpo(source: dict[str, Any], trainer: str) -> bool:
    """A config of TRL does not name its command, so a key that only DPO has must show it."""
    if trainer == table.TRL:
        return "beta" in source or "dpo" in str(source.get("output_dir")).lower()
    return str(source.get("rl") or source.get("stage")).lower() in ("dpo", "ipo")


def _method(translation: Translation, key: str) -> None:
    value = str(translation.source[key]).lower()
    if value in ("ipo", "hinge") and _is_dpo(translation.source, translation.trainer):
        translation.carry(key, loss_type=value)
    else:
        translation.carry(key)


def _schedule(translation: Translation, key: str) -> None:
    name = str(translation.source[key]).lower()
    if name == "constant":
        translation.note(CHANGED, key, "It warms up here too, if a warm-up is set", lr_scheduler_type=name)
    elif name in choices_of(Recipe.model_fields["lr_scheduler_type"].annotation):
        translation.carry(key, lr_scheduler_type=name)
    else:
        translation.note(CHANGED, key, "It becomes a cosine, whose floor is min_lr_ratio", lr_scheduler_type="cosine")


def _optimizer(translation: Translation, key: str) -> None:
    if str(translation.source[key]).lower() in EXACT_ADAMW:
        translation.carry(key)
    else:
        translation.note(CHANGED, key, "It becomes AdamW with its state in fp32")


def _precision(translation: Translation, key: str) -> None:
    if str(translation.source[key]).lower() in ("auto", "true"):
        translation.note(CARRIED, key, "A run on data computes in bf16 where the GPU has it")
    else:
        translation.carry(key, bf16=False)


def _model_type(translation: Translation, key: str) -> None:
    translation.note(CHANGED, key, "The weights stay in fp32, and a GPU computes in bf16 unless bf16 is false")


def _length(translation: Translation, key: str) -> None:
    sentence = "Nothing is truncated: a longer example stops the run. Remove max_length, or set too_long"
    translation.note(CHANGED, key, sentence, max_length=translation.source[key])


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 1


def _steps(translation: Translation, key: str) -> None:
    """The stock Trainer reads a number of steps below 1 as a share of all steps."""
    value = translation.source[key]
    if not _is_share(value):
        translation.carry(key, **{key: value})
    elif key == "warmup_steps":
        translation.carry(key, warmup_ratio=value)
    else:
        translation.note(CHANGED, key, "It takes a number of steps here, and is left at its default")


def _held_out(translation: Translation, key: str) -> None:
    value = translation.source[key]
    if not _is_on(value):
        translation.carry(key, validation_fraction=0)
    elif _is_share(value):
        translation.note(CHANGED, key, "That share is held out by whole documents", validation_fraction=value)
    else:
        translation.note(CHANGED, key, "About 5% is held out, by whole documents", validation_fraction=0.05)


def _train_on_prompts(translation: Translation, key: str) -> None:
    translation.carry(key, **({"apply_instruct_masks": False} if _is_on(translation.source[key]) else {}))


def _answers_only(translation: Translation, key: str) -> None:
    if _is_on(translation.source[key]):
        translation.carry(key)
    else:
        translation.note(CHANGED, key, "Only answers are targets. For every token, set apply_instruct_masks false")


def _all_linear(translation: Translation, key: str) -> None:
    translation.carry(key)  # `_with_lora` adds it to any modules that are named.


def _bits(translation: Translation, key: str) -> None:
    if str(translation.source[key]) == "4":
        translation.carry(key, load_in_4bit=True)
    else:
        translation.note(CHANGED, key, table.DIFFERS["load_in_8bit"])


def _special_tokens(translation: Translation, key: str) -> None:
    tokens = translation.source[key]
    if isinstance(tokens, dict) and set(tokens) <= {"pad_token"}:
        translation.note(NOT_NEEDED, key, "Nothing is padded")
    else:
        translation.note(CHANGED, key, "The tokenizer stays as it is. For another, set tokenizer_name")


def _plugins(translation: Translation, key: str) -> None:
    names = translation.source[key]
    if isinstance(names, list) and all(_PLUGINS_FOR_SPEED.search(str(name)) for name in names):
        translation.note(NOT_NEEDED, key, "The run chooses its own kernels")
    else:
        translation.note(CHANGED, key, "No plugin is run")


def _wandb(translation: Translation, key: str) -> None:
    value = translation.source[key]
    settings = {"wandb_project": value} if key == "wandb_project" else {}
    translation.carry(key, **settings, **({"report_to": "wandb"} if _is_on(value) else {}))


_RULES: dict[str, Rule] = table.by_key({
    "rl stage pref_loss adapter finetuning_type use_peft dataset_dir": _method,
    "datasets pretraining_dataset": datasets.from_list,
    "dataset": datasets.from_names,
    "lr_scheduler lr_scheduler_type": _schedule,
    "optimizer optim": _optimizer,
    "bf16 bfloat16": _precision,
    "dtype torch_dtype pure_bf16": _model_type,
    "sequence_len cutoff_len max_length max_seq_length": _length,
    "warmup_steps save_steps eval_steps logging_steps": _steps,
    "val_set_size val_size": _held_out,
    "train_on_inputs train_on_prompt": _train_on_prompts,
    "assistant_only_loss completion_only_loss": _answers_only,
    "lora_target_linear": _all_linear,
    "quantization_bit": _bits,
    "special_tokens": _special_tokens,
    "plugins": _plugins,
    "use_wandb": _wandb,
})  # fmt: skip


def _translate_key(translation: Translation, key: str, has_lora: bool, is_dpo: bool) -> None:
    value = translation.source[key]
    ours = table.RENAMED.get(key)
    if value is None:
        translation.note(NOT_NEEDED, key, "It is unset")
    elif key in _RULES:
        _RULES[key](translation, key)
    elif key == "wandb_project" and translation.trainer == table.AXOLOTL:  # There, a project turns wandb on.
        _wandb(translation, key)
    elif ours in LORA_KEYS and not has_lora:
        translation.note(NOT_NEEDED, key, "The config trains no adapter")
    elif ours in _DPO_KEYS and not is_dpo:
        translation.note(CHANGED, key, "It is for DPO here, and is left out. If this is DPO, set it and objective")
    elif ours:
        translation.carry(key, **{ours: value})
    elif reason := looked_up(table.NOT_NEEDED, key):
        translation.note(NOT_NEEDED, key, reason)
    elif difference := looked_up(table.DIFFERS, key):
        translation.note(*((CHANGED, key, difference) if _is_on(value) else (NOT_NEEDED, key, "It is off")))
    else:
        translation.note(CHANGED, key, "It is not known here, and is left out")


def _add_defaults(translation: Translation, defaults: dict[str, Any]) -> None:
    for key, value in defaults.items():
        if key not in translation.settings:
            translation.note(CARRIED, f"{key} {value}", f"It is {translation.trainer}'s default", **{key: value})


def _with_lora(translation: Translation) -> None:
    settings = translation.settings
    source = translation.source
    _add_defaults(translation, table.LORA_DEFAULTS[translation.trainer])
    named = settings.get("lora_target_modules", [])
    named = ["all-linear" if name == "all" else name for name in ([named] if isinstance(named, str) else named)]
    if named:
        settings["lora_target_modules"] = ["all-linear", *named] if _is_on(source.get("lora_target_linear")) else named
    if "init_from_adapter" in settings:
        translation.note(CHANGED, "The LoRA's settings", "The stored adapter goes on with its own")
        for key in LORA_KEYS:
            settings.pop(key, None)


def _without_idle_settings(translation: Translation) -> None:
    """Take out what a recipe refuses, since it could have no effect."""
    settings = translation.settings
    if settings.get("validation_fraction") == 0:
        for key in ("eval_steps", "load_best_model_at_end"):
            if settings.pop(key, None):
                translation.note(CHANGED, key, "Nothing is held out, so it is left out. Set validation_fraction")
    if settings.get("warmup_steps"):
        settings.pop("warmup_ratio", None)
    if not _is_on(settings.get("resume_from_checkpoint", True)):
        del settings["resume_from_checkpoint"]


def translate(source: dict[str, Any]) -> Translation:
    """Translate another trainer's config. Each of its keys gets a note, and a config for another method is refused."""
    _refuse_other_methods(source)
    trainer = table.trainer_of(source) or table.TRL
    has_lora = _uses_lora(source, trainer)
    is_dpo = _is_dpo(source, trainer)
    translation = Translation(trainer, source)
    for key in source:
        _translate_key(translation, key, has_lora, is_dpo)

    defaults = table.DEFAULTS[trainer]
    if is_dpo:
        translation.settings["objective"] = "dpo"
    if trainer == table.TRL and is_dpo:
        defaults = defaults | {"learning_rate": table.TRL_DPO_RATE}
        translation.note(CHANGED, "objective", "The config looks like one for `trl dpo`. If it is not, remove this")
    elif trainer == table.TRL and "assistant_only_loss" not in source:
        sentence = "In a chat, only the answers are targets. For every token, set apply_instruct_masks false"
        translation.note(CHANGED, "assistant_only_loss", sentence)
    _add_defaults(translation, defaults)
    if has_lora:
        _with_lora(translation)
    _without_idle_settings(translation)
    return translation
