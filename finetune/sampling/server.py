"""This module gets replies from an OpenAI-compatible server.

The server is sent token ids, so that its chat template plays no part. Each request sets every sampling field, because
vLLM and SGLang fill the missing ones from the model's generation config, which may hold a repetition penalty.
"""

import ipaddress
import math
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import requests

from finetune.engine.decoding.sampler import Reply, Request, Sampling
from finetune.support.errors import UserError, first_line
from finetune.support.secrets import redact, remember_secret

KEY_VARIABLE = "FINETUNE_SERVER_KEY"
_TRIES = 6
_BACKOFF = 1.0  # The waits between tries double, and come to half a minute in all.
_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600
_COMMAND_SECONDS = 600
_REQUESTS_AT_ONCE = 8
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_STATUSES_OF_ONE_PROMPT = (400, 413, 422)
_FINISHED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls")
_LONGEST_ERROR = 300  # This many characters of a server's error are shown.
_GIVE_UP_AFTER = 2 * _REQUESTS_AT_ONCE  # A server that refuses this many requests, and answers none, is not asked on.


class Refused(Exception):
    """The server gave no usable reply to one request. It may still answer the others."""


class _Passing(Exception):
    """A try has failed, and the next may not."""


class _Unfinished(_Passing):
    """The server answered, but with no whole reply."""


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback or host == "0.0.0.0"
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def key_for(url: str) -> str:
    """Return the key that was set for this server, if any. OpenAI's variable counts only beside its own address."""
    name = KEY_VARIABLE
    if name not in os.environ and _origin(os.environ.get("OPENAI_BASE_URL", "https://api.openai.com")) == _origin(url):
        name = "OPENAI_API_KEY"
    key = os.environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{name} holds a line break, or another character that no key has. Set it again.")
    remember_secret(key)
    return key


def _tokens(choice: dict[str, Any]) -> tuple[list[Any], list[Any]]:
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


def _short(text: object) -> str:
    return " ".join(redact(str(text)).split())[:_LONGEST_ERROR]


