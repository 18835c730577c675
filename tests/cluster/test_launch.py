"""Several nodes, other launchers, and the doctor."""

import json
import os
import shutil
import subprocess
import sys

import plain
import pytest
import torch
from ranks import ON_CPU, TORCHRUN, Ranks, _command, free_port, kill_tree, run, until
from tiny import book_rows, flags, metadata_of, metrics_of, weights_of

from finetune import UserError, load_recipe
from finetune.run.resolve import resolve
from finetune.support.launch import Launch, detect_launch, rendezvous


def assert_equals_plain_loop(settings):
    recipe, rows = load_recipe(**settings), book_rows()
    job = resolve(recipe, 2, 2)
    wanted = plain.train(recipe, [[rows[row] for _, row in job.order.rows(step)] for step in range(job.schedule.steps)])
    assert [line["grad_norm"] for line in metrics_of(recipe.output_dir)] == pytest.approx(wanted.norms, rel=1e-5)
    torch.testing.assert_close(
        weights_of(recipe.output_dir), {k: p.detach() for k, p in wanted.weights.items()}, rtol=0, atol=1e-5
    )


@pytest.fixture
def nodes(tmp_path):
    started = []

    def launch(settings, per_node, count=2):
        port = free_port()
        for node in range(count):
            options = f"--nnodes=2 --node-rank={node} --nproc-per-node={per_node}"
            options += f" --master-addr=127.0.0.1 --master-port={port}"
            with (tmp_path / f"node-{node}.txt").open("w") as output:
                command = [*TORCHRUN, *options.split(), "-m", "finetune", "train", *flags(settings)]
                started.append(subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | ON_CPU))
        return started

    yield launch
    for process in started:
        if process.poll() is None:
            kill_tree(process)


@pytest.mark.slow
def test_two_nodes_with_hybrid_sharding(nodes, settings, tmp_path):
    settings |= {"fsdp": "hybrid_shard", "seq_parallel_size": 2}
    assert [node.wait(400) for node in nodes(settings, 2)] == [0, 0], (tmp_path / "node-0.txt").read_text()
    assert_equals_plain_loop(settings)
    snapshot = metadata_of(tmp_path / "run")
    assert len(snapshot["nodes"]) == 2 and (snapshot["layout"]["ranks"], snapshot["layout"]["shards"]) == (4, 2)


@pytest.mark.slow
def test_a_killed_node_ends_the_other(nodes, settings, tmp_path):
    first, second = nodes(settings | {"max_steps": 10**6, "save_steps": 0}, 1)
    until(lambda: "step 2/" in (tmp_path / "node-0.txt").read_text())
    kill_tree(second)
    assert first.wait(120) and "A rank or node was lost" in (tmp_path / "node-0.txt").read_text()
    assert metadata_of(tmp_path / "run")["state"] == "failed"


def test_ranks_whose_torchrun_was_killed_save_and_stop(settings, tmp_path):
    command = [
        *TORCHRUN,
        "--standalone",
        "-m",
        "finetune",
        "train",
        *flags(settings | {"max_steps": 10**6, "save_total_limit": 1}),
    ]
    with (tmp_path / "out.txt").open("w") as output:
        agent = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        until(lambda: "step 2/" in (tmp_path / "out.txt").read_text())
    finally:
        agent.kill()
        agent.wait()
    until(lambda: metadata_of(tmp_path / "run").get("stop_reason") == "the launcher's death")


def test_a_node_that_never_arrives(settings):
    env = {
        "SLURM_PROCID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "MASTER_PORT": str(free_port()),
    }
    output = run(
        sys.executable,
        "-m",
        "finetune",
        "train",
        *flags(settings),
        "--ddp_timeout",
        "2s",
        env=os.environ | env | ON_CPU,
        status=1,
    )
    assert "Not all 2 ranks met" in output and "Traceback" not in output


@pytest.mark.system
def test_mpiexec(settings):
    settings |= {"fsdp": "full_shard", "seq_parallel_size": 2}
    run(
        shutil.which("mpiexec.mpich") or "mpiexec",
        "-hosts",
        "127.0.0.1",
        "-n",
        2,
        sys.executable,
        "-m",
        "finetune",
        "train",
        *flags(settings),
        env=os.environ | ON_CPU,
    )
    assert_equals_plain_loop(settings)
    assert metadata_of(settings["output_dir"])["layout"]["ranks"] == 2


