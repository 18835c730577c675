"""Telling the callbacks."""

from typing import Any

from finetune.run.assembly import Run


def fire(trainer: Any, run: Run, event: str, *more: Any, state: Any = None) -> None:
    handler = getattr(trainer.callback_handler, event)
    trainer.control = handler(trainer.args, state or trainer.state, trainer.control, *more)
    run.engine.drop_gathered_weights()  # a callback may have run the model
