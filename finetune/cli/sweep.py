"""finetune sweep"""

import os
import signal
import socket
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from finetune.cli.flags import count
from finetune.cli.queueing import (
    JobFlags,
    Planned,
    note_missing_weights,
    parse_job_flags,
    pinned,
    plan_job,
    scheduler_flag,
)
from finetune.cli.schema import Parser, argument, flag, switch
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


def _check(sweep: "Sweep", recipe: "Recipe", options: Options) -> Planned:
    from finetune.support.host import gpus

    here, visible = gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    local_gpus = here["gpu_count"] or 0
    if visible is not None:  # which NVML does not heed
        local_gpus = min(local_gpus, len(visible.replace(",", " ").split()))
    per_node = options.ranks_per_node if options.scheduler else options.nproc_per_node or local_gpus or 1
    # A dry run is for planning, and so assumes GPUs even on a login node.
    on_gpus = options.gpus > 0 if options.scheduler or options.dry_run else local_gpus > 0
    options = replace(options, gpu_type=options.gpu_type or here["gpu"])
    try:
        if sweep.budget:
            kind, amount = sweep.budget
            one_epoch = recipe.model_copy(
                update={"max_steps": -1, "num_train_epochs": 1.0, "output_dir": f"{recipe.output_dir}/.one-epoch"}
            )
            epoch = plan_job(one_epoch, options, per_node, on_gpus).plan
            steps = round(amount / epoch["tokens" if kind == "tokens" else "flops_needed"] * epoch["steps"])
            if not steps:
                raise UserError(f"A budget of {amount:g} {kind} is less than one step. Raise it.")
            recipe = recipe.model_copy(update={"max_steps": steps})
        return plan_job(recipe, options, per_node, on_gpus)
    except UserError as error:
        raise UserError(f"Nothing was started, because of the point {recipe.run_name}:\n{error}") from None


def _cancel(runs: list["RunFolder"]) -> None:
    from finetune.cluster.jobs import live_job

    for run in runs:
        if live := live_job(run):
            live[0].stop(live[1])
            say(f"{run.path.name}: cancelled job {live[1]}")
        elif run.state() == "running" and run.metadata()["host"] == socket.gethostname():
            os.kill(run.metadata()["pid"], signal.SIGTERM)
            say(f"{run.path.name}: asked to save and stop")
        elif run.state() == "running":
            say(f"{run.path.name}: runs on {run.metadata()['host']}; cancel it from there")


def _tidy(run: "RunFolder") -> None:
    from finetune.models.export.files import model_damage
    from finetune.run.checkpoints import delete_checkpoint, saved_by
    from finetune.run.identity import Identity

    saved = saved_by(run.path, Identity.from_stored(run.metadata()["identity"])) if run.state() == "finished" else []
    if saved and (problem := model_damage(run.path, thorough=True)):
        again = command("export", run.path, "--output_dir", f"{run.path}-again")
        log.warning(f"{run.path} keeps its checkpoints, since its model is damaged: {problem}. Run: {again}")
        return
    for path in saved:
        delete_checkpoint(path)
        say(f"Deleted {path}")


def _preview(points: list[Planned], states: list[str]) -> None:
    def line(name: str, state: str, steps: int, time: float | None, disk: int) -> tuple[str, ...]:
        return name, state, f"{steps:,}", "-" if time is None else hours(time), size(disk)

    figures = [(p.plan["steps"], p.plan["hours"], p.plan["disk_bytes"]) for p in points]
    lines = [line(str(p.run.recipe.run_name), state, *f) for p, state, f in zip(points, states, figures, strict=True)]
    steps, times, disk = zip(*figures, strict=True)
    total = line("all", "", sum(steps), None if None in times else sum(times), sum(disk))
    say(table([("point", "state", "steps", "hours", "disk"), *lines, total]))
    if plan := points[0].plan["gpu"] and points[0].plan:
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
        _cancel([RunFolder(path) for path in sorted(sweep.folder.glob("*/")) if not options.dry_run])
        return 0
    scheduler = (
        named_scheduler(options.scheduler, options.ray_address) if options.scheduler or options.ray_address else None
    )
    points = [_check(sweep, recipe, options) for recipe in sweep.points]
    if not all(point.run.validation for point in points):
        log.warning("Without tokenized_mds_validation, `finetune report` cannot rank this sweep's runs.")
    if scheduler:
        job_script(sweep.points[0], scheduler, options.resources(points[0].plan))
    states = [point_state(run) for run in runs]
    if options.dry_run:
        for of_one_model in {point.run.model.name: point.run for point in points}.values():
            note_missing_weights(of_one_model)
        _preview(points, states)
        return 0

    wanted = ("new", "broken", "failed") if options.retry_failed else ("new", "broken")
    recipes = [None if state == "finished" else pinned(p.run) for p, state in zip(points, states, strict=True)]
    room, failed = (options.max_queued or len(runs)) - states.count("live"), []
    # Live points come last: one that an earlier, killed sweep left behind may have ended by then.
    for number in sorted(range(len(runs)), key=lambda number: states[number] == "live"):
        point, recipe, run = points[number], recipes[number], runs[number]
        state, name = point_state(run), run.path.name  # again, since hours may have passed
        if not recipe or state not in wanted:
            say(f"{name}: failed; add --retry_failed to run it again" if state == "failed" else f"{name}: {state}")
            failed += [name] if state == "failed" else []
        elif not scheduler:
            say(f"{name}: {'starting' if state == 'new' else 'resuming'}")
            failed += [] if run_here(recipe, point.run.layout.ranks) else [name]
        elif room <= 0:
            say(f"{name}: waits for room under --max_queued; run the sweep again later")
        else:
            try:
                say(f"{name}: submitted as job {submit(recipe, scheduler, options.resources(point.plan))}")
                room -= 1
            except UserError as error:
                say(f"{name}: {error}")
                failed.append(name)
        if options.delete_checkpoints:
            _tidy(run)
    outcome = f"{len(failed)} of {len(runs)} points failed. " if failed else ""
    say(f"{outcome}Compare them with: {command('report', sweep.folder)}")
    return int(bool(failed))
