"""Comparing the run that `finetune plan` resolves with the one that a Trainer has."""

from finetune.cli.plan import Options, planned_run


def _facts(run):
    second = run.second_model
    return {
        "identity": run.identity,
        "layout": run.layout,
        "model": run.spec,
        "stop ids": run.model.stop_ids,
        "second model": second and second.spec,
        "schedule": run.schedule,
        "planner": run.planner,
        "demand": run.demand,
        "rows": [run.order.rows(step) for step in range(run.schedule.steps)],
        "disk": run.disk_bytes(),
    }


def assert_planned_as_trained(trainer, recipe=None, **settings):
    planned = planned_run(Options(recipe=recipe, settings=settings, gpus=trainer._run.layout.ranks))
    trained = _facts(trainer._run)
    for name, fact in _facts(planned).items():
        assert fact == trained[name], (name, fact, trained[name])
