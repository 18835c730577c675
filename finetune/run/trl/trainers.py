"""These subclasses of the Trainer take the arguments of TRL's trainers, so a script moves by changing an import."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import AutoTokenizer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import TrainOutput

from finetune.config.files import load_recipe
from finetune.config.layout import batch_flags
from finetune.config.recipe import Recipe
from finetune.data.records.tokens import Example
from finetune.data.shards.mixture import open_dataset
from finetune.models.adapter import adapter_folder
from finetune.run.choices import Chooser
from finetune.run.folder import RunFolder
from finetune.run.stock import REFUSED_ARGUMENTS
from finetune.run.trainer import Trainer
from finetune.run.trl.arguments import Arguments
from finetune.run.trl.examples import Tokenizing, read_examples, stored_as_shards
from finetune.run.trl.objects import StartFiles, load_as_trl
from finetune.support.errors import UserError
from finetune.support.launch import detect_launch
from finetune.support.store import cache_root


@dataclasses.dataclass(frozen=True)
class _Script:
    """What a script has given to one of the trainers."""

    model: Any
    arguments: Arguments
    datasets: dict[str, Any]
    tokenizer: Any
    peft_config: Any
    quantization_config: Any
    others: dict[str, Any]
    formatting_func: Callable[[dict[str, Any]], str] | None = None
    ref_model: Any = None

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments with which TRL would load a model that is given by its name."""
        given = self.arguments.get("model_init_kwargs") or {}
        dtype = given.get("dtype") or given.get("torch_dtype") or torch.float32
        return {"dtype": dtype, "revision": given.get("revision")}

    def problems(self) -> list[str]:
        problems = list(self.arguments.problems)
        for name, value in self.others.items():
            if value not in (None, (None, None)):
                advice = "Examples are packed here, and never padded" if name == "data_collator" else None
                problems.append(f"{name} cannot be used. {advice or REFUSED_ARGUMENTS.get(name, 'Remove it')}.")
        for name, model in (("model", self.model), ("ref_model", self.ref_model)):
            if hasattr(model, "peft_config"):
                problems.append(f"{name} has an adapter already. Give the base model, and peft_config.")
            if getattr(model, "is_quantized", False):
                problems.append(f"{name} is quantized. Give its name, and quantization_config.")
        bits = self.quantization_config
        if bits and not (getattr(bits, "load_in_4bit", False) and bits.bnb_4bit_quant_type == "nf4"):
            problems.append("quantization_config must have load_in_4bit, and the bnb_4bit_quant_type nf4.")
        return problems

    def problems_of_datasets(self) -> list[str]:
        problems = []
        if "train_dataset" not in self.datasets:
            problems.append("train_dataset is missing.")
        for name, dataset in self.datasets.items():
            if isinstance(dataset, dict) or not hasattr(dataset, "__len__"):
                problems.append(f"{name} must be one Dataset or a list, and not several or a stream.")
        return problems

    def examples(self, tokenizer: Any) -> dict[str, list[list[Example]]]:
        arguments = self.arguments
        tokenizing = Tokenizing(
            tokenizer,
            self.formatting_func,
            text_field=arguments.get("dataset_text_field", "text"),
            completion_only=arguments.get("completion_only_loss") is not False,
            assistant_only=bool(arguments.get("assistant_only_loss")),
        )
        examples_of = tokenizing.pair if arguments.is_dpo else tokenizing.single
        return {name: read_examples(dataset, name, examples_of) for name, dataset in self.datasets.items()}


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n  ".join(["This script cannot run as it is:", *problems]))


def _too_long(examples: dict[str, list[list[Example]]], limit: int | None) -> list[str]:
    problems = []
    for name, records in examples.items():
        lengths = [max(len(example.ids) for example in record) for record in records]
        if limit and max(lengths) > limit:
            problems.append(
                f"TRL would truncate {sum(length > limit for length in lengths):,} record(s) of {name} to {limit:,} "
                f"tokens, and nothing is truncated here. The longest has {max(lengths):,}. Set max_length=None in args."
            )
    return problems


