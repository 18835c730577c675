"""Logs to wandb from rank 0. wandb never prompts, never holds up the start for long, and never ends the training."""

import contextlib
import os
import shlex
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from finetune.config.recipe import Recipe
from finetune.run.folder import RunFolder
from finetune.support.console import log
from finetune.support.errors import first_line
from finetune.support.secrets import redact

START_SECONDS = 20
_CLOSE_SECONDS = 120
_CLOSE_SECONDS_AFTER_FAILURE = 10


def _user_settings() -> Any:
    """Return what wandb reads from its environment variables, and from the files that `wandb offline` writes."""
    import wandb

    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    wandb.teardown()  # Without this, wandb would keep the settings that it read first.
    try:
        return wandb.setup().settings.model_copy()
    finally:
        wandb.teardown()


def offline_reason(settings: Any = None) -> str | None:
    """Return why a run would not log to wandb's server, or None if it would."""
    import wandb

    mode = (settings or _user_settings()).mode
    if mode in ("offline", "dryrun", "disabled"):
        return f"your wandb settings say {mode}"
    return None if wandb.login(prompt=False, verify=False) else "there is no login (`wandb login`)"


class Tracker:
    """A run's log in wandb, which keeps one id over all attempts. If it cannot start online, it starts offline."""

    run: Any = None  # This is wandb's run. It is None if wandb is disabled or has failed.

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self.id = (folder.metadata()["wandb"] or {}).get("id") or uuid.uuid4().hex[:12]
        folder.update(wandb={"id": self.id})
        for name in ("CACHE", "DATA", "ARTIFACT"):
            os.environ.setdefault(f"WANDB_{name}_DIR", str(folder.path.absolute() / "wandb" / name.lower()))
        with self._guard():
            settings = _user_settings()
            if settings.mode == "disabled":
                return
            project = recipe.wandb_project or settings.project or "long-finetune"
            reason = offline_reason(settings)
            if not reason:
                try:
                    self._start(recipe, folder, project, "online")
                    log.info(f"wandb: {self.run.url}")
                except Exception as error:
                    reason = f"it could not start online ({redact(first_line(error))})"
            if reason:
                self._start(recipe, folder, project, "offline")
                sync = shlex.join(["wandb", "sync", str(Path(self.run.dir).parent)])
                log.warning(f"wandb is offline, because {reason}. Upload this attempt later with: {sync}")

    def _start(self, recipe: Recipe, folder: RunFolder, project: str, mode: Literal["online", "offline"]) -> None:
        import wandb

        wandb.teardown()  # Otherwise a failed online start would leave its settings behind.
        home = folder.path.absolute()
        self.run = wandb.init(
            id=self.id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=home,
            name=redact(recipe.run_name or home.name),
            project=project,
            entity=recipe.wandb_entity,
            group=recipe.wandb_group,
            config=recipe.without_secrets(),
            allow_val_change=True,
            # wandb's own snapshot would hold the command line and git remote as they are. Ours is attached instead.
            settings=wandb.Settings(
                silent=True, console="off", x_disable_meta=True, disable_git=True, init_timeout=START_SECONDS
            ),
        )
        # wandb's own counter cannot go back, and a resumed run takes some steps again.
        self.run.define_metric("*", step_metric="step")
        self.run.save(str(home / "metadata.json"), base_path=str(home), policy="now")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Turn any error within the block into a warning, and stop using wandb."""
        try:
            yield
        except Exception as error:
            self.run = None
            log.warning(f"wandb failed, and training goes on without it: {redact(first_line(error))}")

    def log(self, line: dict[str, Any]) -> None:
        if self.run:
            with self._guard():
                self.run.log(line)

    def close(self, failed: bool) -> None:
        """End wandb's run, with a time limit: with no network it would retry for hours while the job holds its GPUs."""
        if self.run:
            closing = threading.Thread(target=self.run.finish, args=(int(failed),), daemon=True)
            closing.start()
            closing.join(_CLOSE_SECONDS_AFTER_FAILURE if failed else _CLOSE_SECONDS)
