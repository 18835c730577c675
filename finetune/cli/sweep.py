"""`finetune sweep` runs a grid of settings, here or through a scheduler.

Each point of the grid is a run with its own folder. All points are checked before any starts, and running the command
again carries on with the points that have not finished.
"""

import os
import signal
import socket
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from finetune.cli.queueing import (
    JobFlags,
    Planned,
    note_missing_weights,
    parse_job_flags,
    pinned,
    plan_job,
    scheduler_flag,
)
from finetune.cli.schema import Parser
from finetune.config.flags import argument, count, flag, switch
from finetune.support.console import command, hours, log, say, size, table
from finetune.support.errors import UserError

if TYPE_CHECKING:
    from finetune.cluster.sweeps import Sweep
    from finetune.config.recipe import Recipe
    from finetune.run.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Options(JobFlags):
    sweep: str = argument("a sweep file, or a shipped one by name; give it first")
    scheduler: str | None = scheduler_flag("submit each point (default: run them here, one after another)")
    max_queued: int | None = flag("keep at most this many jobs with the scheduler; run again to top up", read=count)
    retry_failed: bool = switch("run failed points again")
    cancel: bool = switch("stop the sweep's live points")
    delete_checkpoints: bool = switch("delete the checkpoints of finished points; their models stay")


def _parse(argv: list[str]) -> Options:
    if any(word.partition("=")[0] == "--recipe" for word in argv):
        raise UserError("A sweep file names its own recipe. Remove --recipe, and give the sweep file first.")
    more = "Run it again to carry on. Any flag of `finetune train` applies to every point."
    return parse_job_flags(Parser("sweep", Options, more), argv)


def _with_budget(recipe: "Recipe", kind: str, amount: float, epoch: dict[str, Any]) -> "Recipe":
    """Return the recipe with as many steps as a budget of tokens or FLOPs allows. `epoch` is the plan of one epoch."""
    cost_of_epoch = epoch["tokens" if kind == "tokens" else "flops_needed"]
    steps = round(amount / cost_of_epoch * epoch["steps"])
    if not steps:
        raise UserError(f"A budget of {amount:g} {kind} is less than one step. Raise it.")
    return recipe.model_copy(update={"max_steps": steps})


def _check(sweep: "Sweep", recipe: "Recipe", options: Options) -> Planned:
    """Check and plan one point, for the scheduler's nodes or else for this machine."""
    from finetune.support.host import gpus

    here = gpus()
    local_gpus = here["gpu_count"] or 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:  # NVML counts the GPUs without heeding this variable.
        local_gpus = min(local_gpus, len(visible.replace(",", " ").split()))
    per_node = options.ranks_per_node if options.scheduler else (options.nproc_per_node or local_gpus or 1)
    # A dry run is for planning, and so assumes GPUs even on a login node.
    gpus_per_node = options.gpus if options.scheduler or options.dry_run else local_gpus
    on_gpus = gpus_per_node > 0
    options = replace(options, gpu_type=options.gpu_type or here["gpu"])
    try:
        if sweep.budget:
            kind, amount = sweep.budget
            one_epoch = recipe.model_copy(
                update={"max_steps": -1, "num_train_epochs": 1.0, "output_dir": f"{recipe.output_dir}/.one-epoch"}
            )
            epoch = plan_job(one_epoch, options, per_node, on_gpus).plan
            if recipe.data:  # The budget is counted in steps of the batch that was chosen for the epoch.
                recipe = recipe.model_copy(update={"global_batch_size": epoch["global_batch_size"]})
            recipe = _with_budget(recipe, kind, amount, epoch)
        return plan_job(recipe, options, per_node, on_gpus)
    except UserError as error:
        raise UserError(f"Nothing was started, because of the point {recipe.run_name}:\n{error}") from None


def _cancel(runs: list["RunFolder"], dry_run: bool) -> None:
    from finetune.cluster.jobs import live_job

    jobs = [(run, live_job(run)) for run in runs]
    going = [(run, live) for run, live in jobs if live or run.state() == "running"]
    if not going:
        say("No point of this sweep is queued or running.")
    for run, live in going:
        if not live and run.metadata()["host"] != socket.gethostname():
            say(f"{run.path.name}: runs on {run.metadata()['host']}; cancel it from there")
        elif dry_run:
            say(f"{run.path.name}: would be stopped")
        elif live:
            scheduler, job_id = live
            scheduler.stop(job_id)
            say(f"{run.path.name}: cancelled job {job_id}")
        else:
            os.kill(run.metadata()["pid"], signal.SIGTERM)
            say(f"{run.path.name}: asked to save and stop")