def _tokenizer_of(script: _Script) -> Any:
    name = script.model if isinstance(script.model, str) else script.model.name_or_path
    tokenizer = script.tokenizer or AutoTokenizer.from_pretrained(name, revision=script.loading["revision"])
    if eos_token := script.arguments.get("eos_token"):
        tokenizer.eos_token = eos_token
    return tokenizer


def _model_settings(script: _Script, files: StartFiles) -> dict[str, Any]:
    name = files.model(script.model)
    settings: dict[str, Any] = {"model_name_or_path": name, "model_revision": script.loading["revision"]}
    if script.ref_model is not None:
        settings["reference_name_or_path"] = files.model(script.ref_model)
    if peft_config := script.peft_config:
        seed = script.arguments.get("seed")
        settings["init_from_adapter"] = files.adapter(script.model, name, peft_config, script.loading, seed)
    return settings | {"load_in_4bit": bool(script.quantization_config)}


def _recipe_of(script: _Script) -> Recipe:
    """Check a script's arguments, write what its run must read, and return the recipe."""
    arguments = script.arguments
    of_datasets = script.problems_of_datasets()
    tokenizer = _tokenizer_of(script)
    examples = {} if of_datasets else script.examples(tokenizer)
    _refuse([*script.problems(), *of_datasets, *_too_long(examples, arguments.max_length)])

    folder = RunFolder(arguments.get("output_dir"))
    folder.check_ours()
    files = StartFiles(folder.start)
    tokenizer_folder = files.tokenizer(tokenizer)
    row_length = arguments.max_length if arguments.get("packing") else None
    shards = {name: str(stored_as_shards(each, tokenizer_folder, row_length)) for name, each in examples.items()}
    train = open_dataset(shards["train_dataset"], cache_root(None))
    ranks = detect_launch().ranks
    recipe = load_recipe(
        **arguments.settings(len(train.shards), ranks, validates="eval_dataset" in shards),
        **_model_settings(script, files),
        tokenizer_name=tokenizer_folder,
        tokenized_mds_train=shards["train_dataset"],
        tokenized_mds_validation=shards.get("eval_dataset"),
    )
    chooser = Chooser(recipe, folder.settings())
    chooser.group(train, batch_flags(recipe) * ranks)
    return chooser.recipe


class _LikeTrl(Trainer):
    """After `train`, `model` is an ordinary model with the trained weights, and no longer the sharded one."""

    def __init__(self, script: _Script, callbacks: Any, optimizer_cls_and_kwargs: Any) -> None:
        self._given_model = script.model
        self._loading = script.loading
        self._is_trained = False
        self._trained_model: Any = None
        super().__init__(_recipe_of(script), callbacks, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs)

    @property
    def model(self) -> Any:
        """The sharded model until training has finished, and then a model of transformers or PEFT."""
        if self._is_trained and self._trained_model is None:
            self._trained_model = self._load_trained()
        return self._trained_model if self._is_trained else self._sharded_model

    @model.setter
    def model(self, model: Any) -> None:
        self._sharded_model = model

    def _load_trained(self) -> Any:
        """Load the run's export. A model that the script has given gets the trained weights in place, as in TRL."""
        given = None if isinstance(self._given_model, str) else self._given_model
        path = self._folder.path
        device = self._learner.world.device
        if not self._run.spec.adapter:
            trained = load_as_trl(path, dtype=given.dtype if given else self._loading["dtype"])
            if not given:
                return trained.to(device)
            given.load_state_dict(trained.state_dict())
            return given
        from peft import PeftConfig, PeftModel

        adapter = str(adapter_folder(path) or path)
        base = given
        if not base or self.recipe.load_in_4bit:  # An adapter of 4 bits names the dequantized weights that it saw.
            named = PeftConfig.from_pretrained(adapter)
            base = load_as_trl(named.base_model_name_or_path, **self._loading | {"revision": named.revision}).to(device)
        return PeftModel.from_pretrained(base, adapter, torch_device="cpu")

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        """Train as `Trainer.train` does. A loaded model then has the trained weights.

        Args:
            resume_from_checkpoint: As in `Trainer.train`.
            trial: Refused.
            ignore_keys_for_eval: Refused.

        Example:
            >>> trainer.train()
        """
        self._is_trained = False
        output = super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)
        self._is_trained = (output.metrics or {}).get("state") == "finished"
        if self._is_trained and self._trained_model is None and not isinstance(self._given_model, str):
            self._trained_model = self._load_trained()
        return output


