"""Jobs that run once on the simulated GPU and once on the CPU, and must give the same bits on both.

A job is a function of a `Bench` and a folder, and returns whatever should be compared.
"""

import contextlib
import functools
import gc
import io
import json
import traceback
from pathlib import Path
from unittest import mock

import online
import plain_objectives
import quantized_models
import tiny
import torch
import torch.distributed as dist
from families import EVEN_EXPERTS, make_family
from parity import small_tiles
from stand_ins import use_flash_attn
from transformers import TrainerCallback

from finetune import Learner, Trainer, cli, load_recipe
from finetune.cluster import diagnostics
from finetune.engine.attention import isolated_check
from finetune.support import devices, pages
from finetune.support.errors import Echo
from simulator import device

OTHER_MODEL = "gemma3_text"  # A setting whose value is "other" gets a model of this family.


class Bench:
    """The models and data that the jobs of one launch share. All ranks use it together."""

    def __init__(self, root):
        self.root = Path(root)
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.ranks = dist.get_world_size() if self._group else 1

    def meet(self):
        if self._group:
            dist.barrier(self._group)

    def _made(self, name, make):
        path = self.root / name
        if (self.ranks == 1 or dist.get_rank() == 0) and not path.exists():
            make(path)
        self.meet()
        return str(path)

    def model(self, kind):
        if kind in quantized_models.PUBLISHED:
            return self._made(kind, quantized_models.PUBLISHED[kind]) + "/published"
        return self._made(kind, lambda path: make_family(path, kind, **EVEN_EXPERTS.get(kind, {})))

    def shards(self, kind):
        def make(path):
            if kind in plain_objectives.KINDS:
                return plain_objectives.write_rated(path, plain_objectives.KINDS[kind][0](0))
            rows = tiny.awkward_rows(1) if kind == "awkward" else tiny.book_rows(2, 4)
            return tiny.write_rows(path, tiny.with_markers(rows) if kind == "marked" else rows)

        return self._made("shards-" + kind.replace(":", "-"), make)

    def chats(self):
        return self._made("chats.jsonl", lambda path: tiny.write_jsonl(path, tiny.book_chats(1, 3)))

    def recipe(self, folder, kind="llama", rows=None, **changes):
        if changes.get("objective") == "policy_gradient":  # The rollouts' log-probabilities are made up.
            changes["allow"] = "off_policy"
        if changes.get("objective") in plain_objectives.KINDS:
            rows = changes["objective"]
        shards = self.shards(rows or ("marked" if "alora_invocation_string" in changes else "books"))
        settings = {
            "model_name_or_path": self.model(kind),
            "tokenized_mds_train": shards,
            "tokenized_mds_validation": shards,
            "output_dir": folder,
            "cache_dir": f"{folder}-cache",
            "bf16": True,
            "memory_level": "lean",
            "global_batch_size": 4,
            "prefix_group_size": 4,
            "max_steps": 2,
            "max_eval_rows": 4,
            "learning_rate": 3e-3,
            "save_steps": 0,
            "dataloader_num_workers": 0,
            "log_level": "error",
        }
        named = {key: self.model(OTHER_MODEL) for key, value in changes.items() if value == "other"}
        return load_recipe(**settings | changes | named)


