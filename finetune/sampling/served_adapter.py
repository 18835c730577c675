"""A ServedAdapter keeps an outside server on the adapter that is training, and samples from it.

Each version of the adapter is a folder, which the server loads under a name that it has never seen. So no cache of the
server's can answer from older weights. The version before is then unloaded, and its folder is deleted.

            loads an adapter at        is asked for the model
    vLLM    /v1/load_lora_adapter      NAME
    SGLang  /load_lora_adapter         BASE:NAME
"""

import contextlib
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

from finetune.engine.decoding.sampler import Reply, Request
from finetune.sampling.server import Server
from finetune.support.errors import UserError
from finetune.support.secrets import redact

_VLLM = "v1/"
_SGLANG = ""
_NO_SUCH_ENDPOINT = (404, 405)
_HOW_TO_START = (
    "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, or SGLang with --enable-lora and "
    "--lora-target-modules all. Either needs --max-lora-rank, and must be able to read the run's folder."
)


class ServedAdapter:
    """Only one rank uses this. `folder` holds the versions, and nothing else."""

    def __init__(self, server: Server, folder: Path) -> None:
        self._server = server
        self._folder = folder.absolute()
        self._prefix: str | None = None  # The endpoints begin with this. It is known once the server has answered.

    def new_folder(self, step: int) -> Path:
        return self._folder / f"step-{step}-{uuid.uuid4().hex[:8]}"

    def _ask_to_load(self, version: Path) -> str:
        """Try each kind of server's endpoint, and return the prefix of the one that has loaded the adapter."""
        body = {"lora_name": version.name, "lora_path": str(version)}
        refusals = []
        for prefix in [_VLLM, _SGLANG] if self._prefix is None else [self._prefix]:
            status, said = self._server.command(f"{prefix}load_lora_adapter", body)
            if status == 200:
                return prefix
            # vLLM also answers 404 when it cannot read the folder, and then it names the adapter.
            if status not in _NO_SUCH_ENDPOINT or version.name in said:
                refusals = [f"{status} {said}"]
                break
            refusals.append(f"{status} {said}")
        raise UserError(f"{redact(self._server.url)} did not load the adapter: {refusals[0]}\n{_HOW_TO_START}")

    def load(self, version: Path) -> None:
        """Make the server sample from the adapter in a folder that `new_folder` has named."""
        self._prefix = self._ask_to_load(version)
        name = version.name
        if self._prefix == _SGLANG:
            base, *_ = self._server.model_names() or ["default"]
            name = f"{base.replace(':', '_')}:{name}"
        self._server = replace(self._server, model=name)
        self.unload(but=version)

    def unload(self, but: Path | None = None) -> None:
        """Unload and delete the versions, including those that a killed run has left."""
        for version in self._folder.glob("step-*"):
            if version == but:
                continue
            if self._prefix is not None:
                with contextlib.suppress(UserError):  # A server that has gone holds no adapter.
                    self._server.command(f"{self._prefix}unload_lora_adapter", {"lora_name": version.name})
            shutil.rmtree(version)

    def sample(self, requests: list[Request]) -> list[Reply]:
        return self._server.exact_replies(requests)
