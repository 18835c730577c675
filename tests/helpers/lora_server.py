"""A strict stand-in for vLLM or SGLang, which really loads each adapter with PEFT and samples from it.

It follows what the source of each does. vLLM has its endpoints under /v1, refuses a name that is loaded, refuses a
model that is not, and gives the model's own log-probabilities. SGLang has those endpoints at the root, takes an adapter
only from BASE:NAME, answers any other name from the base, and gives log-probabilities after the temperature.
"""

import contextlib
import threading
from pathlib import Path

import plain
import torch
from fake_server import completion, serving
from transformers import AutoTokenizer

_NEUTRAL = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class LoraServer:
    def __init__(self, base, kind):
        self.base = base
        self.kind = kind
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.adapters = {}
        self.loaded = []  # Every name that was ever loaded.
        self.most_folders = 0
        self.forgets_after = None  # After so many loads, it answers from the base.
        self._lock = threading.Lock()

    def _load(self, body):
        name, path = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters:
            return 400, {"message": f"{name} is loaded already"}
        if not (path.is_absolute() and (path / "adapter_config.json").exists()):
            return 404 if self.kind == "vllm" else 400, {"message": f"no adapter is at {path}"}
        self.adapters[name] = plain.with_adapter(self.base, path)
        self.loaded.append(name)
        self.most_folders = max(self.most_folders, len(list(path.parent.iterdir())))
        return 200, b"Success" if self.kind == "vllm" else {"success": True}

    def _unload(self, body):
        if self.adapters.pop(body["lora_name"], None):
            return 200, b"Success"
        return 404 if self.kind == "vllm" else 400, {"message": "it is not loaded"}

    @torch.no_grad()
    def _complete(self, body):
        name = body["model"] if self.kind == "vllm" else body["model"].partition(":")[2]
        if name not in self.adapters and name not in ("base", ""):
            return 404, {"message": f"there is no model {name}"}
        if any(body.get(key) != value for key, value in _NEUTRAL.items()) or not body.get("return_token_ids"):
            return 400, {"message": "a sampling field is left to the model's generation config"}
        has_forgotten = self.forgets_after is not None and len(self.loaded) > self.forgets_after
        model = self.adapters[name] if name in self.adapters and not has_forgotten else plain.stock_model(self.base)
        generator = torch.Generator().manual_seed(body["seed"])
        ids = []
        logprobs = []
        while len(ids) < body["max_tokens"] and not set(ids[-1:]) & set(body["stop_token_ids"]):
            logits = model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
            tempered = logits / body["temperature"]
            ids.append(int(torch.multinomial(tempered[: len(self.tokenizer)].softmax(0), 1, generator=generator)))
            logprobs.append(float((logits if self.kind == "vllm" else tempered).log_softmax(0)[ids[-1]]))
        ending = "stop" if ids[-1] in body["stop_token_ids"] else "length"
        return completion(self.tokenizer.decode(ids, skip_special_tokens=True), ids, logprobs, ending)

    def _answer(self, request, body):
        prefix = "/v1" if self.kind == "vllm" else ""
        routes = {
            f"{prefix}/load_lora_adapter": self._load,
            f"{prefix}/unload_lora_adapter": self._unload,
            "/v1/completions": self._complete,
        }
        with self._lock:
            return routes[request.path](body) if request.path in routes else (404, {"detail": "Not Found"})

    @contextlib.contextmanager
    def running(self):
        with serving(self._answer, ["base"]) as url:
            yield url
