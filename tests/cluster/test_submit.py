"""`finetune submit`: job scripts, requeueing and containers."""

import os
import shlex
import shutil
import signal
import sys
import time

import pytest
from families import LLAMA_8B
from queued_jobs import AWKWARD, training
from ranks import kill_tree, run, train, until
from simulated import Simulated
from slurm import slurm_cluster
from tiny import SMOL, TEMPLATES, assert_same_run, book_rows, flags, metadata_of, write_rows

from finetune import load_recipe
from finetune.support.files import write_json
from finetune.support.secrets import redact


@pytest.fixture
def simulated(forked_commands, tmp_path, monkeypatch):
    return Simulated(tmp_path / "bin", monkeypatch)


def dry_run(capsys, *argv):
    from finetune.cli import main

    assert main(["submit", "--dry_run", *map(str, argv)]) == 0
    return capsys.readouterr().out


DIRECTIVES = {
    "slurm": [
        "--nodes=2",
        "--gres=gpu:a100:8",
        "--time=30:00:00",
        "--signal=B:USR1@900",
        "--partition=long",
        "--account=lab",
        "--mem=",
    ],
    "pbs": [
        "-l select=2:ncpus=32:mpiprocs=1:mem=",
        ":ngpus=8:gpu_type=a100",
        "-l walltime=30:00:00",
        "-q long",
        "-A lab",
    ],
    "flux": [
        "--nodes=2",
        "--gpus-per-slot=8",
        "--time-limit=108000s",
        "--queue=long",
        "--bank=lab",
    ],
}


@pytest.mark.system
@pytest.mark.parametrize("scheduler", DIRECTIVES)
def test_scripts_pass_shellcheck_and_keep_text_as_text(capsys, settings, tmp_path, scheduler):
    job = "--nodes 2 --gpu_type a100 --time 30h --partition long --account lab --directive --exclusive"
    for more in (job.split(), []):
        script = dry_run(
            capsys,
            *flags(settings | {"output_dir": tmp_path / AWKWARD}),
            "--scheduler",
            scheduler,
            "--setup",
            "module load x",
            *more,
        )
        (tmp_path / "job.sh").write_text(script)
        run("bash", "-n", tmp_path / "job.sh")
        # The test's own folder name holds quotes and a dollar sign, which shellcheck would take for slips.
        run("shellcheck", "-", input=script.replace(shlex.quote(str(tmp_path / AWKWARD / "job")), "/runs/job"))
        head = script.partition("\n\n")[0]
        assert not more or all(part in head for part in (*DIRECTIVES[scheduler], "--exclusive"))
        assert "$(" not in head and f"job={shlex.quote(str(tmp_path / AWKWARD / 'job'))}\n" in script
    assert os.listdir(tmp_path) == ["job.sh"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--partition", "a\nrm x"], "cannot go into"),
        (["--directive", "-a\nrm x"], "one line"),
        (["--setup", "export HF_TOKEN=abc"], "credential"),
        (["--setup", "export WANDB_API_KEY='abc'"], "credential"),
        (["--setup", "wandb login abc"], "credential"),
        (["--run_name", "token=abc"], "credential"),
        (["--time", "60"], "add a unit"),
        (["--learning_rat", "1"], "Did you mean"),
        (["--seq_parallel_size", "3"], "does not divide"),
        (["--tokenized_mds_train", "missing"], "no folder of shards"),
    ],
)
def test_mistakes_never_reach_the_queue(cli, settings, simulated, argv, message):
    assert message in cli("submit", *flags(settings), "--scheduler", "pbs", *argv, status=2)
    assert not simulated.submitted() and not os.path.exists(settings["output_dir"])


def test_addresses_and_indirect_secrets_are_left_as_they_are():
    harmless = [
        "oci://bucket@space/shards",
        "s3://books@0.7",
        'export HF_TOKEN="$(cat file)"',
        "per_device_max_tokens=9",
    ]
    assert redact(harmless) == harmless
    assert redact(["https://abc@example.org/r", "sftp://me:abc@example.org/r"]) == [
        "https://example.org/r",
        "sftp://example.org/r",
    ]


def test_the_plan_sizes_the_host_and_guards_the_queue(cli, settings, tmp_path):
    write_json(tmp_path / "8b/config.json", LLAMA_8B)
    argv = [
        "submit",
        "--recipe",
        "bookclaim",
        *flags(settings | {"model_name_or_path": tmp_path / "8b"}),
        "--scheduler",
        "slurm",
        "--dry_run",
    ]
    assert 130_000 < int(cli(*argv).partition("--mem=")[2].partition("M")[0]) < 250_000
    assert "does not fit" in cli(*argv, "--fsdp", "", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["pbs", "flux"])
def test_a_simulated_job_requeues_until_finished(cli, settings, simulated, tmp_path, scheduler):
    folder, recipe = tmp_path / AWKWARD, tmp_path / "mine.yaml"
    recipe.write_text("max_steps: 60\n")
    argv = [
        "--recipe",
        recipe,
        *flags(settings | {"output_dir": folder}),
        "--scheduler",
        scheduler,
        "--nodes",
        2,
        "--gpus",
        0,
    ]
    assert "as job 1.sim" in cli("submit", *argv)
    assert "already queued" in cli("submit", *argv, status=2)
    recipe.write_text("max_steps: 9\n")
    job = simulated.start()
    try:
        training(folder)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 0 and metadata_of(folder)["state"] == "preempted" and simulated.live() == ["2.sim"]
        assert "queued" in cli("report", folder)
        job = simulated.start()
        assert job.wait(300) == 0 and not simulated.live()
    finally:
        if job.poll() is None:
            kill_tree(job)
    assert (metadata_of(folder)["step"], len(metadata_of(folder)["nodes"])) == (60, 2) and not list(
        tmp_path.rglob("pwned")
    )


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
def test_a_cancelled_or_failed_job_never_requeues(cli, settings, simulated, tmp_path, ending):
    changes = {
        "max_steps": 10**6,
        "save_total_limit": 1,
        "warmup_ratio": 0,
        "learning_rate": 1e30 if ending == "failed" else 0,
    }
    cli("submit", *flags(settings | changes), "--scheduler", "pbs", "--gpus", 0)
    job = simulated.start()
    if ending == "cancelled":
        training(tmp_path / "run")
        os.killpg(job.pid, signal.SIGTERM)
    assert job.wait(200) != 0 and len(simulated.submitted()) == 1
    assert metadata_of(tmp_path / "run")["state"] == ("failed" if ending == "failed" else "preempted")


