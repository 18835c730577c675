"""finetune eval"""

import argparse
import itertools
import re
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.basics.console import command, log, say, set_console
from finetune.basics.errors import UserError
from finetune.commands.flags import Parser, add_record_flags, count, number, print_json, record_fields
from finetune.commands.ranks import ending_promptly, speaking_once
from finetune.config.files import load_recipe
from finetune.parallel.environment import detect_launch
from finetune.system.hub import fetch

if TYPE_CHECKING:
    from finetune.evaluation.questions import HeldOut

_PATIENCE = 7 * 86400  # ranks meet only at the start and the end


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is not a regular expression ({error})") from None


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("eval", "Under `torchrun -m finetune eval`, ranks share the work. Run it again to carry on.")
    parser.add_argument(
        "model", help="a run, a sweep's folder, a checkpoint, a model's or an adapter's folder, or a Hub name"
    )
    parser.flag(
        "--data", "held-out chats or text, in any form that `finetune pack` reads", required=True, metavar="FILE"
    )
    parser.flag("--base_model", "a second model to evaluate, for comparison")
    parser.flag("--adapter_base", "where an adapter's base model is, if it has moved", metavar="MODEL")
    parser.flag("--answer_pattern", "a regex that picks out the answer (default: <answer> tags, or all)", type=_pattern)
    parser.flag("--group_by", "a field; a group is right only if all its examples are", metavar="FIELD")
    parser.flag("--max_new_tokens", "the longest reply", type=count, default=512)
    parser.flag(
        "--max_length", "cut plain text into such documents (default: as packed, or the context)", type=number(int, 2)
    )
    parser.flag("--limit", "evaluate only the first so many records", type=count)
    parser.flag(
        "--dtype", "the compute type (default: bfloat16 on a GPU, float32 on a CPU)", choices=["bfloat16", "float32"]
    )
    parser.switch("--loss_only", "generate no replies")
    parser.flag("--seq_parallel_size", "ranks that share each row; implies --loss_only", type=count, default=1)
    parser.flag("--fsdp", "as in training, for a model that is too large for one GPU; implies --loss_only", default="")
    parser.flag("--output_dir", "where the predictions go (default: under eval/ in the run, or here)", type=Path)
    parser.switch("--json", "print JSON")
    add_record_flags(parser)
    arguments = parser.parse(argv)
    arguments.loss_only |= arguments.seq_parallel_size > 1 or bool(arguments.fsdp)
    return arguments


def _output_folder(arguments: argparse.Namespace, name: str, run: Path | None, is_sweep: bool) -> Path:
    data, model = Path(arguments.data).name.partition(".")[0], Path(name).absolute().name
    label = re.sub(r"[^\w.-]+", "_", data if run and run.absolute().name == model else f"{model}-{data}")
    label += "-" + re.sub(r"[^\w.-]+", "_", arguments.split) if arguments.split else ""
    label += "-loss" if arguments.loss_only else ""
    label += f"-first-{arguments.limit}" if arguments.limit else ""
    given = arguments.output_dir and arguments.output_dir / (model if is_sweep else "")
    folder: Path = given or (run or Path()) / "eval" / label
    if folder.exists() and not (folder / "parts").is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    return folder


def _models(name: str) -> tuple[list[str], bool]:
    """The models that a name stands for, and whether it is a sweep's folder."""
    from finetune.runs.folder import RunFolder
    from finetune.runs.report.summary import runs_in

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


def _manifest(data: Path) -> dict[str, Any]:
    """That of the `pack` that held these records out, if one did."""
    from finetune.data.shards.listing import HELD_OUT, MANIFEST
    from finetune.system.storage import read_json

    return read_json(data.with_name(MANIFEST)) if data.name == HELD_OUT and data.with_name(MANIFEST).exists() else {}


def _held_out(arguments: argparse.Namespace) -> "HeldOut":
    from finetune.basics.limits import TEXT_CHARACTERS
    from finetune.data.files.inputs import Inputs
    from finetune.data.records.fields import normal_name
    from finetune.data.records.template import TEMPLATE_DATE
    from finetune.evaluation.questions import HeldOut
    from finetune.system.text import read_text

    # Flags come first. What they leave open is read as `pack` read it.
    manifest = _manifest(Path(arguments.data).expanduser().absolute())
    packed, template = manifest.get("settings", {}), manifest.get("chat_template") or {}
    fields = record_fields(arguments).beside(packed.get("fields", {}))
    return HeldOut(
        name=arguments.data,
        records=list(itertools.islice(Inputs([arguments.data], arguments.split, fields), arguments.limit)),
        fields=fields,
        template=arguments.chat_template and read_text(arguments.chat_template, TEXT_CHARACTERS),
        today=arguments.template_date or (date.fromisoformat(template["date"]) if template else TEMPLATE_DATE),
        last_turn_only=arguments.last_turn_only or packed.get("last_turn_only", False),
        special_tokens=arguments.special_tokens or packed.get("special_tokens", "refuse"),
        max_length=arguments.max_length or packed.get("max_length"),
        limit=arguments.limit,
        pattern=arguments.answer_pattern,
        group_by=arguments.group_by and normal_name(arguments.group_by),
        max_new_tokens=arguments.max_new_tokens,
        split=arguments.split,
        loss_only=arguments.loss_only,
        packed_template=(manifest["tokenizer"]["fingerprint"], template["text"])
        if template and packed.get("own_template")
        else None,
    )


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with ending_promptly(), speaking_once():
        arguments = _parse(argv)
        set_console("warning", launch.rank)
        (names, is_sweep), data = _models(arguments.model), _held_out(arguments)  # before the slow imports
        for name in filter(None, (*names, arguments.base_model, arguments.adapter_base)):
            fetch(name)
        layout = load_recipe(seq_parallel_size=arguments.seq_parallel_size, fsdp=arguments.fsdp)

        from finetune.evaluation.describe import describe
        from finetune.evaluation.models import find_candidate
        from finetune.evaluation.task import Task
        from finetune.parallel.world import join, leave

        world, summaries = None, {}
        base = (
            {"base_model": find_candidate(arguments.base_model, arguments.adapter_base)} if arguments.base_model else {}
        )
        for name in names:
            model = find_candidate(name, arguments.adapter_base)
            folder = _output_folder(arguments, model.name, model.run, is_sweep)
            shared = Path(arguments.model).expanduser() / "eval" if is_sweep else folder  # a base model answers once
            task = Task({"model": model, **base}, data, folder, shared / "parts")
            if not world:
                world = join(launch, 1800, _PATIENCE)
                world.share_cores()
            if not arguments.output_dir:
                world.first(task.make_way)
            dtype = arguments.dtype or ("float32" if world.device.type == "cpu" else "bfloat16")
            summaries[Path(name).name] = summary = task.run(
                world, layout.model_copy(update={"bf16": dtype == "bfloat16"})
            )
            if world.rank == 0 and not arguments.json:
                whole = f"{describe(summary)}\nPredictions are in {folder}" + ("\n" if is_sweep else "")
                say(f"{Path(name).name}: already evaluated" if is_sweep and task.was_done else whole)
        if launch.rank == 0 and arguments.json:
            print_json(summaries if is_sweep else summary)
        elif launch.rank == 0 and is_sweep:
            say(f"Compare them with: {command('report', arguments.model)}")
    leave()