def _tidy(run: "RunFolder") -> None:
    """Delete a finished run's checkpoints, unless its exported model is damaged."""
    from finetune.models.export.files import model_damage
    from finetune.run.checkpoints import delete_checkpoint, saved_by
    from finetune.run.identity import Identity

    if run.state() != "finished":
        return
    saved = saved_by(run.path, Identity.from_stored(run.metadata()["identity"]))
    if not saved:
        return
    problem = model_damage(run.path, thorough=True)
    if problem:
        again = command("export", run.path, "--output_dir", f"{run.path}-again")
        log.warning(f"{run.path} keeps its checkpoints, since its model is damaged: {problem}. Run: {again}")
        return
    for path in saved:
        delete_checkpoint(path)
        say(f"Deleted {path}")


def _preview(points: list[Planned], states: list[str]) -> None:
    """Print a table of the points, with the steps, hours and disk space of each and of all together."""

    def line(name: str, state: str, steps: int, time: float | None, disk: int) -> tuple[str, ...]:
        return name, state, f"{steps:,}", "-" if time is None else hours(time), size(disk)

    lines = []
    for point, state in zip(points, states, strict=True):
        plan = point.plan
        lines.append(line(str(point.run.recipe.run_name), state, plan["steps"], plan["hours"], plan["disk_bytes"]))
    times = [point.plan["hours"] for point in points]
    total_time = None if None in times else sum(times)
    total_steps = sum(point.plan["steps"] for point in points)
    total_disk = sum(point.plan["disk_bytes"] for point in points)
    total = line("all", "", total_steps, total_time, total_disk)
    say(table([("point", "state", "steps", "hours", "disk"), *lines, total]))
    plan = points[0].plan
    if plan["gpu"]:
        say(
            f"Hours are estimates for {plan['layout'].partition(' =')[0]} on {plan['gpu']} at "
            f"{plan['utilisation']:.0%} of peak."
        )


def main(argv: list[str]) -> int:
    options = _parse(argv)
    from finetune.cluster.jobs import job_script, named_scheduler, run_here, submit
    from finetune.cluster.sweeps import load_sweep, point_state
    from finetune.run.folder import RunFolder

    if not options.scheduler and (options.nodes > 1 or options.apptainer or options.container_image):
        raise UserError("A sweep here uses one node and no container. Add --scheduler for those.")
    sweep = load_sweep(options.sweep, options.settings)
    runs = [RunFolder(recipe.output_dir) for recipe in sweep.points]
    if options.cancel:
        _cancel([RunFolder(path) for path in sorted(sweep.folder.glob("*/"))], options.dry_run)
        return 0
    scheduler = None
    if options.scheduler or options.ray_address:
        scheduler = named_scheduler(options.scheduler, options.ray_address)
    points = [_check(sweep, recipe, options) for recipe in sweep.points]
    if not all(point.run.validation for point in points):
        log.warning("Without tokenized_mds_validation, `finetune report` cannot rank this sweep's runs.")
    if scheduler:  # The script is made only to refuse bad flags before anything starts.
        job_script(sweep.points[0], scheduler, options.resources(points[0].plan))
    states = [point_state(run) for run in runs]
    if options.dry_run:
        run_by_model = {point.run.model.name: point.run for point in points}
        for resolved in run_by_model.values():
            note_missing_weights(resolved)
        _preview(points, states)
        return 0

    wanted = ("new", "broken", "failed") if options.retry_failed else ("new", "broken")
    recipes = [None if state == "finished" else pinned(point.run) for point, state in zip(points, states, strict=True)]
    room = (options.max_queued or len(runs)) - states.count("live")
    failed = []
    # Live points come last: one that an earlier, killed sweep left behind may have ended by then.
    for number in sorted(range(len(runs)), key=lambda number: states[number] == "live"):
        point = points[number]
        recipe = recipes[number]
        run = runs[number]
        name = run.path.name
        state = point_state(run)  # The state is read again, since hours may have passed.
        if not recipe or state not in wanted:
            if state == "failed":
                say(f"{name}: failed; add --retry_failed to run it again")
                failed.append(name)
            else:
                say(f"{name}: {state}")
        elif not scheduler:
            say(f"{name}: {'starting' if state == 'new' else 'resuming'}")
            if not run_here(recipe, point.run.layout.ranks):
                failed.append(name)
        elif room <= 0:
            say(f"{name}: waits for room under --max_queued; run the sweep again later")
        else:
            try:
                job_id = submit(recipe, scheduler, options.resources(point.plan))
                say(f"{name}: submitted as job {job_id}")
                room -= 1
            except UserError as error:
                say(f"{name}: {error}")
                failed.append(name)
        if options.delete_checkpoints:
            _tidy(run)
    outcome = f"{len(failed)} of {len(runs)} points failed. " if failed else ""
    say(f"{outcome}Compare them with: {command('report', sweep.folder)}")
    return 1 if failed else 0
