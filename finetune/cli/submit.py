"""finetune submit"""

import sys

from finetune.cli import queueing
from finetune.cli.flags import Parser, recipe_of
from finetune.cli.plan import describe
from finetune.support.console import command, printable, say
from finetune.support.errors import UserError


def main(argv: list[str]) -> None:
    parser = Parser("submit", "Takes --recipe and any flag of `finetune train`.")
    queueing.add_job_flags(parser, "the scheduler (default: the one found here)")
    parser.add_recipe_flags()
    arguments = queueing.parse_with_site(parser, argv)
    from finetune.cluster.jobs import job_script, live_job, named_scheduler, submit
    from finetune.run.folder import RunFolder

    recipe, scheduler = recipe_of(arguments), named_scheduler(arguments.scheduler, arguments.ray_address)
    checked = queueing.check(recipe, arguments, queueing.ranks_per_node(arguments), arguments.gpus > 0)
    resources, run = queueing.resources(arguments, checked.plan), RunFolder(recipe.output_dir)
    script = job_script(recipe, scheduler, resources)
    chosen = "" if arguments.scheduler == scheduler.name else f"Scheduler: {scheduler.name}, the one found here.\n\n"
    print(
        printable(f"{chosen}{describe(checked.plan)}\n"), file=sys.stderr
    )  # so that a dry run's output is the script alone
    if arguments.dry_run:
        queueing.note_missing_weights(recipe)
        print(script, end="")
    elif run.state() == "finished":
        say(f"The run in {run.path} is already finished. Nothing was submitted.")
    elif (live := live_job(run)) or run.state() == "running":
        how = f"Job {live[1]} is already queued or running" if live else "A process is already training"
        raise UserError(f"{how} in {run.path}. Cancel it first, or choose another output_dir.")
    else:
        job_id = submit(queueing.pinned(checked), scheduler, resources)
        say(
            f"Submitted {run.job / 'job.sh'} to {scheduler.name} as job {job_id}. "
            f"Follow it with: {command('report', run.path)}"
        )
