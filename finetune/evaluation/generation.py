"""Prompts -> a file of replies that `pack` reads."""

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

from finetune.data.records.prompts import Prompt
from finetune.data.records.tokens import ChatEncoder
from finetune.engine.decoding.prefix_cache import PrefixCache
from finetune.engine.decoding.sampler import Reply, Request, Sampler, Sampling
from finetune.evaluation.journal import Journal, Line, fingerprint, share_of
from finetune.evaluation.scorers import Scorer
from finetune.evaluation.server import Server
from finetune.models.model import Model
from finetune.models.rounding import precision_name
from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import atomic_file, digest, leftovers, writing
from finetune.support.secrets import redact
from finetune.support.world import World


@dataclass(frozen=True)
class Generation:
    source: Model | Server
    encoder: ChatEncoder
    prompts: list[Prompt]
    stop_ids: set[int]
    each: int  # replies to a prompt
    sampling: Sampling
    seed: int
    output: Path

    @cached_property
    def requests(self) -> list[Request]:
        return [
            Request(prompt.ids, prompt.stop_ids | self.stop_ids, (self.seed, number, sample))
            for number, prompt in enumerate(self.prompts)
            for sample in range(self.each)
        ]

    @property
    def _parts(self) -> Path:
        return self.output.with_name(f".{self.output.name}.parts")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Become the only command that works on this output. The kernel frees the claim of one that is killed."""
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
        source, asked = self.source, [self.requests[number] for number in mine]
        if isinstance(source, Server):
            yield from ({"index": mine[n], **found} for n, found in source.replies(asked))
            return
        sampler = Sampler(PrefixCache(source.load(device, dtype), source.spec.marker), self.sampling)
        for batch in sampler.replies(asked):
            yield from ({"index": mine[n], "text": x.text(self.encoder.backend), **vars(x)} for n, x in batch.items())

    def sample(self, world: World, dtype: torch.dtype) -> list[Line]:
        source = self.source
        model = [redact(source.url), source.model] if isinstance(source, Server) else source.fingerprint
        asked = fingerprint(prompt.ids for prompt in self.prompts), sorted(self.stop_ids), self.each, self.seed
        journal = Journal(self._parts, digest([model, precision_name(dtype), asked, asdict(self.sampling)]))
        done, numbers = world.first(journal.read), range(len(self.requests))
        mine = share_of(
            [x.prompt for x in self.requests], [n for n in numbers if n not in done], world.rank, world.size
        )
        lines = self._sampled(mine, world.device, dtype)
        for found in world.each(lambda: journal.record(lines, len(mine), world.rank, "Generating")):
            done |= {line["index"]: line for line in found}
        return [done[number] for number in numbers]

    def write(self, replies: list[Line], scorer: Scorer | None, overwrite: bool) -> dict[str, Any]:
        """Returns a summary."""
        rewards = []
        for partial_file in leftovers(self.output.parent, glob.escape(self.output.name)):  # A kill leaves these.
            partial_file.unlink(missing_ok=True)
        with atomic_file(self.output, replace=overwrite) as file:
            for found in replies:
                prompt = self.prompts[number := found["index"] // self.each]
                reply = Reply(found.get("ids", []), found.get("logprobs", []), found["cut_off"])
                tokens = reply.after(prompt.ids) if reply.ids else {}
                line = prompt.with_reply(found["text"], reply.finish_reason, tokens, self.encoder)
                line["prompt_index"] = number
                if scorer:
                    rewards.append(scorer(prompt.record, found["text"]))
                    line["reward"] = rewards[-1]
                file.write((json.dumps(line, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace"))
        shutil.rmtree(self._parts, ignore_errors=True)
        if without := sum("ids" not in found for found in replies):
            log.warning(f"The server did not list every token of {without:,} replies, so their lines have only text.")
        return {
            "output": str(self.output),
            "prompts": len(self.prompts),
            "replies": len(replies),
            "cut_off": sum(found["cut_off"] for found in replies),
            "mean_reward": sum(rewards) / len(rewards) if rewards else None,
        }
