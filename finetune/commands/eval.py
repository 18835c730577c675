"""finetune eval"""

import argparse
import itertools
import math
import re
from pathlib import Path
from typing import Any

from finetune.commands.flags import Parser, add_record_flags, count, print_json, record_fields
from finetune.commands.ranks import ending_promptly, speaking_once
from finetune.console import log, set_console, table
from finetune.errors import UserError
from finetune.parallel.environment import detect_launch

FORMAT_VERSION = 1
_PATIENCE = 7 * 86400  # ranks meet only at the start and the end


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"it is not a regular expression ({error})") from None


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("eval", "Under `torchrun -m finetune eval`, ranks share the work. Run it again to carry on.")
    parser.add_argument("model", help="a run, a checkpoint, a model's folder or a Hub name")
    parser.flag("--data", "held-out chats, in any form that `finetune pack` reads", required=True, metavar="FILE")
    parser.flag("--base_model", "a second model to judge, for comparison")
    parser.flag("--adapter_base", "where an adapter's base model is, if it has moved", metavar="MODEL")
    parser.flag("--answer_pattern", "a regex that picks out the answer (default: <answer> tags, or all)", type=_pattern)
    parser.flag("--group_by", "a field; a group is right only if all its examples are", metavar="FIELD")
    parser.flag("--max_new_tokens", "the longest reply", type=count, default=512)
    parser.flag("--limit", "judge only the first so many records", type=count)
    parser.flag(
        "--dtype", "the compute type (default: bfloat16 on a GPU, float32 on a CPU)", choices=["bfloat16", "float32"]
    )
    parser.flag("--output_dir", "where the predictions go (default: under eval/ in the run, or here)", type=Path)
    parser.switch("--json", "print JSON")
    add_record_flags(parser)
    return parser.parse(argv)


def _describe(summary: dict[str, Any], folder: Path) -> str:
    unit = f"per {summary['group_by']}" if summary["group_by"] else "per example"
    lines = [("", "loss", f"accuracy {unit}", "95% interval", "unparsable", "cut off")]
    for role in ("base_model", "model"):
        if r := summary.get(role):
            interval = f"{r['interval'][0]:.1%} to {r['interval'][1]:.1%}"
            lines.append(
                (
                    r["name"],
                    f"{r['loss']:.4f}",
                    f"{r['accuracy']:.1%} of {r['groups']}",
                    interval,
                    r["unparsable"],
                    r["cut_off"],
                )
            )
    answers = f"matched by {summary['answer_pattern']}" if summary["answer_pattern"] else "compared whole"
    return f"{table(lines)}\n{summary['model']['examples']} examples; answers {answers}. Predictions are in {folder}"


def _output_folder(arguments: argparse.Namespace, name: str, run: Path | None) -> Path:
    data, model = Path(arguments.data).name.partition(".")[0], Path(name).absolute().name
    label = re.sub(r"[^\w.-]+", "_", data if run and run.absolute().name == model else f"{model}-{data}")
    label += f"-first-{arguments.limit}" if arguments.limit else ""
    folder: Path = arguments.output_dir or (run or Path()) / "eval" / label
    if folder.exists() and not (folder / "parts").is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Give --output_dir a new folder.")
    return folder


def _read_inputs(arguments: argparse.Namespace, candidates: dict[str, Any]) -> dict[str, Any]:
    """For each model, its encoder and the questions in its tokens."""
    from finetune.batching.markers import marker_start
    from finetune.data.records.inputs import Inputs
    from finetune.data.records.template import TEMPLATE_DATE
    from finetune.data.records.tokens import ChatEncoder
    from finetune.evaluation.predict import read_questions
    from finetune.limits import TEXT_CHARACTERS
    from finetune.text import read_text

    given, fields = (
        arguments.chat_template and read_text(arguments.chat_template, TEXT_CHARACTERS),
        record_fields(arguments),
    )
    inputs, template = {}, None
    for role, candidate in candidates.items():
        tokenizer = candidate.tokenizer()
        # A base model with no template is asked in the same words as the model.
        template = given or tokenizer.chat_template or template
        today = arguments.template_date or TEMPLATE_DATE
        encoder = ChatEncoder(tokenizer, template, today, arguments.last_turn_only, True, arguments.special_tokens)
        records = itertools.islice(Inputs([arguments.data], arguments.split, fields), arguments.limit)
        questions = read_questions(records, encoder, fields)
        context = getattr(candidate.saved.spec.config(), "max_position_embeddings", math.inf)
        if beyond := [question.place for question in questions if len(question.prompt) > context]:
            log.warning(
                f"{len(beyond)} prompt(s), such as {beyond[0]}, run past the {context:,} positions of "
                f"{candidate.name}. They are judged whole."
            )
        marker = candidate.saved.spec.marker
        if lacking := [q.place for q in questions if marker and marker_start(q.prompt, marker) == len(q.prompt)]:
            raise UserError(
                f"{len(lacking)} prompt(s), such as {lacking[0]}, lack the adapter's marker, so the base model would "
                f"answer them. It is {tokenizer.decode(marker)!r}. Use the chat template that it was trained with."
            )
        inputs[role] = encoder, questions
    return inputs


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with ending_promptly(), speaking_once():
        arguments = _parse(argv)
        set_console("warning", launch.rank)
        import torch

        from finetune.data.records.fields import normal_name
        from finetune.evaluation.models import find_candidate
        from finetune.evaluation.predict import predict
        from finetune.evaluation.score import TAGGED, Scorer
        from finetune.parallel.world import join, leave
        from finetune.storage import write_json, write_lines

        candidates = {
            role: find_candidate(name, arguments.adapter_base)
            for role in ("model", "base_model")
            if (name := getattr(arguments, role))
        }
        folder = _output_folder(arguments, candidates["model"].name, candidates["model"].run)
        inputs = _read_inputs(arguments, candidates)
        tagged = all(Scorer(TAGGED, None).answer(question.reference) for question in inputs["model"][1])
        scorer = Scorer(
            arguments.answer_pattern or (TAGGED if tagged else None),
            arguments.group_by and normal_name(arguments.group_by),
        )
        scorer.check(inputs["model"][1])

        world = join(launch, 1800, _PATIENCE)
        world.share_cores()
        dtype = getattr(torch, arguments.dtype or ("float32" if world.device.type == "cpu" else "bfloat16"))
        summary = {
            "format_version": FORMAT_VERSION,
            "data": arguments.data,
            "answer_pattern": scorer.pattern,
            "group_by": scorer.group_by,
            "limit": arguments.limit,
            "checkpoint_step": getattr(candidates["model"].saved.checkpoint, "step", None),
        }
        for role, (encoder, questions) in inputs.items():
            predictions = predict(
                candidates[role], encoder, questions, arguments.max_new_tokens, dtype, folder / "parts", world
            )
            scores, lines = scorer.score(questions, predictions)
            summary[role] = {"name": candidates[role].name, **scores}
            if world.rank == 0:
                write_lines(folder / ("predictions.jsonl" if role == "model" else "base_predictions.jsonl"), lines)
        if world.rank == 0:
            write_json(folder / "summary.json", summary)
            print_json(summary) if arguments.json else print(_describe(summary, folder))
    leave()
