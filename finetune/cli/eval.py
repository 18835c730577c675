"""finetune eval"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.asking import asking_parser, held_out, meet
from finetune.cli.flags import count, number, print_json
from finetune.cli.ranks import ending_promptly, speaking_once
from finetune.config.files import load_recipe
from finetune.support.console import command, log, say, set_console
from finetune.support.errors import UserError
from finetune.support.files import cache_root, digest
from finetune.support.hub import fetch
from finetune.support.launch import detect_launch

if TYPE_CHECKING:
    from finetune.evaluation.models import Candidate


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is not a regular expression ({error})") from None


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = asking_parser("eval", "a run, a sweep's folder", "held-out chats or text")
    parser.flag("--base_model", "a second model to evaluate, for comparison")
    parser.flag("--answer_pattern", "a regex that picks out the answer (default: <answer> tags, or all)", type=_pattern)
    parser.flag("--group_by", "a field; a group is right only if all its examples are", metavar="FIELD")
    parser.flag("--by", "break the results down by fields, or prompt_length", nargs="+", default=[], metavar="FIELD")
    parser.flag(
        "--max_length", "cut plain text into such documents (default: as packed, or the context)", type=number(int, 2)
    )
    parser.flag("--cut_context", "for plain text, the short context (default: an eighth, up to 2048)", type=count)
    parser.switch("--loss_only", "generate no replies")
    parser.flag("--seq_parallel_size", "ranks that share each row; implies --loss_only", type=count, default=1)
    parser.flag("--fsdp", "as in training, for a model that is too large for one GPU; implies --loss_only", default="")
    parser.flag("--output_dir", "where the predictions go (default: under eval/ in the run, or here)", type=Path)
    parser.flag("--cache_dir", "as for training; the base model's predictions are kept there")
    arguments = parser.parse(argv)
    arguments.loss_only |= arguments.seq_parallel_size > 1 or bool(arguments.fsdp)
    if arguments.loss_only and arguments.scorer:
        raise UserError("--scorer rates replies, and with only losses there are none. Remove one of the two.")
    return arguments


def _output_folder(arguments: argparse.Namespace, candidate: "Candidate", is_sweep: bool) -> Path:
    name, run = candidate.name, candidate.run
    data, model = Path(arguments.data).name.partition(".")[0], Path(name).absolute().name
    label = re.sub(r"[^\w.-]+", "_", data if run and run.absolute().name == model else f"{model}-{data}")
    label += "-" + re.sub(r"[^\w.-]+", "_", arguments.split) if arguments.split else ""
    label += "-loss" if arguments.loss_only else ""
    label += f"-first-{arguments.limit}" if arguments.limit else ""
    label += f"-overrides-{digest(candidate.overrides)[:6]}" if candidate.overrides else ""
    given = arguments.output_dir and arguments.output_dir / (model if is_sweep else "")
    folder: Path = given or (run or Path()) / "eval" / label
    if folder.exists() and not (folder / "parts").is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    return folder


def _models(name: str) -> tuple[list[str], bool]:
    """The models that a name stands for, and whether it is a sweep's folder."""
    from finetune.evaluation.report.summary import runs_in
    from finetune.run.folder import RunFolder

    path = Path(name).expanduser()
    if (path / "config.json").exists() or (runs := runs_in(path)) in ([], [path]):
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


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with ending_promptly(), speaking_once():
        arguments = _parse(argv)
        set_console("warning", launch.rank)
        (names, is_sweep), data = _models(arguments.model), held_out(arguments)  # before the slow imports
        data = replace(data, max_length=arguments.max_length or data.max_length)
        data = replace(data, loss_only=arguments.loss_only, cut_context=arguments.cut_context)
        for name in filter(None, (*names, arguments.base_model, arguments.adapter_base)):
            fetch(name)
        layout = load_recipe(seq_parallel_size=arguments.seq_parallel_size, fsdp=arguments.fsdp)

        from finetune.data.records.fields import normal_name
        from finetune.evaluation.describe import describe
        from finetune.evaluation.models import find_candidate
        from finetune.evaluation.scorers import Scorer
        from finetune.evaluation.task import Judging, Task
        from finetune.support.world import leave

        def find(name: str) -> "Candidate":
            return find_candidate(name, arguments.adapter_base).overridden(arguments.config_overrides)

        by = list(dict.fromkeys(normal_name(name) for given in arguments.by for name in given.split(",") if name))
        group_by, scorer = arguments.group_by and normal_name(arguments.group_by), arguments.scorer
        judging = Judging(arguments.answer_pattern, group_by, by, scorer and Scorer(scorer))
        world, summaries = None, {}
        base = {"base_model": find(arguments.base_model)} if arguments.base_model else {}
        for name in names:
            folder = _output_folder(arguments, model := find(name), is_sweep)
            task = Task(
                {"model": model, **base}, data, judging, folder, cache_root(arguments.cache_dir) / "predictions"
            )
            if not world:
                world, bf16 = meet(launch, arguments)
            if not arguments.output_dir:
                world.first(task.make_way)
            summaries[Path(name).name] = summary = task.run(world, layout.model_copy(update={"bf16": bf16}))
            if world.rank == 0 and not arguments.json:
                whole = f"{describe(summary)}\nPredictions are in {folder}" + ("\n" if is_sweep else "")
                say(f"{Path(name).name}: already evaluated" if is_sweep and task.was_done else whole)
        if launch.rank == 0 and arguments.json:
            print_json(summaries if is_sweep else summary)
        elif launch.rank == 0 and is_sweep:
            say(f"Compare them with: {command('report', arguments.model)}")
    leave()
