"""`finetune eval`: measure a model's loss and accuracy on held-out data."""

import argparse
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.asking import AskingFlags, meet, shared_work
from finetune.cli.flags import print_json
from finetune.cli.ranks import exiting_on_failure, reporting_mistakes_once
from finetune.cli.schema import Parser
from finetune.config.flags import argument, count, flag, number, switch
from finetune.support.console import command, log, say, set_console
from finetune.support.errors import UserError
from finetune.support.files import digest
from finetune.support.launch import Launch, detect_launch
from finetune.support.store import cache_root

if TYPE_CHECKING:
    from finetune.models.model import Model


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is not a regular expression ({error})") from None


@dataclass(frozen=True, kw_only=True)
class Options(AskingFlags):
    model: str = argument("a run, a sweep's folder, a checkpoint, a model's or an adapter's folder, or a Hub name")
    data: str = flag(
        "the records, in any form that `pack` reads (default: the run's held-out ones)", "", metavar="FILE"
    )
    base_model: str | None = flag("a second model, for comparison (default without --data: the run's starting model)")
    answer_pattern: str | None = flag(
        "a regex that picks out the answer (default: <answer> tags, or all)", read=_pattern
    )
    group_by: str | None = flag("a field; a group is right only if all its examples are", metavar="FIELD")
    by: tuple[str, ...] = flag(
        "break the results down by fields, or prompt_length", (), takes="several", metavar="FIELD"
    )
    max_length: int | None = flag(
        "cut plain text into such documents (default: as packed, or the context)", read=number(int, 2)
    )
    cut_context: int | None = flag("for plain text, the short context (default: an eighth, up to 2048)", read=count)
    loss_only: bool = switch("generate no replies")
    seq_parallel_size: int = flag("ranks that share each row; implies --loss_only", 1, read=count)
    fsdp: str = flag("as in training, for a model that is too large for one GPU; implies --loss_only", "")
    output_dir: Path | None = flag("where the predictions go (default: under eval/ in the run, or here)", read=Path)
    cache_dir: str | None = flag("as for training; the base model's predictions are kept there")

    @property
    def has_no_replies(self) -> bool:
        return self.loss_only or self.seq_parallel_size > 1 or bool(self.fsdp)


def _output_folder(options: Options, model: "Model", is_sweep: bool) -> Path:
    """Return the folder for a model's predictions. Its default name tells apart evaluations of different kinds."""

    def safe(text: str) -> str:
        return re.sub(r"[^\w.-]+", "_", text)

    data_name = Path(options.data).name.partition(".")[0]
    model_name = Path(model.name).absolute().name
    is_the_runs_own = model.run and model.run.absolute().name == model_name
    label = safe(data_name if is_the_runs_own else f"{model_name}-{data_name}")
    if options.split:
        label += f"-{safe(options.split)}"
    if options.has_no_replies:
        label += "-loss"
    if options.server:
        label += "-served"
    if options.limit:
        label += f"-first-{options.limit}"
    if model.overrides:
        label += f"-overrides-{digest(model.overrides)[:6]}"
    if options.output_dir:
        folder = options.output_dir / (model_name if is_sweep else "")
    else:
        folder = (model.run or Path()) / "eval" / label
    if folder.exists() and not (folder / "parts").is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    return folder


def _model_names(name: str) -> tuple[list[str], bool]:
    """Return the models that a name stands for, and whether it is a sweep's folder."""
    from finetune.evaluation.report.summary import runs_in
    from finetune.run.folder import RunFolder

    path = Path(name).expanduser()
    if (path / "config.json").exists():
        return [name], False
    runs = runs_in(path)
    if runs in ([], [path]):
        return [name], False
    states = {run: RunFolder(run).state() for run in runs}
    for run, state in states.items():
        if state != "finished":
            log.warning(f"{run.name} is {state or 'not started'}, and is left for later.")
    if "finished" not in states.values():
        raise UserError(
            f"No run in {path} has finished. Wait for one, or name a run to evaluate its newest checkpoint."
        )
    return [str(run) for run, state in states.items() if state == "finished"], True


