"""Replies from an OpenAI-compatible server. It is sent tokens, so that its own template plays no part."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import requests
from requests.adapters import HTTPAdapter, Retry

from finetune.engine.decoding.sampler import Reply, Request, Sampling
from finetune.support.errors import UserError, first_line
from finetune.support.secrets import redact

_RETRIES, _BACKOFF = 5, 1.0  # the waits double, and come to half a minute
_TIMEOUTS = 10, 3600  # seconds to connect, and for a reply
_AT_ONCE = 8
_PASSING = (408, 429, 500, 502, 503, 504)


def _tokens(choice: dict[str, Any]) -> tuple[list[int], list[float]]:
    """As llama.cpp lists them, or as vLLM and SGLang do."""
    found = choice.get("logprobs") or {}
    if listed := found.get("content"):
        return [x["id"] for x in listed if "id" in x], [x["logprob"] for x in listed]
    return list(choice.get("token_ids") or ()), list(found.get("token_logprobs") or ())


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    sampling: Sampling
    backend: Any  # the tokenizer's

    def _post(self, body: dict[str, Any]) -> Any:
        url = self.url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        retry = Retry(_RETRIES, allowed_methods=None, status_forcelist=_PASSING, backoff_factor=_BACKOFF)
        with requests.Session() as session:
            adapter = HTTPAdapter(max_retries=retry.new(raise_on_status=False, respect_retry_after_header=False))
            session.mount("http://", adapter)
            session.mount("https://", adapter)
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            response = session.post(f"{url}/v1/completions", json=body, headers=headers, timeout=_TIMEOUTS)
        if not response.ok:
            said = " ".join(response.text.replace(key, "<hidden>").split() if key else response.text.split())
            raise ValueError(f"{response.status_code} {said[:300]}")
        return response.json()

    def _ask(self, request: Request) -> dict[str, Any]:
        """The reply's text, and its tokens if the server gave every one."""
        body = {
            "model": self.model, "prompt": request.prompt.tolist(), "max_tokens": self.sampling.max_new_tokens,
            "temperature": self.sampling.temperature, "top_p": self.sampling.top_p, "top_k": -1, "min_p": 0,
            "seed": int(np.random.default_rng(request.seed).integers(2**31)), "logprobs": 1, "return_token_ids": True,
            "stop_token_ids": sorted(request.stop_ids), "skip_special_tokens": False,
        }  # fmt: skip
        try:
            answer = self._post(body)
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            text, cut_off, (ids, logprobs) = choice["text"], choice["finish_reason"] == "length", _tokens(choice)
        except (requests.RequestException, ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{redact(self.url)} gave no reply: {first_line(error)}\nCheck the address, --server_model and "
                "OPENAI_API_KEY. The replies so far are kept, and the same command carries on."
            ) from None
        if usage.get("prompt_tokens", len(request.prompt)) < len(request.prompt):
            raise UserError(
                f"The server read {usage['prompt_tokens']:,} of a prompt's {len(request.prompt):,} tokens. Start it "
                "with a longer context."
            )
        if not ids or len(ids) != len(logprobs) or len(ids) != usage.get("completion_tokens", len(ids)):
            return {"text": text, "cut_off": cut_off}
        if self.backend.decode(ids).replace("\ufffd", "").split() != self._plain(text).replace("\ufffd", "").split():
            raise UserError("The server's tokens spell another text in MODEL's tokenizer. Name the model that it runs.")
        end = next((n + 1 for n, token in enumerate(ids) if token in request.stop_ids), 0)  # it may know fewer
        reply = Reply(ids[: end or None], logprobs[: end or None], cut_off and not end)
        return {"text": reply.text(self.backend), **vars(reply)}

    def _plain(self, text: str) -> str:
        """Without special tokens, which only some servers show."""
        for token in self.backend.get_added_tokens_decoder().values():
            text = text.replace(token.content, "") if token.special else text
        return text

    def replies(self, asked: Sequence[Request]) -> Iterator[tuple[int, dict[str, Any]]]:
        """By the requests' numbers. Those on one book follow each other, for the server's own cache."""
        spelt = {id(request.prompt): request.prompt.tobytes() for request in asked}
        order, pool = sorted(range(len(asked)), key=lambda n: spelt[id(asked[n].prompt)]), ThreadPoolExecutor(_AT_ONCE)
        try:
            yield from zip(order, pool.map(lambda number: self._ask(asked[number]), order), strict=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