@dataclass(frozen=True)
class Server:
    """This class is a client of the `/v1/completions` endpoint at `url`."""

    url: str
    model: str
    sampling: Sampling
    backend: Any  # This is the tokenizer's backend.
    at_once: int = _REQUESTS_AT_ONCE  # So many requests are in flight.
    advice: str = f"Check the address, --server_model and {KEY_VARIABLE}."

    # Asking.

    def _send(self, method: str, endpoint: str, seconds: float, body: Any = None) -> requests.Response:
        parts = urlsplit(self.url)
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        url = parts._replace(path=f"{root}/{endpoint}").geturl()
        key = key_for(self.url)
        with requests.Session() as session:
            session.trust_env = False  # Otherwise a password from a netrc file would be sent too.
            session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or True
            if not _is_loopback(parts.hostname or ""):
                session.proxies = requests.utils.get_environ_proxies(url)
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            return session.request(method, url, json=body, headers=headers, timeout=(_CONNECT_SECONDS, seconds))

    def _failure(self, cause: object) -> UserError:
        return UserError(
            f"{redact(self.url)} gave no reply: {cause}\n{self.advice} "
            "The work so far is kept, and the same command carries on."
        )

    def _post(self, body: dict[str, Any]) -> Any:
        """Send a request once, and return the parsed answer."""
        try:
            response = self._send("POST", "v1/completions", _REPLY_SECONDS, body)
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise _Passing(_short(first_line(error))) from None
        except requests.RequestException as error:
            raise self._failure(_short(first_line(error))) from None
        said = f"{response.status_code} {_short(response.text[: 10 * _LONGEST_ERROR])}"
        if response.status_code in _PASSING_STATUSES:
            raise _Passing(said)
        if response.status_code in _STATUSES_OF_ONE_PROMPT:
            raise Refused(said)
        if not response.ok:
            raise self._failure(said)
        try:
            answer = response.json()
        except ValueError:
            raise _Passing(f"its answer is not JSON, or was cut short: {said}") from None
        if not (isinstance(answer, dict) and answer.get("choices")):
            raise Refused(f"its answer holds no reply: {said}")
        return answer

    def _body(self, request: Request) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": request.prompt.tolist(),
            "max_tokens": self.sampling.max_new_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "top_k": -1,
            "min_p": 0,
            "repetition_penalty": 1,
            "repeat_penalty": 1,  # This is llama.cpp's name for it.
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "n": 1,
            "seed": int(np.random.default_rng(request.seed).integers(2**31)),
            "logprobs": 1,
            "return_token_ids": True,
            "stop_token_ids": sorted(request.stop_ids),
            "stop": list(self.sampling.stop_strings),
            # vLLM and SGLang then keep the stop string in the text, as local sampling does.
            "include_stop_str_in_output": bool(self.sampling.stop_strings),
            "no_stop_trim": bool(self.sampling.stop_strings),
            "skip_special_tokens": False,
        }

    def _ask(self, request: Request) -> dict[str, Any]:
        """Return the reply's text, and also its tokens if the server listed every one."""
        body = self._body(request)
        for number in range(_TRIES):
            try:
                return self._read(self._post(body), request)
            except _Passing as error:
                last = error
            if number < _TRIES - 1:
                time.sleep(_BACKOFF * 2**number)
        raise Refused(str(last)) if isinstance(last, _Unfinished) else self._failure(last)

    # Reading an answer.

    def _read(self, answer: dict[str, Any], request: Request) -> dict[str, Any]:
        try:
            choice = answer["choices"][0]
            usage = {name: count for name, count in (answer.get("usage") or {}).items() if isinstance(count, int)}
            text = choice.get("text")
            ending = choice.get("finish_reason")
            ids, logprobs = _tokens(choice)
        except (LookupError, TypeError, AttributeError):
            raise self._failure(f"its answer is not in OpenAI's form: {_short(answer)}") from None
        if ending != "length" and ending not in _FINISHED:
            raise _Unfinished(f"its reply ended with the finish_reason {_short(ending)}")
        if not isinstance(text, str):
            raise _Unfinished("its reply has no text")
        if usage.get("prompt_tokens", len(request.prompt)) < len(request.prompt):
            raise UserError(
                f"The server read {usage['prompt_tokens']:,} of a prompt's {len(request.prompt):,} tokens. Start it "
                "with a longer context."
            )
        cut_off = ending == "length"
        are_numbers = all(isinstance(value, int | float) and math.isfinite(value) for value in logprobs)
        if not (ids and are_numbers and len(ids) == len(logprobs) == usage.get("completion_tokens", len(ids))):
            return self._text_reply(text, cut_off, request)
        self._check_spelling(ids, text)
        reply = self._until_first_stop(Reply(ids, logprobs, cut_off), request)
        return {"text": reply.text(self.backend), **vars(reply)}

    def _text_reply(self, text: str, cut_off: bool, request: Request) -> dict[str, Any]:
        """End a reply that has only text at the first stop token or string that the server wrote past."""
        tokens = [self.backend.id_to_token(token) for token in request.stop_ids]
        ends = [text.find(token) for token in tokens if token and token in text]
        ends += [text.find(stop) + len(stop) for stop in self.sampling.stop_strings if stop in text]
        return {"text": text[: min(ends, default=len(text))], "cut_off": cut_off and not ends}

    def _check_spelling(self, ids: list[Any], text: str) -> None:
        are_tokens = all(isinstance(token, int) and 0 <= token < self.backend.get_vocab_size() for token in ids)
        if are_tokens:
            spelt = self.backend.decode(ids)
            # A server may leave a stop string, or the rest of that string's last token, out of its text.
            stops = [stop for stop in self.sampling.stop_strings if stop in spelt]
            ends = [spelt.find(stop) + kept for stop in stops for kept in (0, len(stop))]
            if _words(self._without_special_tokens(text)) in [_words(spelt[:end]) for end in (*ends, len(spelt))]:
                return
        raise UserError("The server's tokens spell another text in MODEL's tokenizer. Name the model that it runs.")

    def _until_first_stop(self, reply: Reply, request: Request) -> Reply:
        """The server may know fewer stop tokens than we do, and so may have written past one. It may also list none."""
        for length, token in enumerate(reply.ids, start=1):
            if token in request.stop_ids:
                return Reply(reply.ids[:length], reply.logprobs[:length], cut_off=False)
            if self.sampling.ends_in_stop_string(reply.ids, self.backend, length):
                return Reply(reply.ids[:length], reply.logprobs[:length], cut_off=False, has_end_token=False)
        last = self.backend.get_added_tokens_decoder().get(reply.ids[-1])
        return Reply(reply.ids, reply.logprobs, reply.cut_off, has_end_token=bool(last and last.special))

    def _without_special_tokens(self, text: str) -> str:
        """Remove the special tokens, which only some servers show."""
        for token in self.backend.get_added_tokens_decoder().values():
            if token.special:
                text = text.replace(token.content, "")
        return text

    # For the command.

    def hide_credentials(self) -> None:
        """Keep the key, and any password or query in the address, out of all messages."""
        parts = urlsplit(self.url)
        key_for(self.url)
        values = [parts.password or "", *(pair.partition("=")[2] for pair in parts.query.split("&"))]
        for value in values:
            remember_secret(value)
            remember_secret(unquote(value))

    def command(self, endpoint: str, body: dict[str, Any]) -> tuple[int, str]:
        """Post to another of the server's endpoints, and return the status with the start of the answer."""
        try:
            response = self._send("POST", endpoint, _COMMAND_SECONDS, body)
        except requests.RequestException as error:
            raise self._failure(_short(first_line(error))) from None
        return response.status_code, _short(response.text[: 10 * _LONGEST_ERROR])

    def model_names(self) -> list[str] | None:
        """Return the models that the server lists, or None. If the server is down, the first request says so."""
        try:
            return [str(entry["id"]) for entry in self._send("GET", "v1/models", _CONNECT_SECONDS).json()["data"]]
        except (requests.RequestException, ValueError, LookupError, TypeError):
            return None

    def exact_replies(self, asked: list[Request]) -> list[Reply]:
        """Return a reply to each request, with its tokens. Training and episodes cannot do with a reply's text."""
        replies = {}
        for number, answer in self.replies(asked, may_all_fail=False):
            if isinstance(answer, Refused):
                raise self._failure(answer)
            if "ids" not in answer:
                raise UserError(f"{redact(self.url)} does not list the tokens of its replies. Upgrade the server.")
            replies[number] = Reply(answer["ids"], answer["logprobs"], answer["cut_off"], answer["has_end_token"])
        return [replies[number] for number in range(len(asked))]

    def refuse_unlisted_adapter(self) -> None:
        """Some servers answer with the base model when they do not know an adapter's name."""
        names = self.model_names()
        if names is not None and self.model not in names:
            raise UserError(
                f"{self.model} is an adapter, and the server lists only {_short(', '.join(names))}, so its base model "
                "might answer. Give the server's name for the adapter as --server_model. SGLang's is BASE:ADAPTER."
            )

    def replies(self, asked: Sequence[Request], may_all_fail: bool) -> Iterator[tuple[int, dict[str, Any] | Refused]]:
        """Yield each request's place in `asked` and its reply, as the replies come.

        Requests on one book follow each other, for the server's prefix cache. A server that refuses all of the first
        prompts is not asked on, unless `may_all_fail`.
        """
        # The requests for one prompt share its array, so each prompt's bytes are held only once.
        prompt_bytes = {id(request.prompt): request.prompt.tobytes() for request in asked}
        waiting = iter(sorted(range(len(asked)), key=lambda number: prompt_bytes[id(asked[number].prompt)]))
        outcomes: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        has_ended = threading.Event()

        def work() -> None:
            while not has_ended.is_set() and (number := next(waiting, None)) is not None:
                try:
                    outcomes.put((number, self._ask(asked[number])))
                except Exception as error:  # The main thread raises it, unless it is a refusal.
                    outcomes.put((number, error))

        for _ in range(self.at_once):  # They are daemons, so that a slow request never keeps the command alive.
            threading.Thread(target=work, daemon=True).start()
        refused_prompts: set[int] = set()
        has_answered = False
        try:
            for _ in asked:
                number, outcome = outcomes.get()
                if isinstance(outcome, Refused):
                    refused_prompts.add(id(asked[number].prompt))
                    if len(refused_prompts) >= _GIVE_UP_AFTER and not has_answered and not may_all_fail:
                        raise self._failure(outcome)
                elif isinstance(outcome, Exception):
                    raise outcome
                else:
                    has_answered = True
                yield number, outcome
        finally:
            has_ended.set()
