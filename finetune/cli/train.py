"""`finetune train` reads a recipe, makes the quick checks, and only then imports torch and runs the Trainer."""

import math
import os
import signal
import sys
from typing import TYPE_CHECKING

from finetune.cli.ranks import exiting_on_failure, importing, reporting_mistakes_once
from finetune.cli.schema import Parser, RecipeFlags
from finetune.support.console import command
from finetune.support.errors import UserError
from finetune.support.launch import Launch, detect_launch

if TYPE_CHECKING:
    from finetune.config.recipe import Recipe

_USAGE = """finetune train --model NAME --data FILE --output_dir FOLDER [flags]
       torchrun [--nproc-per-node N] finetune.py [--recipe NAME_OR_PATH] [flags]"""
_SHORT_HELP = f"""usage: {_USAGE}

  --model NAME              a Hub name, a folder, or an earlier run
  --data FILE ...           chats, questions and answers, pairs or text
  --documents FOLDER        the .txt, .md or .pdf files that the records name
  --output_dir FOLDER       the run's folder; the same command resumes it
  --lora_r 16               train an adapter, and not all weights
  --load_in_4bit            hold the adapter's base in 4 bits
  --scorer MODULE:NAME      rate fresh replies to the prompts, and train by GRPO
  --num_train_epochs N      passes over the data (default: 1)
  --recipe FILE             YAML with any flags as keys; flags outrank it
  --tokenized_mds_train DIR in place of --data, shards from `finetune pack`

With --data, these are chosen unless you set them, and the run says why:
  --learning_rate X         the peak rate
  --global_batch_size N     examples in a step
  --prefix_group_size N     examples about one document that share a step
  --validation_fraction X   the share that is held out; 0 turns validation off
  --bf16, --fsdp WORDS, --seq_parallel_size N    the precision and the layout

`finetune train --help_all` lists every flag."""
_UNLISTED_TERAFLOPS = 100  # Layouts on a GPU that is not listed are compared at this speed.


def make_parser() -> Parser[RecipeFlags]:
    more = "A recipe is flat YAML with the keys below. Flags override it, and are enough alone."
    return Parser("train", RecipeFlags, more, _USAGE, show_recipe=True)


def _on_these_gpus(recipe: "Recipe", launch: Launch, argv: list[str]) -> "Recipe":
    """Choose the precision and the layout for this node's GPUs. A lone process starts itself again on all of them."""
    import torch

    from finetune.cluster.launch import launcher_for
    from finetune.estimate.layouts import smaller_method, with_layout
    from finetune.run.resolve import resolve
    from finetune.support import host
    from finetune.support.devices import device_name, generation, pick_device
    from finetune.support.gpus import Gpu, recognise

    use_cpu = bool(recipe.trainer_args.get("use_cpu"))
    device = pick_device(launch.local_rank, launch.local_ranks, launch.launcher == "torchrun", use_cpu)
    if device.type == "cpu":
        return recipe
    name = device_name(device)
    listed = recognise(name)
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    gpu = Gpu(name, memory, listed.flops if listed else _UNLISTED_TERAFLOPS * 1e12, generation(device))
    per_node = launch.local_ranks if launch.launcher else torch.accelerator.device_count()
    ranks = launch.ranks if launch.launcher else per_node
    # All ranks must choose alike, and several nodes may differ in their memory.
    host_bytes = host.memory() if ranks == per_node else math.inf
    run, fits = with_layout(resolve(recipe, ranks, per_node), per_node, gpu, host_bytes)
    if not fits and (flags := smaller_method(run, per_node, gpu, host_bytes)):
        raise UserError(
            f"By the plan, this does not fit on {ranks} x {name}. With an adapter, or its base in 4 bits, it does:\n"
            f"  {command('train', *argv, *flags)}"
        )
    if ranks > launch.ranks:
        words = [*launcher_for(ranks), "-m", "finetune", "train", *argv]
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        os.execv(words[0], words)
    return run.recipe


def _train(argv: list[str]) -> None:
    with reporting_mistakes_once():
        recipe = make_parser().parse(argv).load_recipe()
        from finetune.run.inputs import check_early

        launch = detect_launch()
        starts_its_ranks = bool(recipe.data) and not launch.launcher
        check_early(recipe, None if starts_its_ranks else launch.ranks, launch.local_ranks)
        with importing():
            from finetune.run.trainer import Trainer
            from finetune.support.world import leave

        if recipe.data:
            recipe = _on_these_gpus(recipe, launch, argv)
        trainer = Trainer(recipe)
        if recipe.do_train:
            trainer.train()
        else:
            trainer.evaluate()
    leave()


def main(argv: list[str]) -> None:
    if {"--help_all", "--help-all"} & set(argv):
        make_parser().print_help()
        return
    if not argv or {"-h", "--help"} & set(argv):
        print(_SHORT_HELP)
        return
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # Rows differ in length, which would fragment memory that is allocated in fixed sizes.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # A time-limit warning would kill the process while the libraries load, so it is held back for the Trainer.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        with exiting_on_failure():
            _train(argv)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
