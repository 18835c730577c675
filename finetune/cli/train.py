"""`finetune train` reads a recipe, makes the quick checks, and only then imports torch and runs the Trainer."""

import os
import signal

from finetune.cli.ranks import exiting_on_failure, importing, reporting_mistakes_once
from finetune.cli.schema import Parser, RecipeFlags
from finetune.support.launch import detect_launch

_USAGE = """torchrun [--nproc-per-node N] finetune.py [--recipe NAME_OR_PATH] [--key value ...]
       torchrun [--nproc-per-node N] -m finetune train ...   the same, outside the checkout
       finetune train ...                                    the same, in one process"""


def make_parser() -> Parser[RecipeFlags]:
    more = "A recipe is flat YAML with the keys below. Flags override it, and are enough alone."
    return Parser("train", RecipeFlags, more, _USAGE, show_recipe=True)


def _train(argv: list[str]) -> None:
    with reporting_mistakes_once():
        recipe = make_parser().parse(argv).load_recipe()
        from finetune.run.inputs import check_early

        launch = detect_launch()
        check_early(recipe, launch.ranks, launch.local_ranks)
        with importing():
            from finetune.run.trainer import Trainer
            from finetune.support.world import leave

        trainer = Trainer(recipe)
        if recipe.do_train:
            trainer.train()
        else:
            trainer.evaluate()
    leave()


def main(argv: list[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        make_parser().print_help()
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
