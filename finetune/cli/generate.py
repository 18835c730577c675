"""`finetune generate`: sample replies to prompts, into a file that `pack` reads."""

import contextlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.asking import AskingFlags, meet, shared_work
from finetune.cli.flags import check_new_jsonl, print_json
from finetune.cli.ranks import exiting_on_failure, reporting_mistakes_once
from finetune.cli.schema import Parser
from finetune.config.flags import REQUIRED, flag, home_path, number, repeated, switch
from finetune.support.console import counted, say, set_console
from finetune.support.errors import UserError
from finetune.support.launch import detect_launch
from finetune.support.limits import REPLIES_PER_PROMPT, TURNS, USUAL_TURNS

if TYPE_CHECKING:
    from finetune.evaluation.generation import Generation


@dataclass(frozen=True, kw_only=True)
class Options(AskingFlags):
    output: Path = flag("a new .jsonl file for the replies", REQUIRED, read=home_path, metavar="FILE")
    num_generations: int = flag("replies to each prompt", 1, read=number(int, 1, REPLIES_PER_PROMPT + 1))
    temperature: float = flag("0 takes the likeliest token", 1.0, read=number(float, 0))
    top_p: float = flag("draw from the likeliest tokens that have this share", 1.0, read=number(float, 1e-9))
    stop: tuple[str, ...] = repeated("a reply also ends after this text, and after the model's own", metavar="TEXT")
    tools: tuple[str, ...] = flag(
        "typed functions that the model may call, or a list of them", (), takes="several", metavar="MODULE:NAME"
    )
    max_turns: int = flag("with --tools, the most replies in an episode", USUAL_TURNS, read=number(int, 1, TURNS + 1))
    seed: int = flag("the same seed gives the same replies", 42, read=number(int, 0, 2**32))
    skip_bad: bool = switch("leave out the prompts that the server refuses")
    overwrite: bool = switch("replace the output")

    def __post_init__(self) -> None:
        if self.top_p > 1:
            raise UserError(f"--top_p is a share, and cannot be {self.top_p:g}. Give at most 1.")
        super().__post_init__()
        if not all(self.stop):
            raise UserError("--stop is empty. For a line break, write --stop $'\\n'.")


def _file_states(folder: Path) -> list[object]:
    """Return a cheap name for a model's files, which changes when the model is written again."""
    files = sorted(path for path in folder.glob("*") if path.name.endswith((".safetensors", "config.json")))
    return [str(folder.resolve()), [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]]


def _generation(options: Options) -> "Generation":
    """Read the prompts, open the model or name its server, and return the work that is to be done."""
    # The user's files are read before the slow imports, so that a mistake in them is refused at once.
    inputs = options.inputs()
    check_new_jsonl(options.output, options.overwrite, inputs.files)
    data = options.held_out(inputs)

    from finetune.data.tokenizer import load_tokenizer
    from finetune.engine.decoding.sampler import Sampling
    from finetune.evaluation.generation import Generation
    from finetune.evaluation.models import check_prompts
    from finetune.learner.setup import check_tools_suit
    from finetune.models.adapter import adapter_folder
    from finetune.models.checkpoint.format import text_files_of
    from finetune.models.config import generation_of
    from finetune.models.model import as_ids, stop_strings_of
    from finetune.sampling.episodes import Player
    from finetune.sampling.server import Server
    from finetune.sampling.tools import Tools

    model = None if options.server else options.open(options.model)
    if model:
        tokenizer = model.needed_tokenizer()
        stop_ids = model.stop_ids
        generation = model.generation
    else:  # A server may run a model that we could not, so only its tokenizer and its stop ids are read.
        files = text_files_of(options.model)
        tokenizer = load_tokenizer(files)
        generation = generation_of(files)
        stop_ids = as_ids(generation.get("eos_token_id"))
    encoder = data.encoder(tokenizer)
    tools = Tools.named(options.tools)
    room = model.context - data.max_new_tokens if model and not options.allow_long_prompts else math.inf
    player = Player(encoder, frozenset(stop_ids), tools, options.max_turns, room)
    prompts = replace(data, fields=replace(data.fields, options=tools.shown_in(data.fields.options))).prompts(encoder)
    stop_strings = (*stop_strings_of(generation), *options.stop)
    vocabulary = encoder.backend.get_vocab_size()
    sampling = Sampling(data.max_new_tokens, options.temperature, options.top_p, vocabulary, stop_strings)
    asked = player, prompts, options.num_generations, sampling, options.seed, options.output
    if model:
        check_tools_suit(model.spec, bool(tools))
        check_prompts(model, encoder, [(each.record.place, each.ids) for each in prompts], options.allow_long_prompts)
        return Generation(model, *asked)
    server = Server(options.server or "", options.server_model or options.model, sampling, encoder.backend)
    server.hide_credentials()
    if adapter_folder(files) and not options.server_model:
        server.refuse_unlisted_adapter()
    return Generation(server, *asked, _file_states(files), options.skip_bad)


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with exiting_on_failure(), reporting_mistakes_once(), contextlib.ExitStack() as held:
        options = Parser("generate", Options, shared_work("generate")).parse(argv)
        set_console("warning", launch.rank)
        generation = _generation(options)

        import torch

        from finetune.sampling.scorers import Scorer
        from finetune.support.world import leave

        scorer = Scorer(options.scorer) if options.scorer else None
        world = meet(launch)
        world.first(lambda: held.enter_context(generation.claimed()))
        replies = generation.sample(world, torch.bfloat16 if options.uses_bf16(world) else torch.float32)
        summary = world.first(lambda: generation.write(replies, scorer, options.overwrite))
        if launch.rank == 0 and options.json:
            print_json(summary)
        elif launch.rank == 0:
            reward = "" if summary["mean_reward"] is None else f" The mean reward is {summary['mean_reward']:.4g}."
            limits = "--max_new_tokens or --max_turns" if options.tools else "--max_new_tokens"
            if summary["left_out"]:
                reward += f" {summary['left_out']:,} more were refused by the server."
            say(
                f"Wrote {counted(summary['replies'], 'line')} for {counted(summary['prompts'], 'prompt')} to "
                f"{summary['output']}. {summary['cut_off']:,} reached {limits}.{reward}"
            )
    leave()
