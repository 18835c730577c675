"""`finetune submit`: send a run to a scheduler."""

import sys

from finetune.cli.plan import describe
from finetune.cli.queueing import JobFlags, note_missing_weights, parse_job_flags, pinned, plan_job
from finetune.cli.schema import Parser
from finetune.support.console import command, printable, say
from finetune.support.errors import UserError


def main(argv: list[str]) -> None:
    options = parse_job_flags(Parser("submit", JobFlags, "Takes --recipe and any flag of `finetune train`."), argv)
    from finetune.cluster.jobs import job_script, live_job, named_scheduler, submit
    from finetune.run.folder import RunFolder

    recipe = options.load_recipe()
    scheduler = named_scheduler(options.scheduler, options.ray_address)
    planned = plan_job(recipe, options, options.ranks_per_node, on_gpus=options.gpus > 0)
    resources = options.resources(planned.plan)
    folder = RunFolder(recipe.output_dir)
    script = job_script(recipe, scheduler, resources)
    chosen = "" if options.scheduler == scheduler.name else f"Scheduler: {scheduler.name}, the one found here.\n\n"
    # The plan goes to stderr, so that a dry run's output is the script alone.
    print(printable(f"{chosen}{describe(planned.plan)}\n"), file=sys.stderr)
    if options.dry_run:
        note_missing_weights(planned.run)
        print(script, end="")
        return
    if folder.state() == "finished":
        say(f"The run in {folder.path} is already finished. Nothing was submitted.")
        return
    live = live_job(folder)
    if live or folder.state() == "running":
        obstacle = f"Job {live[1]} is already queued or running" if live else "A process is already training"
        raise UserError(f"{obstacle} in {folder.path}. Cancel it first, or choose another output_dir.")
    job_id = submit(pinned(planned.run), scheduler, resources)
    say(
        f"Submitted {folder.job / 'job.sh'} to {scheduler.name} as job {job_id}. "
        f"Follow it with: {command('report', folder.path)}"
    )
