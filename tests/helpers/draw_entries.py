"""Trains one stage of a draw through its entry, and returns what the plain loop must match."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from draws import STEPS
from parity import Gradients
from plain_objectives import OWN, by_quality
from planning import assert_planned_as_trained
from transformers import BitsAndBytesConfig, TrainerState, TrainingArguments

from finetune import DPOTrainer, Learner, SFTTrainer, Trainer, load_recipe
from finetune.batching.microbatch import Document


@dataclass
class Observed:
    recipe: object
    steps: list  # A step is a list of rows, and a row is its dataset's number and its (ids, mask, columns).
    losses: list
    gradients: Gradients
    left_to_the_script: object = None  # This is a script's `trainer.model` after training.


class Watcher(Gradients):
    """Keeps the gradients. With `kills`, it ends the process after the last step and before that step's save."""

    def __init__(self, folder, kills):
        super().__init__()
        self.folder = folder
        self.kills = kills

    def on_step_end(self, args, state, control, **_):
        if self.kills and state.global_step == STEPS - 1 and dist.get_rank() == 0:
            self.save(self.folder)
        if self.kills and state.global_step == STEPS:
            os.kill(os.getpid(), signal.SIGKILL)

    def with_earlier_attempt(self):
        return self.after(self.folder) if (self.folder / "gradients.pt").exists() else self


def _trained(trainer, stage, watcher):
    trainer.train()
    run = trainer._run

    def documents(dataset, row):
        found = []
        for ids, mask in run.train[dataset].documents(row):
            wanted_mask, columns = stage.documents[ids.astype(np.int32).tobytes()]
            assert (mask == wanted_mask).all(), "the targets"
            found.append((ids, wanted_mask, columns))
        return found

    rows = [(number, row) for number, dataset in enumerate(run.train) for row in range(len(dataset.shards))]
    assert sum(len(documents(*row)) for row in rows) == len(stage.documents), "the documents"
    steps = [[(dataset, documents(dataset, row)) for dataset, row in run.order.rows(step)] for step in range(STEPS)]
    losses = [line["loss"] for line in trainer.state.log_history]
    return Observed(trainer.recipe, steps, losses, watcher.with_earlier_attempt())


def _by_recipe(stage, layout, watcher):
    trainer = Trainer(load_recipe(**stage.settings, **layout), [watcher])
    assert_planned_as_trained(trainer, **stage.settings, **layout)
    return _trained(trainer, stage, watcher)


def _by_script(stage, layout, watcher):
    from peft import LoraConfig

    settings = stage.settings
    tokenizer = stage.tokenizer()
    alike = {key: settings[key] for key in ("learning_rate", "adam_epsilon", "max_grad_norm", "bf16")}
    schedule = {"max_steps": STEPS, "save_steps": 1, "logging_steps": 1, "lr_scheduler_type": "constant"}
    args = TrainingArguments(str(stage.output), report_to=[], disable_tqdm=True, **alike, **schedule, **layout)
    options = {"args": args, "train_dataset": stage.records, "processing_class": tokenizer, "callbacks": [watcher]}
    if "lora_r" in settings:
        marker = tokenizer.encode(settings.get("alora_invocation_string", ""), add_special_tokens=False)
        options["peft_config"] = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings["lora_r"],
            lora_alpha=2 * settings["lora_r"],
            target_modules=["q_proj", "o_proj"],
            use_rslora=settings["use_rslora"],
            lora_dropout=settings.get("lora_dropout", 0),
            alora_invocation_tokens=marker or None,
        )
    if settings.get("load_in_4bit"):
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kind = DPOTrainer if stage.objective == "dpo" else SFTTrainer
    trainer = kind(str(settings["model_name_or_path"]), **options)
    observed = _trained(trainer, stage, watcher)
    observed.left_to_the_script = trainer.model.cpu()
    return observed


def _own_loss(stage, learner, examples, documents):
    """Return the loss that a user's loop would write. The Learner still has its starting weights."""
    if stage.objective == OWN:
        described = [Document(ids, mask, 1, 0, columns=columns) for ids, mask, columns in documents]
        return lambda log_probs: by_quality(log_probs, described)
    if stage.objective != "dpo":
        return None
    reference = torch.stack([each.sum() for each in learner.forward(examples)])

    def dpo(log_probs):
        chosen, rejected = (torch.stack([each.sum() for each in log_probs]) - reference).view(-1, 2).T
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    return dpo


def _by_learner(stage, layout, watcher):
    settings = stage.settings | layout
    learner = Learner(settings.pop("model_name_or_path"), **settings)
    documents = [(np.frombuffer(ids, np.int32), *rest) for ids, rest in stage.documents.items()]
    batches = [documents[:4], documents[-6:]]
    examples = [[{"input_ids": ids, "mask": mask} for ids, mask, _ in batch] for batch in batches]
    functions = [_own_loss(stage, learner, *of_step) for of_step in zip(examples, batches, strict=True)]
    watcher.on_train_begin(None, None, None, learner.model)
    if stage.checkpoint.exists():
        learner.load_state(stage.checkpoint)
    for step in range(learner.step, STEPS):
        loss = learner.forward_backward(examples[step], functions[step])
        if learner.rank == 0:
            (stage.folder / f"loss-{step}").write_text(repr(loss))
        watcher.on_pre_optimizer_step(None, None, None, learner.model)
        learner.optim_step()
        watcher.on_step_end(None, TrainerState(global_step=learner.step), None)
        learner.save_state(stage.checkpoint)
    learner.save_model(stage.output)
    recipe = learner.recipe.model_copy(update={"objective": stage.objective, "output_dir": str(stage.output)})
    steps = [[(0, [document]) for document in batch] for batch in batches]
    losses = [float((stage.folder / f"loss-{step}").read_text()) for step in range(STEPS)]
    return Observed(recipe, steps, losses, watcher.with_earlier_attempt())


def train_stage(stage, attempt, kills=False):
    entry = {"shards": _by_recipe, "data": _by_recipe, "script": _by_script, "learner": _by_learner}[stage.entry]
    return entry(stage, stage.layouts[attempt], Watcher(stage.folder, kills))