@pytest.mark.slow
@pytest.mark.network
def test_a_hub_model_is_pinned_and_then_resumes_offline(cli, simulated, tmp_path):
    data = write_rows(tmp_path / "data", book_rows(1, 2, 4))
    settings = {
        "model_name_or_path": SMOL,
        "tokenized_mds_train": data,
        "output_dir": tmp_path / "run",
        "save_steps": 1,
        "save_total_limit": 1,
    }
    cli(
        "submit",
        *flags(settings),
        "--scheduler",
        "pbs",
        "--gpus",
        0,
        "--setup",
        "export HF_ENDPOINT=http://127.0.0.1:9",
    )
    assert len(load_recipe(tmp_path / "run/job/recipe.yaml").model_revision) == 40
    job = simulated.start()
    training(tmp_path / "run", 1)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(300) == 0 and simulated.start().wait(300) == 0
    assert (metadata_of(tmp_path / "run")["state"], metadata_of(tmp_path / "run")["resumed_from_step"]) == (
        "finished",
        1,
    )


@pytest.mark.system
def test_a_real_slurm_signals_and_requeues(cli, settings, tmp_path, monkeypatch):
    settings |= {"max_steps": 30, "seq_parallel_size": 2, "fsdp": "full_shard"}
    monkeypatch.delenv("PYTHONPATH", raising=False)  # so that no command is forked
    with slurm_cluster(monkeypatch):
        output = cli("submit", *flags(settings), "--gpus", 0, "--nproc_per_node", 2, "--memory", "1G", "--time", "20m")
        job_id = output.partition("as job ")[2].partition(".")[0]
        training(tmp_path / "run")
        run("scancel", "--batch", "--signal=USR1", job_id)
        until(lambda: "PENDING" in run("squeue", "--jobs", job_id, "--format=%T"))
        assert metadata_of(tmp_path / "run")["state"] == "preempted"
        time.sleep(2)  # Slurm revokes the credential of a job that starts again within the same second
        run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
        until(lambda: "JobState=COMPLETED" in run("scontrol", "show", "job", job_id), 300)
        assert "already finished" in cli("submit", *flags(settings), "--gpus", 0, "--nproc_per_node", 2)
        direct = flags(settings | {"output_dir": tmp_path / "srun", "max_steps": 1})
        run("srun", "--ntasks=2", "--mem=1G", sys.executable, "-m", "finetune", "train", *direct)
    assert (
        metadata_of(tmp_path / "run")["scheduler"]["job_id"] == job_id
        and metadata_of(tmp_path / "srun")["layout"]["ranks"] == 2
    )
    train(settings | {"output_dir": tmp_path / "unbroken"}, 2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_site_file_and_containers(capsys, cli, settings, tmp_path, monkeypatch):
    site, image = tmp_path / "site.yaml", tmp_path / "my image.sif"
    site.write_text("Account: 0123\npartition: long\nmodules: [cuda/13.0, 'a;b']\ndirectives: [--qos=high]\n")
    argv = *flags(settings), "--scheduler", "slurm", "--site", site, "--partition", "short"
    assert "There is no image" in cli("submit", *argv, "--apptainer", image, status=2)
    image.touch()
    template = TEMPLATES / "llama3.jinja"
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    script = dry_run(capsys, *argv, "--apptainer", image, "--mount", "/scratch", "--chat_template", template)
    for line in ("--account=0123", "--partition=short", "--qos=high", "module load cuda/13.0", "module load 'a;b'"):
        assert line in script
    words = shlex.split(script.partition("  exec ")[2].partition("\\")[0])
    assert words[:4] + words[-4:-2] == ["apptainer", "exec", "--nv", "--bind", str(image), "python3"]
    needed = [settings[key] for key in ("model_name_or_path", "tokenized_mds_train", "output_dir")]
    assert {f"{path}:{path}" for path in (*needed, template, "/scratch")} <= set(words[4].split(","))

    host = dry_run(capsys, *argv, "--container_image", "lab/train:1").partition("\nfi\n")[2]
    assert host.index("module load") < host.index("srun ") < host.index("--container-image=lab/train:1")
    assert "for Slurm" in cli("submit", *argv, "--container_image", "x", "--scheduler", "pbs", status=2)
    site.write_text("partiton: long\n")
    assert "Did you mean 'partition'" in cli("submit", *argv, status=2)


def test_a_dry_run_notices_missing_weights(cli, settings, tmp_path):
    shutil.copytree(settings["model_name_or_path"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    argv = "submit", *flags(settings), "--scheduler", "slurm", "--dry_run"
    assert "no usable weights" not in cli(*argv)
    assert "no usable weights" in cli(*argv, "--model_name_or_path", tmp_path / "bare")