def _starting_model(started_from: dict[str, str]) -> str | None:
    """Return the model that a run's metadata names as its start, unless that model is gone."""
    from finetune.support.hub import fetch

    name = started_from.get("model")
    if not name or (Path(name).is_absolute() and not Path(name).exists()):
        log.warning("The model that the run started from is not at hand. To compare with it, give --base_model.")
        return None
    commit = started_from["commit"]
    has_moved_on = name == started_from["base"] and commit and fetch(name).name != commit
    return str(fetch(name, commit, weights=True)) if has_moved_on else name


def _with_the_runs_own(options: Options, name: str) -> Options:
    """Without `--data`, take the records that a run held out, and compare with the model that it started from."""
    from finetune.run.folder import RunFolder

    path = Path(name).expanduser()
    run = RunFolder(path) if RunFolder(path).is_run() else RunFolder(path.parent)  # A checkpoint lies in its run.
    records = run.held_out_records() if path.is_dir() else None
    if not records:
        raise UserError(f"{name} is not a run with held-out records. Name the records with --data FILE.")
    base = options.base_model
    if not base and not options.server:
        base = _starting_model(run.metadata().get("started_from") or {})
    return replace(options, data=str(records), base_model=base)


def _evaluate(options: Options, launch: Launch) -> None:
    from finetune.config.files import load_recipe
    from finetune.support.hub import fetch

    # The user's files are read before the slow imports, so that a mistake in them is refused at once.
    if options.has_no_replies and options.scorer:
        raise UserError("--scorer rates replies, and with only losses there are none. Remove one of the two.")
    names, is_sweep = _model_names(options.model)
    if options.server and (options.has_no_replies or is_sweep):
        raise UserError("A server gives the replies of one model, and no losses. Name one model, and ask for replies.")
    if not options.data:
        options = _with_the_runs_own(options, names[0])
    data = options.held_out(options.inputs())
    max_length = options.max_length or data.max_length
    data = replace(data, max_length=max_length, loss_only=options.has_no_replies, cut_context=options.cut_context)
    for name in filter(None, (*names, options.base_model, options.adapter_base)):
        fetch(name)
    layout = load_recipe(seq_parallel_size=options.seq_parallel_size, fsdp=options.fsdp)

    from finetune.data.options import field_names
    from finetune.data.records.fields import normal_name
    from finetune.evaluation.describe import describe
    from finetune.evaluation.task import Judging, Task
    from finetune.models.opening import open_model
    from finetune.sampling.scorers import Scorer

    group_by = normal_name(options.group_by) if options.group_by else None
    scorer = Scorer(options.scorer) if options.scorer else None
    judging = Judging(options.answer_pattern, group_by, field_names(options.by), scorer)
    base = {"base_model": options.open(options.base_model)} if options.base_model else {}
    world = None
    summaries = {}
    for name in names:
        served = (options.server, options.server_model) if options.server else None
        model = open_model(name, base=options.adapter_base) if served else options.open(name)
        folder = _output_folder(options, model, is_sweep)
        task = Task(
            {"model": model, **base}, data, judging, folder, cache_root(options.cache_dir) / "predictions", served
        )
        world = world or meet(launch)
        if not options.output_dir:
            world.first(task.make_way)
        summary = task.run(world, layout.model_copy(update={"bf16": options.uses_bf16(world)}))
        summaries[Path(name).name] = summary
        if launch.rank or options.json:
            continue
        if is_sweep and task.was_done:
            say(f"{Path(name).name}: already evaluated")
        else:
            say(f"{describe(summary)}\nPredictions are in {folder}" + ("\n" if is_sweep else ""))
    if launch.rank == 0 and options.json:
        print_json(summaries if is_sweep else summary)
    elif launch.rank == 0 and is_sweep:
        say(f"Compare them with: {command('report', options.model)}")


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with exiting_on_failure(), reporting_mistakes_once():
        options = Parser("eval", Options, shared_work("eval")).parse(argv)
        set_console("warning", launch.rank)
        _evaluate(options, launch)
    from finetune.support.world import leave

    leave()