def test_ranks_and_the_first_node_come_from_the_environment(tmp_path):
    srun = {
        "SLURM_PROCID": "9",
        "SLURM_STEP_NUM_TASKS": "16",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_JOB_ID": "5",
    }
    mpi = {
        f"OMPI_COMM_WORLD_{key}": value
        for key, value in {"RANK": "9", "SIZE": "16", "LOCAL_RANK": "1", "LOCAL_SIZE": "8"}.items()
    }
    flux = {
        "FLUX_TASK_RANK": "9",
        "FLUX_JOB_SIZE": "16",
        "FLUX_TASK_LOCAL_ID": "1",
        "FLUX_JOB_NNODES": "2",
        "PMI_RANK": "9",
    }
    assert [detect_launch(env) for env in (srun, mpi, flux)] == [
        Launch(name, 9, 16, 1, 8) for name in ("srun", "mpiexec", "flux run")
    ]
    assert detect_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}) == Launch(), (
        "a batch script is one process"
    )
    assert rendezvous(detect_launch(srun), srun | {"SLURM_STEP_NODELIST": "r[1-2]gpu[03-05,09],big"})[0] == "r1gpu03"
    (tmp_path / "nodes").write_text("first\nsecond\n")
    assert rendezvous(detect_launch(mpi), {"PBS_NODEFILE": str(tmp_path / "nodes")})[0] == "first"
    for env in ({}, {"MASTER_ADDR": "localhost"}):
        with pytest.raises(UserError, match="Export MASTER_ADDR"):
            rendezvous(detect_launch(mpi), env)


def _doctor(argv):
    from finetune.cluster import doctor

    doctor._IMPORTS.clear()  # they take seconds each, and have a test of their own
    return _command(argv)


def test_doctor_under_a_launcher_with_a_recipe(settings):
    found = json.loads(
        Ranks(2, _doctor, ["doctor", "--json", *flags(settings), "--report_to", "wandb"]).wait().output(0)
    )
    checks = {check["name"]: check["status"] for check in found["checks"]}
    passed = (
        "attention self-check",
        "nodes",
        "all-reduce",
        "all-to-all",
        "training",
        "model",
        "shards",
        "tokenizer and disk",
    )
    assert found["ok"] and {checks[name] for name in passed} == {"ok"} and checks["wandb"] == "warning"
    bad = Ranks(1, _doctor, ["doctor", *flags(settings | {"tokenized_mds_train": "missing"})]).wait(ok=False)
    assert bad.codes == [1] and "finetune pack" in bad.output()


def _doctor_with_averaged_gradients(argv):
    from torch.distributed.fsdp import FSDPModule

    FSDPModule.set_gradient_divide_factor = lambda *_: None  # AdamW hides the factor, so the loss falls all the same
    return _doctor(argv)


@pytest.mark.parity
def test_doctor_compares_a_sharded_step_with_the_stock_model():
    assert "gradient within" in Ranks(2, _doctor, ["doctor"]).wait().output(0)
    wrong = Ranks(2, _doctor_with_averaged_gradients, ["doctor"]).wait(ok=False)
    assert wrong.codes[0] == 1 and "differs from the stock model's by 5.0e-01" in wrong.output(0)


def test_doctor_works_when_torch_does_not(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch_cuda.so: undefined symbol: ncclCommRegister')")
    output = run(
        sys.executable, "-m", "finetune", "doctor", "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)}, status=1
    )
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert "undefined symbol" in checks["import torch"]["detail"] and "module purge" in checks["import torch"]["remedy"]
    assert checks["import long-finetune"]["status"] == "ok"


def test_cray_pals_needs_the_number_of_ranks():
    pals = {"PALS_RANKID": "9", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "8"}
    assert detect_launch(pals | {"PMI_SIZE": "16"}) == Launch("mpiexec", 9, 16, 1, 8)
    with pytest.raises(UserError, match="--env PMI_SIZE"):
        detect_launch(pals)
