"""A real Ray cluster of two nodes, and Open MPI. Everything stays on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from queued_jobs import AWKWARD, training
from ranks import ON_CPU, free_port, kill_tree, train, until
from tiny import assert_same_run, flags, metadata_of

from finetune.cluster.jobs import live_job
from finetune.run.folder import RunFolder

pytestmark = pytest.mark.launchers


@pytest.fixture(scope="module")
def ray_address():
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Even with statistics off, Ray asks cloud metadata servers unless it finds this file, and posts one report.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("max_workers: 1")
        own = {
            "HOME": home, "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled", **ON_CPU,
        }  # fmt: skip
        for name, value in own.items():
            patch.setenv(name, value)
        from ray.cluster_utils import Cluster  # only now, since importing Ray reads the environment

        cluster, dashboard = Cluster(), free_port()
        head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": dashboard}
        try:
            for role in (head, {}):
                ports = {"node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": free_port()}
                cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=2**27, **ports, **role)
            yield f"http://127.0.0.1:{dashboard}"
        finally:
            started = psutil.Process().children(recursive=True)
            cluster.shutdown()
            for process in started:  # jobs and their ranks, if a test has failed
                with contextlib.suppress(psutil.Error):
                    if process.environ().get("RAY_RAYLET_PID"):
                        process.kill()


def ended(folder):
    until(lambda: not live_job(RunFolder(folder)), 400)
    return metadata_of(folder)["state"]


def ancestors_of_a_rank(folder):
    """Rank 0, its torchrun, and the Ray worker that started that."""
    rank = psutil.Process(metadata_of(folder)["pid"])
    return rank, *rank.parents()[:2]


@pytest.mark.timeout(900)
def test_ray_retries_a_killed_worker_and_saves_when_stopped(cli, settings, ray_address, tmp_path):
    folder = tmp_path / AWKWARD
    settings |= {"max_steps": 120, "save_steps": 5, "save_total_limit": 2, "fsdp": "full_shard", "seq_parallel_size": 2}
    train(settings, 2)
    argv = "submit", *flags(settings | {"output_dir": folder}), "--scheduler", "ray", "--nodes", 2, "--gpus", 0
    assert "--ray_address" in cli(*argv, status=2)
    argv += "--ray_address", ray_address
    cli(*argv)
    assert "already queued" in cli(*argv, status=2)
    for attempt, victim in enumerate((2, 0)):
        until(lambda: len(RunFolder(folder).metadata().get("attempts", ())) == attempt, 300)  # noqa: B023
        training(folder, 7 + 20 * attempt)
        ancestors_of_a_rank(folder)[victim].kill()
    until(lambda: len(metadata_of(folder)["attempts"]) == 2, 300)
    training(folder, 50)
    scheduler, job = live_job(RunFolder(folder))
    scheduler.stop(job)
    assert ended(folder) == "preempted" and (folder / f"checkpoint-{metadata_of(folder)['step']}").is_dir()
    cli(*argv)
    assert ended(folder) == "finished" and len(metadata_of(folder)["nodes"]) == 2
    assert_same_run(folder, tmp_path / "run")
    assert not list(tmp_path.rglob("pwned")) and not Path("pwned").exists()


@pytest.mark.timeout(900)
def test_a_sweep_queues_on_ray_and_submits_only_what_is_missing(cli, settings, ray_address, tmp_path):
    (tmp_path / "sweep.yaml").write_text("grid: {learning_rate: [1e-3, 1e30]}")
    own = {key: value for key, value in settings.items() if key != "learning_rate"}
    argv = "sweep", tmp_path / "sweep.yaml", *flags(own), "--scheduler", "ray", "--ray_address", ray_address
    argv += "--nodes", 2, "--gpus", 0
    assert cli(*argv).count("submitted as job") == 2
    assert cli(*argv).count(": live") == 2
    good, bad = sorted((tmp_path / "run").iterdir())
    assert (ended(good), ended(bad)) == ("finished", "failed") and not metadata_of(bad)["attempts"]
    first, second = sorted(map(metadata_of, (good, bad)), key=lambda stored: stored["startedAt"])
    assert first["heartbeatAt"] < second["startedAt"], "each needs the whole cluster"
    assert "submitted" not in cli(*argv, status=1)


def test_a_node_that_ends_on_our_own_signal_is_no_reason_to_retry(ray_address):
    from finetune.cluster.ray_driver import _was_killed

    assert [status for status in (None, 0, 1, -signal.SIGTERM, -signal.SIGKILL) if _was_killed(status)] == [-9]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_open_mpi_with_a_signal_and_a_resume(settings, tmp_path, number):
    folder, mpiexec = tmp_path / "mpi", shutil.which("mpiexec.openmpi") or "mpiexec"
    assert "Open" in subprocess.check_output([mpiexec, "--version"], text=True), "install Open MPI"
    settings |= {"max_steps": 60, "save_steps": 10, "fsdp": "full_shard", "seq_parallel_size": 2}
    train(settings, 2)
    options = "-n 2 --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl self"
    options += " --mca odls_base_sigkill_timeout 10"  # it kills the ranks this many seconds after SIGTERM
    command = [
        mpiexec,
        *options.split(),
        sys.executable,
        "-m",
        "finetune",
        "train",
        *flags(settings | {"output_dir": folder}),
    ]
    job = subprocess.Popen(command, env=os.environ | ON_CPU)
    try:
        training(folder, 12)
        job.send_signal(number)
        job.wait(120)
    finally:
        if job.poll() is None:
            kill_tree(job)
    stopped = metadata_of(folder)
    assert (stopped["state"], stopped["stop_reason"]) == ("preempted", number.name)
    subprocess.run(command, env=os.environ | ON_CPU, check=True, timeout=300)
    assert 10 <= metadata_of(folder)["resumed_from_step"] < 60
    assert_same_run(folder, tmp_path / "run")
