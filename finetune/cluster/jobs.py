"""This module writes a run's job, and hands it to a scheduler or runs it in a child process.

The run's `job/` folder holds these files:

    recipe.yaml   The recipe, frozen when the job was made.
    job.sh        The script that the scheduler runs.
    scheduler     The scheduler's name, and for Ray its address.
    ids           The scheduler's ids of the job, with the newest last.
    local.log     The output of a run in a child process.
"""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import BinaryIO

import jinja2

from finetune.cluster.launch import TORCHRUN, train_command
from finetune.cluster.ray_jobs import ray_at
from finetune.cluster.schedulers import Resources, Scheduler, find_scheduler
from finetune.config.files import dump_recipe
from finetune.config.recipe import Recipe
from finetune.run.diagnosis import ATTEMPT_MARK
from finetune.run.folder import JOB_VARIABLE, RunFolder
from finetune.support.errors import UserError
from finetune.support.files import write_text
from finetune.support.secrets import redact

_INHERITED_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "WANDB_MODE")
_POLL_SECONDS = 0.2


def _refuse_credentials(resources: Resources) -> None:
    image = resources.container.image if resources.container else ""
    for line in (*resources.setup, *resources.directives, image):
        if redact(line) != line:
            raise UserError(
                "A --setup line or directive seems to hold a credential, which the job script would keep. "
                "Put it in a file of your own, and use --setup 'source FILE'."
            )