def _arguments(args: Any, model: Any, is_dpo: bool) -> Arguments:
    """Without `args`, TRL has its own rate and precision, and names the folder after the model."""
    if args is None:
        name = (model if isinstance(model, str) else model.name_or_path).rstrip("/").rpartition("/")[2]
        folder = f"{name}-{'DPO' if is_dpo else 'SFT'}"
        rate = 1e-6 if is_dpo else 2e-5
        args = TrainingArguments(folder, learning_rate=rate, logging_steps=10, bf16=torch.cuda.is_available())
    if not isinstance(args, TrainingArguments):
        raise UserError("args must be TRL's config, or TrainingArguments. For a recipe, use finetune.Trainer.")
    return Arguments(args, is_dpo)


def _named(train_dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
    return {name: dataset for name, dataset in datasets.items() if dataset is not None}


class SFTTrainer(_LikeTrl):
    """A Trainer that takes the arguments of TRL's `SFTTrainer`, and follows TRL's meaning of each.

    Args:
        model: A name, or a loaded model, whose own weights then train.
        args: TRL's `SFTConfig`, or `TrainingArguments`.
        data_collator: Refused.
        train_dataset: A `datasets.Dataset`, or a list of records.
        eval_dataset: The same, for validation.
        processing_class: The tokenizer. By default it is the model's.
        callbacks: Stock `TrainerCallback` objects.
        optimizer_cls_and_kwargs: A torch optimizer's class and its arguments, in place of AdamW.
        quantization_config: A `BitsAndBytesConfig` for NF4.
        peft_config: PEFT's `LoraConfig`.
        formatting_func: A function that turns a record into a text.
        **others: TRL's other arguments are refused, all in one message.

    Example:
        >>> SFTTrainer("Qwen/Qwen3-8B", SFTConfig("runs/mine", max_length=None), train_dataset=dataset).train()
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[TrainerCallback] | None = None,
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        **others: Any,
    ) -> None:
        script = _Script(
            model=model,
            arguments=_arguments(args, model, is_dpo=False),
            datasets=_named(train_dataset, eval_dataset),
            tokenizer=processing_class,
            peft_config=peft_config,
            quantization_config=quantization_config,
            others=others | {"data_collator": data_collator},
            formatting_func=formatting_func,
        )
        super().__init__(script, callbacks, optimizer_cls_and_kwargs)


class DPOTrainer(_LikeTrl):
    """A Trainer that takes the arguments of TRL's `DPOTrainer`, and follows TRL's meaning of each.

    Args:
        model: A name, or a loaded model, whose own weights then train.
        ref_model: The reference, in the same way. By default it is the starting model.
        args: TRL's `DPOConfig`, or `TrainingArguments`.
        data_collator: Refused.
        train_dataset: A `datasets.Dataset`, or a list of records with `chosen` and `rejected`.
        eval_dataset: The same, for validation.
        processing_class: The tokenizer. By default it is the model's.
        callbacks: Stock `TrainerCallback` objects.
        quantization_config: A `BitsAndBytesConfig` for NF4.
        peft_config: PEFT's `LoraConfig`.
        **others: TRL's other arguments are refused, all in one message.

    Example:
        >>> DPOTrainer("runs/mine", args=DPOConfig("runs/dpo", max_length=None), train_dataset=pairs).train()
    """

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[TrainerCallback] | None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        **others: Any,
    ) -> None:
        script = _Script(
            model=model,
            arguments=_arguments(args, model, is_dpo=True),
            datasets=_named(train_dataset, eval_dataset),
            tokenizer=processing_class,
            peft_config=peft_config,
            quantization_config=quantization_config,
            others=others | {"data_collator": data_collator},
            ref_model=ref_model,
        )
        super().__init__(script, callbacks, None)
