"""A run's job: its script and frozen recipe in `job/`, and the scheduler or child process that runs it."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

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


def job_script(recipe: Recipe, scheduler: Scheduler, resources: Resources) -> str:
    for line in (*resources.setup, *resources.directives, resources.container.image if resources.container else ""):
        if redact(line) != line:
            raise UserError(
                "A --setup line or directive seems to hold a credential, which the job script would keep. "
                "Put it in a file of your own, and use --setup 'source FILE'."
            )
    run = RunFolder(Path(recipe.output_dir).expanduser().absolute())
    environment = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_CACHE", "WANDB_MODE") if name in os.environ}
    environment |= {
        "HF_HUB_OFFLINE": "1",  # all was fetched on submission
        "OMP_NUM_THREADS": str(max(1, resources.cpus // resources.ranks)),
        JOB_VARIABLE: str(run.job),
    }
    launcher = scheduler.launcher(resources)
    container, torchrun, on_host = resources.container, TORCHRUN, False
    if container:
        torchrun = [*container.apptainer_command(recipe, resources.gpus), container.python, *TORCHRUN[1:]]
        if on_host := container.runtime == "pyxis":  # then each node's part of the script runs inside it
            if scheduler.name != "slurm":
                raise UserError("--container_image is for Slurm with Pyxis. Elsewhere, use --apptainer.")
            launcher += f" {shlex.join(container.srun_options(recipe))}"
    modules = [shlex.join(["module", "load", name]) for name in resources.modules]
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.from_string(Path(__file__).with_name("job.sh.jinja").read_text()).render(
        directives=scheduler.directives(run.path.name, resources),
        scheduler=scheduler,
        job=run.job,
        workdir=Path.cwd(),
        setup=[*([] if on_host else modules), *resources.setup],
        host_setup=modules if on_host else [],
        environment=environment,
        torchrun=torchrun,
        nodes=resources.nodes,
        ranks=resources.ranks,
        on_each_node=f"{launcher} " if resources.nodes > 1 or on_host else "",
        patience=int(recipe.ddp_timeout),
        mark=ATTEMPT_MARK,
    )


def named_scheduler(name: str | None, ray_address: str | None = None) -> Scheduler:
    """`auto` takes the one that works here."""
    if ray_address and name != "ray":
        raise UserError("--ray_address does nothing without --scheduler ray. Add that, or remove it.")
    return ray_at(ray_address) if name == "ray" else find_scheduler(name)


def live_job(run: RunFolder) -> tuple[Scheduler, str] | None:
    """The run's job, if its scheduler still has it queued, running or suspended."""
    if not (run.job / "ids").exists():
        return None
    scheduler = named_scheduler(*(run.job / "scheduler").read_text().split())
    ids = (run.job / "ids").read_text().split()
    return (scheduler, ids[-1]) if ids and scheduler.is_live(ids[-1]) else None


def freeze_recipe(recipe: Recipe) -> Path:
    """Write the recipe into the job's folder, so that later edits to the user's file do not reach a queued job."""
    run = RunFolder(recipe.output_dir)
    run.check_ours()
    shown = recipe.without_secrets()
    for key, value in recipe.model_dump().items():
        if shown[key] != value:
            raise UserError(f"{key} seems to hold a credential, which the run folder would keep. Remove it.")
    write_text(run.job / "recipe.yaml", dump_recipe(recipe.model_dump()))
    return run.job / "recipe.yaml"


def submit(recipe: Recipe, scheduler: Scheduler, resources: Resources) -> str:
    run, script = RunFolder(recipe.output_dir), job_script(recipe, scheduler, resources)
    if scheduler.name in ("pbs", "flux"):  # neither can warn of the time limit
        recipe = recipe.model_copy(
            update={"max_runtime": min(recipe.max_runtime or resources.seconds, resources.seconds - resources.warning)}
        )
    freeze_recipe(recipe)
    write_text(run.job / "job.sh", script)
    job_id = scheduler.send(run.job / "job.sh", resources)
    write_text(run.job / "scheduler", f"{scheduler.record}\n")
    write_text(run.job / "ids", f"{job_id}\n")
    return job_id


def run_here(recipe: Recipe, ranks: int) -> bool:
    """Train in a child process, and show its log. Returns whether it ended well; a user's stop is raised."""
    run, command, asked = RunFolder(recipe.output_dir), train_command(freeze_recipe(recipe), ranks), []
    # Through a file, where a pipe would end the run if this process were killed.
    with (run.job / "local.log").open("ab", buffering=0) as output, (run.job / "local.log").open("rb") as tail:
        output.write(f"{ATTEMPT_MARK}\n".encode())
        tail.seek(0, os.SEEK_END)
        child = subprocess.Popen(command, stdout=output, stderr=output)

        def stop(number: int, _frame: object) -> None:
            asked.append(number)
            os.write(2, b"\nWaiting for the run to save and stop.\n")  # `print` may be what the signal interrupted
            child.terminate()  # not SIGINT: after the terminal's own, that would count as a second Ctrl-C

        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            while (running := child.poll() is None) | bool(text := tail.read()):
                if not asked:  # torchrun answers a signal with tracebacks, which the log keeps
                    print(text.decode(errors="replace"), end="", flush=True)
                time.sleep(0.2 if running else 0)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    if asked or (run.state() == "preempted" and run.metadata()["stop_reason"] != "max_runtime"):
        print(f"{run.path.name}: {run.state() or 'not started'}. Run the sweep again to carry on.", flush=True)
        raise KeyboardInterrupt
    return child.returncode == 0
