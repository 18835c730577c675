"""This module gets replies from an OpenAI-compatible server.

The server is sent token ids, so that its chat template plays no part.
"""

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

_RETRIES = 5
_BACKOFF = 1.0  # The waits between retries double, and come to half a minute in all.
_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600
_REQUESTS_AT_ONCE = 8
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_ERROR = 300  # This many characters of a server's error are shown.


def _tokens(choice: dict[str, Any]) -> tuple[list[int], list[float]]:
    """Return the token ids of a reply and their log-probabilities, as far as the server lists them."""
    logprobs = choice.get("logprobs") or {}
    entries = logprobs.get("content")
    if entries:  # This is llama.cpp's form.
        ids = [entry["id"] for entry in entries if "id" in entry]
        return ids, [entry["logprob"] for entry in entries]
    # This is the form of vLLM and SGLang.
    return list(choice.get("token_ids") or ()), list(logprobs.get("token_logprobs") or ())


def _words(text: str) -> list[str]:
    """Return the words of a text, without the replacement characters that stand for incomplete UTF-8."""
    return text.replace("\ufffd", "").split()


@dataclass(frozen=True)
class Server:
    """This class is a client of the `/v1/completions` endpoint at `url`."""

    url: str
    model: str
    sampling: Sampling
    backend: Any  # This is the tokenizer's backend.

    def _post(self, body: dict[str, Any]) -> Any:
        """Send a request, with retries, and return the parsed answer. A refusal raises ValueError."""
        root = self.url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        retry = Retry(_RETRIES, allowed_methods=None, status_forcelist=_TRANSIENT_STATUSES, backoff_factor=_BACKOFF)
        with requests.Session() as session:
            adapter = HTTPAdapter(max_retries=retry.new(raise_on_status=False, respect_retry_after_header=False))
            session.mount("http://", adapter)
            session.mount("https://", adapter)
            timeouts = (_CONNECT_SECONDS, _REPLY_SECONDS)
            response = session.post(f"{root}/v1/completions", json=body, headers=headers, timeout=timeouts)
        if not response.ok:
            text = response.text.replace(key, "<hidden>") if key else response.text
            one_line = " ".join(text.split())
            raise ValueError(f"{response.status_code} {one_line[:_LONGEST_ERROR]}")
        return response.json()

    def _body(self, request: Request) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": request.prompt.tolist(),
            "max_tokens": self.sampling.max_new_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "top_k": -1,
            "min_p": 0,
            "seed": int(np.random.default_rng(request.seed).integers(2**31)),
            "logprobs": 1,
            "return_token_ids": True,
            "stop_token_ids": sorted(request.stop_ids),
            "skip_special_tokens": False,
        }

    def _ask(self, request: Request) -> dict[str, Any]:
        """Return the reply's text, and also its tokens if the server listed every one."""
        body = self._body(request)
        try:
            answer = self._post(body)
            choice = answer["choices"][0]
            usage = answer.get("usage") or {}
            text = choice["text"]
            cut_off = choice["finish_reason"] == "length"
            ids, logprobs = _tokens(choice)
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
        lists_every_token = ids and len(ids) == len(logprobs) == usage.get("completion_tokens", len(ids))
        if not lists_every_token:
            return {"text": text, "cut_off": cut_off}
        if _words(self.backend.decode(ids)) != _words(self._without_special_tokens(text)):
            raise UserError("The server's tokens spell another text in MODEL's tokenizer. Name the model that it runs.")

        # The server may know fewer stop tokens than we do, and so may have written past one.
        reply = Reply(ids, logprobs, cut_off)
        for length, token in enumerate(ids, start=1):
            if token in request.stop_ids:
                reply = Reply(ids[:length], logprobs[:length], False)
                break
        return {"text": reply.text(self.backend), **vars(reply)}

    def _without_special_tokens(self, text: str) -> str:
        """Remove the special tokens, which only some servers show."""
        for token in self.backend.get_added_tokens_decoder().values():
            if token.special:
                text = text.replace(token.content, "")
        return text

    def replies(self, asked: Sequence[Request]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield (index in `asked`, reply). Requests on one book follow each other, for the server's prefix cache."""
        # The requests for one prompt share its array, so each prompt's bytes are held only once.
        prompt_bytes = {id(request.prompt): request.prompt.tobytes() for request in asked}
        order = sorted(range(len(asked)), key=lambda number: prompt_bytes[id(asked[number].prompt)])
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            answers = pool.map(lambda number: self._ask(asked[number]), order)
            yield from zip(order, answers, strict=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
