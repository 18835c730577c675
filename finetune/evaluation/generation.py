"""`finetune generate` samples replies to prompts, and writes them as a file that `pack` reads.

The replies come from a model on each rank, or from a server. They go into a journal beside the output as they come, so
an interrupted command carries on. The output is written only when all replies are there.
"""

import contextlib
import glob
import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from finetune.data.groups import prompts_of_rank
from finetune.data.records.keeping import SAMPLING_TEMPERATURE
from finetune.data.records.prompts import Prompt
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Request, Sampler, Sampling
from finetune.evaluation.journal import Journal, Line, fingerprint
from finetune.models.model import Model
from finetune.models.rounding import precision_name
from finetune.sampling.episodes import Episode, Player
from finetune.sampling.scorers import Scorer
from finetune.sampling.server import Refused, Server
from finetune.support.console import counted, log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest, leftovers, writing
from finetune.support.secrets import redact
from finetune.support.world import World

_EPISODES_AT_ONCE = 64  # With tools, this many episodes take their turns on a server together.


@dataclass(frozen=True)
class Generation:
    """A generation is one command's work. Call `sample` and then `write`, while the output is `claimed`."""

    source: Model | Server
    player: Player
    prompts: list[Prompt]
    each: int  # Each prompt gets this many replies.
    sampling: Sampling
    seed: int
    output: Path
    served_files: object = None  # This names the local files of the model that a server is said to run.
    skip_bad: bool = False  # If True, the prompts that a server refuses are left out.

    @cached_property
    def episodes(self) -> list[Episode]:
        return [
            Episode(prompt, (self.seed, number, sample))
            for number, prompt in enumerate(self.prompts)
            for sample in range(self.each)
        ]

    @cached_property
    def requests(self) -> list[Request]:
        return list(map(self.player.request, self.episodes))

    @property
    def _parts(self) -> Path:
        """Return the hidden folder that holds the journal and the lock."""
        return self.output.with_name(f".{self.output.name}.parts")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Become the only command that works on this output. The kernel frees a killed command's claim."""
        lock = FileLock(self._parts / ".lock", timeout=0)
        with writing(self._parts):
            self._parts.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another command is writing {self.output}. Wait for it, or give --output another name."
            ) from None
        except (OSError, NotImplementedError):
            pass  # Some file systems have no locks.
        try:
            yield
        finally:
            lock.release()

    def _sampled(self, mine: list[int], device: torch.device, dtype: torch.dtype) -> Iterator[Line]:
        """Yield a line of the journal for each of the requests whose numbers are in `mine`."""
        source = self.source
        episodes = [self.episodes[number] for number in mine]
        if isinstance(source, Server) and not self.player.tools:
            yield from self._from_server(source, mine)
            return
        if isinstance(source, Server):
            batches = self._episodes_from_server(source, episodes)
        else:
            cache = PrefixCache(source.load(device, dtype), source.spec.marker)
            batches = self.player.play_in_batches(episodes, Sampler(cache, self.sampling, self.player.encoder.backend))
        for batch in batches:
            for position, episode in batch.items():
                yield {"index": mine[position], **episode.progress()}

    def _episodes_from_server(self, server: Server, episodes: list[Episode]) -> Iterator[dict[int, Episode]]:
        for first in range(0, len(episodes), _EPISODES_AT_ONCE):
            played = self.player.play(episodes[first : first + _EPISODES_AT_ONCE], server.exact_replies)
            yield dict(enumerate(played, first))

    def _from_server(self, server: Server, mine: list[int]) -> Iterator[Line]:
        """A prompt that the server refuses is named only once all the others have been answered."""
        refusals = {}
        may_all_fail = self.skip_bad or len(mine) < len(self.requests)
        for position, answer in server.replies([self.requests[number] for number in mine], may_all_fail):
            if isinstance(answer, Refused):
                refusals[mine[position] // self.each] = answer
            else:
                ids = answer.get("ids", [])  # A server may give only text.
                tokens = {"ids": ids, "mask": [1] * len(ids), "logprobs": answer.get("logprobs", [])}
                ending = {"finish_reason": "length" if answer["cut_off"] else "stop"}
                turns = [{"role": "assistant", "content": answer["text"]}]
                yield {"index": mine[position], "turns": turns} | tokens | ending
        sentences = [
            f"{redact(server.url)} gave no reply to {self.prompts[number].record.place}: {refusals[number]}"
            for number in sorted(refusals)
        ]
        if sentences and not self.skip_bad:
            raise UserError(
                f"{sentences[0]}\nIt refused {counted(len(sentences), 'prompt')}, and the other replies are kept. "
                "Run the same command to ask again, or add --skip_bad to go without those."
            )
        for sentence in sentences:
            log.warning(sentence)

    def _journal(self, dtype: torch.dtype) -> Journal:
        source = self.source
        model = (
            [redact(source.url), source.model, self.served_files] if isinstance(source, Server) else source.fingerprint
        )
        prompts = fingerprint(prompt.ids for prompt in self.prompts)
        asked = (prompts, sorted(self.player.stop_ids), self.player.max_turns, self.each, self.seed)
        return Journal(self._parts, digest([model, precision_name(dtype), asked, asdict(self.sampling)]))

    def sample(self, world: World, dtype: torch.dtype) -> list[Line]:
        """Return a reply for each request, sampling those that the journal lacks. Every rank must call this."""
        journal = self._journal(dtype)
        done = world.first(journal.read)
        numbers = range(len(self.requests))
        todo = [number for number in numbers if number not in done]
        mine = prompts_of_rank([request.prompt for request in self.requests], todo, world.rank, world.size)
        lines = self._sampled(mine, world.device, dtype)
        for of_rank in world.each(lambda: journal.record(lines, len(mine), world.rank, "Generating")):
            done |= {line["index"]: line for line in of_rank}
        return [done[number] for number in numbers if number in done]

    def _output_line(self, sampled: Line, scorer: Scorer | None) -> dict[str, Any]:
        """Turn a line of the journal into a record that `pack` reads."""
        prompt_index = sampled["index"] // self.each
        prompt = self.prompts[prompt_index]
        episode = Episode(prompt, **{name: value for name, value in sampled.items() if name != "index"})
        tokens = episode.as_tokens() if episode.ids else {}
        line = prompt.with_reply(episode.turns, sampled["finish_reason"], tokens, self.player.encoder)
        line["prompt_index"] = prompt_index
        if tokens and isinstance(self.source, Server) and self.sampling.temperature not in (0, 1):
            # Some servers take their log-probabilities after the temperature. Training finds out whether this one did.
            line[SAMPLING_TEMPERATURE] = self.sampling.temperature
        if scorer:
            line["reward"] = scorer(prompt.record, episode.text, episode.turns)
        return line

    def write(self, replies: list[Line], scorer: Scorer | None, overwrite: bool) -> dict[str, Any]:
        """Write the output, delete the journal, and return a summary."""
        for partial_file in leftovers(self.output.parent, glob.escape(self.output.name)):  # A kill leaves these.
            partial_file.unlink(missing_ok=True)
        rewards = []
        with atomic_file(self.output, replace=overwrite) as file:
            for sampled in replies:
                line = self._output_line(sampled, scorer)
                if scorer:
                    rewards.append(line["reward"])
                text = json.dumps(line, ensure_ascii=False, default=str) + "\n"
                file.write(text.encode(errors="backslashreplace"))
        shutil.rmtree(self._parts, ignore_errors=True)

        text_only = sum(not sampled["ids"] for sampled in replies)
        if text_only:
            log.warning(f"The server did not list every token of {text_only:,} replies, so their lines have only text.")
        return {
            "output": str(self.output),
            "prompts": len(self.prompts),
            "replies": len(replies),
            "left_out": len(self.requests) - len(replies),
            "cut_off": sum(sampled["finish_reason"] != "stop" for sampled in replies),
            "mean_reward": sum(rewards) / len(rewards) if rewards else None,
        }
