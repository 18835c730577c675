"""This module uses Ray's job API as a scheduler, from the login side. The job itself runs `ray_driver.py`."""

import contextlib
import dataclasses
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.cluster.schedulers import Resources
from finetune.support.errors import UserError, first_line
from finetune.support.files import write_json
from finetune.support.secrets import redact

NEEDS = "ray.json"  # This file in the job's folder tells the driver which nodes to reserve.
_SECONDS_TO_SAVE = 7200  # By default, Ray kills a job 3 seconds after it is told to stop.


@dataclasses.dataclass(frozen=True)
class Ray:
    """This `Scheduler` talks to the Ray dashboard at `address`."""

    address: str
    name = "ray"

    @property
    def record(self) -> str:
        return f"ray {self.address}"

    def directives(self, name: str, resources: Resources) -> list[str]:
        if resources.partition or resources.account or resources.directives:
            raise UserError("Ray has no partitions, accounts or directives. Remove them; --gpu_type chooses the nodes.")
        return []

    def launcher(self, resources: Resources) -> str:
        return ""

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Connect to the dashboard, and turn any failure within the block into a UserError."""
        try:
            from ray.dashboard.modules.job.sdk import JobSubmissionClient
        except ImportError:
            raise UserError("--scheduler ray needs the `ray` extra. Run: pip install 'ray[default]'") from None
        os.environ["RAY_API_SERVER_ADDRESS"] = self.address  # Otherwise RAY_ADDRESS would outrank our address.
        try:
            yield JobSubmissionClient(self.address)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"Ray at {self.address} failed: {first_line(error)}\nCheck --ray_address, which is the dashboard's."
            ) from error

    def send(self, script: Path, resources: Resources) -> str:
        needs = {key: getattr(resources, key) for key in ("nodes", "cpus", "gpus", "gpu_type")}
        write_json(script.with_name(NEEDS), needs)
        entrypoint = shlex.join([sys.executable, "-m", "finetune.cluster.ray_driver", str(script.parent.absolute())])
        environment = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_SECONDS_TO_SAVE)}}
        with self._client() as client:
            return str(client.submit_job(entrypoint=f"exec {entrypoint}", runtime_env=environment))

    def is_live(self, job_id: str) -> bool:
        with self._client() as client:
            return any(job.submission_id == job_id and not job.status.is_terminal() for job in client.list_jobs())

    def stop(self, job_id: str) -> None:
        with self._client() as client:
            client.stop_job(job_id)


def ray_at(address: str | None) -> Ray:
    """Check the value of `--ray_address`, and return the scheduler there."""
    if not address or not address.startswith(("http://", "https://")):
        raise UserError("--scheduler ray needs the address of Ray's dashboard, as --ray_address http://HEAD:8265")
    if redact(address) != address:
        raise UserError("--ray_address seems to hold a credential, which the run folder would keep. Remove it.")
    return Ray(address)