def _command(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        status = cli.main([str(word) for word in argv])
    assert not status, said.getvalue()


def _json_lines(folder):
    return {file.name: list(map(json.loads, file.read_text().splitlines())) for file in folder.glob("*.jsonl")}


def train(bench, folder, **settings):
    Trainer(bench.recipe(folder, **settings)).train()
    bench.meet()
    return tiny.weights_of(folder), tiny.metrics_of(folder), _json_lines(folder).get("samples.jsonl")


def _on_own_data(bench, folder, settings):
    Trainer(load_recipe(**settings | {"output_dir": folder, "bf16": True, "log_level": "error"})).train()
    bench.meet()
    return tiny.weights_of(folder), tiny.metrics_of(folder), _json_lines(folder / "replies")


def train_online(bench, folder, **changes):
    model = bench._made("talkative", online.make_talkative)
    prompts = bench._made("prompts", lambda path: path.mkdir() or online.write_prompts(path))
    data = {"data": f"{prompts}/prompts.jsonl", "documents": f"{prompts}/books"}
    return _on_own_data(bench, folder, online.online_settings(model, folder.parent, **data, **changes))


def teach(bench, folder, **changes):
    records = [chat | {"teacher_prompt": "is it true?"} for chat in tiny.book_chats(1, 2)]
    data = bench._made("taught.jsonl", lambda path: tiny.write_jsonl(path, records))
    settings = {"model": bench.model("llama"), "data": data, "max_steps": 1, "dataloader_num_workers": 0, "workers": 1}
    return _on_own_data(bench, folder, settings | changes)


class _CrashAtThirdStep(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise ZeroDivisionError


def resume(bench, folder, **settings):
    """Crash, resume, evaluate the finished run, export it again, and start a second stage from it."""
    settings |= {"save_steps": 1, "max_steps": 3, "eval_steps": 1, "export_dtype": "bfloat16"}
    settings |= {"load_best_model_at_end": True}
    with contextlib.suppress(ZeroDivisionError, Echo):
        Trainer(bench.recipe(folder, **settings), [_CrashAtThirdStep()]).train()
    bench.meet()
    results = {"resumed": train(bench, folder, **settings)}
    results["evaluated"] = Trainer(bench.recipe(folder, **settings)).evaluate()["eval_loss"]
    if bench.ranks == 1:
        _command("export", folder, "--output_dir", f"{folder}-export", *["--merge"] * ("lora_r" in settings))
        results["exported"] = tiny.weights_of(f"{folder}-export")
    stage = {"init_from_checkpoint": folder / "checkpoint-3", "max_steps": 1}
    return results | {"stage": train(bench, folder.with_name("stage"), **settings | stage)}


def ask(bench, folder, kind="llama", **training):
    """Run `eval` and `generate`. With settings, they get a run that has trained with those."""
    model = bench.model(kind)
    if training:
        model = folder.with_name("trained")
        train(bench, model, kind=kind, **training)
    flags = "--data", bench.chats(), "--max_new_tokens", 5, "--dtype", "bfloat16"
    _command("eval", model, *flags, "--output_dir", folder)
    _command("generate", model, *flags, "--output", folder / "replies.jsonl", "--num_generations", 2, "--top_p", 0.9)
    return _json_lines(folder)


def score(bench, folder, fsdp):
    flags = "--data", bench.chats(), "--dtype", "bfloat16", "--loss_only", "--fsdp", fsdp
    _command("eval", bench.model("llama"), *flags, "--output_dir", folder)
    return _json_lines(folder)


def learn(bench, folder, kind="llama", **settings):
    learner = Learner(bench.model(kind), bf16=True, log_level="error", **settings)
    results = []
    for _ in range(2):
        replies = learner.generate(["is it true?", "the book says that it is"], 2, 4, top_p=0.9)
        results += [replies, learner.forward(replies), learner.forward_backward(replies)]
        results.append(learner.forward_backward(replies, lambda scores: -torch.cat(scores).exp().sum()))
        results.append(learner.optim_step(1e-3))
        learner.save_state(f"{folder}-state")
        learner.load_state(f"{folder}-state")
    learner.save_model(folder)
    return results, tiny.weights_of(folder)


def doctor(bench, folder):
    """The doctor's exercises raise if they fail. They choose their own precision by the device, so none is compared."""
    world = Learner(bench.model("llama")).world
    diagnostics.try_training(world)
    for name in ("all-reduce", "all-to-all"):
        diagnostics.try_collective(world, name)


def on_card(generation, job):
    """Return the job on a card of another generation than the launch's own."""

    def run(bench, folder):
        with mock.patch.object(device.card, "major", generation):
            return job(bench, folder)

    return run


def job(function, **settings):
    return functools.partial(function, **settings)


def prepare_rank():
    """Shrink the product's sizes, so that tiny inputs take the paths of large ones."""
    small_tiles()
    pages.PAGE_BYTES = 2**14
    with contextlib.suppress(ImportError):
        use_flash_attn()
    # The notes that a child process makes would be lost, and a self-check that fails only makes the run slower.
    isolated_check.check_in_child = isolated_check._check_here


@contextlib.contextmanager
def _as_cpu_twin():
    """Hide the device, and let the CPU take the kernels of its generation."""
    with (
        mock.patch.object(device.card, "is_visible", False),
        mock.patch.object(devices, "generation", lambda _: device.card.major),
    ):
        yield


def differences(first, second, path=""):
    """Name each place at which two results differ."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [found for key in first for found in differences(first[key], second[key], f"{path}/{key}")]
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return differences(dict(enumerate(first)), dict(enumerate(second)), path)
    if isinstance(first, torch.Tensor):
        return [] if torch.equal(first, second) else [f"{path} by {float((first - second).abs().max()):.1e}"]
    return [] if first == second else [f"{path}: {first!r:.60} is not {second!r:.60}"]


def problems_of(bench, name, run):
    """Run a job on both sides, and return all that went wrong."""
    problems = []
    results = []
    with device.listening() as notes:
        for side, context in (("device", contextlib.nullcontext()), ("cpu", _as_cpu_twin())):
            folder = bench.root / "jobs" / name / side / "run"  # A second model's scores lie beside a run.
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                with context:
                    results.append(run(bench, folder))
            except Exception:
                problems.append(f"on the {side}: {traceback.format_exc(-8)}")
            gc.collect()
    for note, count in notes.items():
        if note.kind in device.PROBLEMS:
            problems.append(f"{count} x {note.kind}: {note.description}, at {note.place}")
    if not any(note.kind == "wait" for note in notes):
        problems.append("the job never used the device")
    if len(results) == 2 and (unequal := differences(*results)):
        problems.append(f"{len(unequal)} differences from the CPU, such as {unequal[:3]}")
    return problems
