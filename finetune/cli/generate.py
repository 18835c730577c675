"""finetune generate"""

import argparse
from pathlib import Path
from typing import Any

from finetune.cli.asking import asking_parser, held_out, meet
from finetune.cli.flags import count, new_file, number, print_json
from finetune.cli.ranks import ending_promptly, speaking_once
from finetune.support.console import counted, say, set_console
from finetune.support.errors import UserError
from finetune.support.launch import detect_launch


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = asking_parser("generate", "a run", "prompts, with or without answers")
    parser.flag("--output", "a new .jsonl file for the replies", type=Path, required=True, metavar="FILE")
    parser.flag("--num_generations", "replies to each prompt", type=count, default=1)
    parser.flag("--temperature", "0 takes the likeliest token", type=number(float, 0), default=1.0)
    parser.flag("--top_p", "draw from the likeliest tokens that have this share", type=number(float, 1e-9), default=1.0)
    parser.flag("--seed", "the same seed gives the same replies", type=number(int, 0, 2**32), default=42)
    parser.flag("--server", "an OpenAI-compatible server that runs the model; its key is OPENAI_API_KEY", metavar="URL")
    parser.flag("--server_model", "the server's name for the model (default: as given here)", metavar="NAME")
    parser.switch("--overwrite", "replace the output")
    arguments = parser.parse(argv)
    arguments.output = new_file(arguments.output, arguments.overwrite, [arguments.data])
    if arguments.top_p > 1:
        raise UserError(f"--top_p is a share, and cannot be {arguments.top_p:g}. Give at most 1.")
    if arguments.server and not arguments.server.startswith(("http://", "https://")):
        raise UserError("--server takes an address such as http://127.0.0.1:8080.")
    if arguments.server and arguments.config_overrides:
        raise UserError("--config_overrides cannot change the model that a server runs. Remove one of the two.")
    return arguments


def _generation(arguments: argparse.Namespace) -> Any:
    data = held_out(arguments)  # before the slow imports

    from finetune.data.tokenizer import load_tokenizer
    from finetune.engine.decoding.sampler import Sampling
    from finetune.evaluation.generation import Generation
    from finetune.evaluation.models import find_candidate
    from finetune.evaluation.server import Server
    from finetune.models.adapter import adapter_folder
    from finetune.models.export.assets import as_ids, generation_of
    from finetune.support.hub import fetch

    if arguments.server:  # then no weights are needed
        files = fetch(arguments.model)
        files, model = adapter_folder(files) or files, None
        tokenizer, stop_ids = load_tokenizer(files), set(as_ids(generation_of(files).get("eos_token_id")))
    else:
        model = find_candidate(arguments.model, arguments.adapter_base).overridden(arguments.config_overrides)
        tokenizer, stop_ids = model.tokenizer(), model.saved.stop_ids
    prompts = data.prompts(encoder := data.encoder(tokenizer))
    sampling = Sampling(data.max_new_tokens, arguments.temperature, arguments.top_p, encoder.backend.get_vocab_size())
    if model:
        model.check(encoder, [(prompt.record.place, prompt.ids) for prompt in prompts])
    source = model or Server(arguments.server, arguments.server_model or arguments.model, sampling, encoder.backend)
    each, seed = arguments.num_generations, arguments.seed
    return Generation(source, encoder, prompts, stop_ids, each, sampling, seed, arguments.output)


def main(argv: list[str]) -> None:
    launch = detect_launch()
    with ending_promptly(), speaking_once():
        arguments = _parse(argv)
        set_console("warning", launch.rank)
        generation = _generation(arguments)

        import torch

        from finetune.evaluation.scorers import Scorer
        from finetune.support.world import leave

        scorer = Scorer(arguments.scorer) if arguments.scorer else None
        world, bf16 = meet(launch, arguments)
        replies = generation.sample(world, torch.bfloat16 if bf16 else torch.float32)
        found = world.first(lambda: generation.write(replies, scorer))
        if launch.rank == 0 and arguments.json:
            print_json(found)
        elif launch.rank == 0:
            reward = f" The mean reward is {found['mean_reward']:.4g}." if scorer else ""
            say(
                f"Wrote {counted(found['replies'], 'line')} for {counted(found['prompts'], 'prompt')} to "
                f"{found['output']}. {found['cut_off']:,} reached --max_new_tokens.{reward}"
            )
    leave()
