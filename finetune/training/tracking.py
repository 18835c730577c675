"""wandb, on rank 0. It never prompts, never holds up the start for long, and never ends a run of ours."""

import contextlib
import netrc
import os
import threading
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from finetune.console import log
from finetune.errors import first_line
from finetune.recipe import Recipe
from finetune.runs.folder import RunFolder
from finetune.runs.secrets import redact

PROBE_SECONDS = 5


def _server() -> str:
    return os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urllib.parse.urlsplit(_server()).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _reachable() -> bool:
    answered = threading.Event()

    def probe() -> None:
        with contextlib.suppress(OSError, ValueError):
            with contextlib.suppress(urllib.error.HTTPError):  # any status is an answer
                urllib.request.urlopen(urllib.request.Request(_server(), method="HEAD"), timeout=PROBE_SECONDS).close()
            answered.set()

    thread = threading.Thread(target=probe, daemon=True)  # a name lookup heeds no timeout
    thread.start()
    thread.join(PROBE_SECONDS)
    return answered.is_set()


def offline_reason() -> str | None:
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        return f"WANDB_MODE is {os.environ['WANDB_MODE']}"
    if not logged_in():
        return "there is no login (`wandb login`)"
    return None if _reachable() else "its server cannot be reached"


class Tracker:
    run: Any = None

    def __init__(self, recipe: Recipe, folder: RunFolder, earlier_id: str | None) -> None:
        self.id = earlier_id or uuid.uuid4().hex[:12]
        if os.environ.get("WANDB_MODE") == "disabled":
            return
        reason = offline_reason()
        if not reason:
            try:
                self._start(recipe, folder, "online")
                log.info(f"wandb: {self.run.url}")
            except Exception as error:
                reason = f"it could not start online ({redact(first_line(error))})"
        if reason:
            with self._guard():
                self._start(recipe, folder, "offline")
                sync = f"wandb sync {'--append ' * bool(earlier_id)}{Path(self.run.dir).parent}"
                log.warning(f"wandb is offline, because {reason}. Upload this attempt later with: {sync}")

    def _start(self, recipe: Recipe, folder: RunFolder, mode: Literal["online", "offline"]) -> None:
        import wandb

        wandb.teardown()  # or a failed online start would leave its settings behind
        home = folder.path.absolute()
        for name in ("CACHE", "DATA", "ARTIFACT"):
            os.environ.setdefault(f"WANDB_{name}_DIR", str(home / "wandb" / name.lower()))
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self.run = wandb.init(
            id=self.id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=home,
            name=redact(recipe.run_name or home.name),
            project=recipe.wandb_project or os.environ.get("WANDB_PROJECT") or "long-finetune",
            entity=recipe.wandb_entity,
            group=recipe.wandb_group,
            config=redact(recipe.model_dump()),
            allow_val_change=True,
            # wandb's own snapshot would hold the command line and git remote as they are. Ours is attached instead.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_git=True, init_timeout=20),
        )
        # wandb's own counter cannot go back, and a resumed run takes some steps again.
        self.run.define_metric("*", step_metric="step")
        self.run.save(str(home / "metadata.json"), base_path=str(home), policy="now")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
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
        """With the network gone, wandb would retry for hours while the job holds its GPUs."""
        if self.run:
            closing = threading.Thread(target=self.run.finish, args=(int(failed),), daemon=True)
            closing.start()
            closing.join(10 if failed else 120)