def _job_environment(run: RunFolder, resources: Resources) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | {
        "HF_HUB_OFFLINE": "1",  # Everything was fetched on submission.
        "OMP_NUM_THREADS": str(max(1, resources.cpus // resources.ranks)),
        JOB_VARIABLE: str(run.job),
    }


def _script_template() -> jinja2.Template:
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.from_string(Path(__file__).with_name("job.sh.jinja").read_text())


def job_script(recipe: Recipe, scheduler: Scheduler, resources: Resources) -> str:
    """Return the text of `job.sh`."""
    _refuse_credentials(resources)
    run = RunFolder(Path(recipe.output_dir).expanduser().absolute())
    environment = _job_environment(run, resources)
    launcher = scheduler.launcher(resources)
    torchrun = TORCHRUN
    uses_pyxis = False
    if container := resources.container:
        torchrun = [*container.apptainer_command(recipe, resources.gpus), container.python, *TORCHRUN[1:]]
        uses_pyxis = container.runtime == "pyxis"
        if uses_pyxis:
            if scheduler.name != "slurm":
                raise UserError("--container_image is for Slurm with Pyxis. Elsewhere, use --apptainer.")
            launcher += f" {shlex.join(container.srun_options(recipe))}"

    # Under Pyxis, each node's part of the script runs inside the container. So modules are loaded before that part,
    # on the host, and even a single node goes through the launcher.
    module_loads = [shlex.join(["module", "load", name]) for name in resources.modules]
    host_setup = module_loads if uses_pyxis else []
    node_setup = [*resources.setup] if uses_pyxis else [*module_loads, *resources.setup]
    needs_launcher = resources.nodes > 1 or uses_pyxis
    return _script_template().render(
        directives=scheduler.directives(run.path.name, resources),
        scheduler=scheduler,
        job=run.job,
        workdir=Path.cwd(),
        setup=node_setup,
        host_setup=host_setup,
        environment=environment,
        torchrun=torchrun,
        nodes=resources.nodes,
        ranks=resources.ranks,
        on_each_node=f"{launcher} " if needs_launcher else "",
        patience=int(recipe.ddp_timeout),
        mark=ATTEMPT_MARK,
    )


def named_scheduler(name: str | None, ray_address: str | None = None) -> Scheduler:
    """Return the scheduler that `--scheduler` names. `auto` takes the one that works on this machine."""
    if ray_address and name != "ray":
        raise UserError("--ray_address does nothing without --scheduler ray. Add that, or remove it.")
    return ray_at(ray_address) if name == "ray" else find_scheduler(name)


def live_job(run: RunFolder) -> tuple[Scheduler, str] | None:
    """Return the scheduler and the id of a run's job, if that job is still queued, running or suspended."""
    if not (run.job / "ids").exists():
        return None
    name_and_address = (run.job / "scheduler").read_text().split()
    scheduler = named_scheduler(*name_and_address)
    ids = (run.job / "ids").read_text().split()
    if ids and scheduler.is_live(ids[-1]):
        return scheduler, ids[-1]
    return None


def freeze_recipe(recipe: Recipe) -> Path:
    """Write the recipe into the job's folder, so that later edits to the user's file do not reach a queued job."""
    run = RunFolder(recipe.output_dir)
    run.check_ours()
    redacted = recipe.without_secrets()
    for key, value in recipe.model_dump().items():
        if redacted[key] != value:
            raise UserError(
                f"{key} seems to hold a credential, which the run folder would keep. Remove it, and have your code "
                "read it from the environment."
            )
    path = run.job / "recipe.yaml"
    write_text(path, dump_recipe(recipe.model_dump()))
    return path


def submit(recipe: Recipe, scheduler: Scheduler, resources: Resources) -> str:
    """Write a run's job, queue it, and return the job's id."""
    run = RunFolder(recipe.output_dir)
    script = job_script(recipe, scheduler, resources)
    if scheduler.name in ("pbs", "flux"):
        # Neither scheduler can warn of the time limit, so the run must stop by its own clock.
        usable_seconds = resources.seconds - resources.warning
        max_runtime = min(recipe.max_runtime or resources.seconds, usable_seconds)
        recipe = recipe.model_copy(update={"max_runtime": max_runtime})
    freeze_recipe(recipe)
    write_text(run.job / "job.sh", script)
    job_id = scheduler.send(run.job / "job.sh", resources)
    write_text(run.job / "scheduler", f"{scheduler.record}\n")
    write_text(run.job / "ids", f"{job_id}\n")
    return job_id


def _follow(child: subprocess.Popen[bytes], log: BinaryIO) -> bool:
    """Show a child's log until the child ends, and pass on any request to stop. Return whether there was one."""
    asked_to_stop = False

    def stop(_number: int, _frame: object) -> None:
        nonlocal asked_to_stop
        asked_to_stop = True
        os.write(2, b"\nWaiting for the run to save and stop.\n")  # The signal may have interrupted `print`.
        child.terminate()  # After the terminal's SIGINT, another SIGINT would count as a second Ctrl-C.

    previous_handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while True:
            is_running = child.poll() is None  # This comes before the read, so that no last words are missed.
            text = log.read()
            if not is_running and not text:
                break
            if not asked_to_stop:  # torchrun answers a signal with tracebacks, which only the log keeps.
                print(text.decode(errors="replace"), end="", flush=True)
            time.sleep(_POLL_SECONDS if is_running else 0)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return asked_to_stop


def run_here(recipe: Recipe, ranks: int) -> bool:
    """Train in a child process, show its log, and return whether it ended well.

    Raises:
        KeyboardInterrupt: If the user stopped the run.
    """
    run = RunFolder(recipe.output_dir)
    command = train_command(freeze_recipe(recipe), ranks)
    # The output goes through a file, since a pipe would end the run if this process were killed.
    log_file = run.job / "local.log"
    with log_file.open("ab", buffering=0) as output, log_file.open("rb") as log:
        output.write(f"{ATTEMPT_MARK}\n".encode())
        log.seek(0, os.SEEK_END)
        child = subprocess.Popen(command, stdout=output, stderr=output)
        asked_to_stop = _follow(child, log)
    if asked_to_stop or (run.state() == "preempted" and run.metadata()["stop_reason"] != "max_runtime"):
        print(f"{run.path.name}: {run.state() or 'not started'}. Run the sweep again to carry on.", flush=True)
        raise KeyboardInterrupt
    return child.returncode == 0
