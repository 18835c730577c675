"""An attempt's checkpoints, with the Trainer's own state in them, and `on_save` once each exists."""

import copy
from typing import Any

from transformers.trainer_callback import ExportableState

from finetune.learner.state import TrainState
from finetune.models.checkpoint.format import Checkpoint
from finetune.models.checkpoint.writer import Saver
from finetune.run import script
from finetune.run.assembly import Run
from finetune.run.events import fire
from finetune.run.finishing import check_finite
from finetune.run.records import describe_weights


class Saving:
    """It is built once the optimizer is, and refuses one that differs from the resumed checkpoint's."""

    def __init__(self, trainer: Any, run: Run, resumed: Checkpoint | None) -> None:
        self.trainer, self.run, step = trainer, run, trainer.state.global_step
        self.saver = Saver(run.world, run.job.recipe, run.folder.path, run.learner.exporter.assets, step)
        self._groups = script.describe_groups(trainer.optimizer, run.engine.own_parameters)
        self._unannounced: Any = None  # the state at a save whose `on_save` is still to come
        if resumed and resumed.manifest["identity"] == run.start.identity:  # not a branch's parent
            script.refuse_other_groups(
                resumed.path, resumed.manifest["trainer"].get("groups", self._groups), self._groups
            )

    def _stateful(self) -> list[Any]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, ExportableState)]

    def restore_callbacks(self, resumed: Checkpoint) -> None:
        if self.trainer.args.restore_callback_states_from_checkpoint:
            for callback in self._stateful():
                vars(callback).update(resumed.manifest["trainer"]["callbacks"].get(type(callback).__name__, {}))

    def save(self, of_the_loop: dict[str, Any], wait: bool) -> None:
        run, state = self.run, self.trainer.state
        self.trainer.control.should_save = False
        self.announce(wait=True)
        if self.saver.step == state.global_step:
            return
        check_finite(run, state.global_step)
        own = {
            **of_the_loop,
            "tokens": state.num_input_tokens_seen,
            "frozen": script.frozen_names(run.engine.own_parameters),
            "groups": self._groups,
            "callbacks": {type(callback).__name__: callback.state()["attributes"] for callback in self._stateful()},
        }
        trained = TrainState(run.engine.own_parameters, self.trainer.optimizer)
        wandb_id = (run.folder.metadata().get("wandb") or {}).get("id") if run.world.rank == 0 else None
        manifest = describe_weights(run, state.global_step) | trained.describe()
        self.saver.save(trained.tensors(), manifest | {"trainer": own, "wandb_id": wandb_id}, wait)
        self._unannounced = state if wait else copy.copy(state)
        self.announce(wait=False)

    def announce(self, wait: bool) -> None:
        """Fire `on_save` with the state of its step, even if training has moved on."""
        if wait:
            self.saver.finish()
        if self._unannounced and not self.saver.pending:
            state, self._unannounced, wanted = self._unannounced, None, self.trainer.control.should_save
            fire(self.trainer, self.run, "on_save", state=state)
            self.trainer.control.should_save = wanted  # a later step's, which the stock handler would clear
